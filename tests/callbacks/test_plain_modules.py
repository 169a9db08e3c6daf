"""Modules that were not written for the callback: tuple batches, and steps that return a loss or nothing."""

import pickle
from collections import namedtuple
from pathlib import Path

import datasets
import pytest
import torch
from lightning.pytorch import LightningModule, callbacks
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from modules import Passthrough, by_position, loader, trainer
from support import NOISY, noisy, write_photos
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from cove_lightning import COVECallback, GuaranteeWarning, Report, evaluate, load_embeddings, load_encoder
from cove_lightning.overlap.weights import record_of

pytestmark = pytest.mark.slow
KEY = "val_tar_far_5e_2"
INPUTS, LABELS = noisy()


class Plain(LightningModule):
    """Its classifier starts with a ReLU that overwrites the embeddings."""

    def __init__(self, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential()
        self.net.trunk, self.net.neck = nn.Flatten(), nn.Linear(width, 12)
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(12, 3))
        self.unused = nn.Identity()

    def training_step(self, batch, batch_idx):
        return self.head(self.net(batch["x"] if isinstance(batch, dict) else batch[0])).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.training_step(batch, batch_idx)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


class Stepping(Plain):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(self, batch)


def tuples(*columns):
    return DataLoader(TensorDataset(*columns or (INPUTS, LABELS)), batch_size=40)


def mappings(**columns):
    return DataLoader([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)], 40)


def validated(module, data, **options):
    callback = COVECallback(**NOISY | {"embeddings": "net.neck"} | options)
    trainer(callback).validate(module, data, verbose=False)
    return callback.report


def expected(module, **options):
    return by_position(module.net(INPUTS).detach(), LABELS, **options).results


def test_a_submodule_gives_the_embeddings_in_one_pass_and_keeps_no_hook():
    module, calls = Plain(), []
    counter = module.net.trunk.register_forward_hook(lambda *_: calls.append(1))
    report = validated(module, tuples())
    assert len(calls) == 3
    assert report.results == expected(module)
    counter.remove()
    assert b"cove_lightning" not in pickle.dumps(module.net)


Named = namedtuple("Named", "x camera pid")


@pytest.mark.parametrize(
    ("data", "identities"),
    [
        (mappings(x=INPUTS, label=LABELS), None),
        (mappings(x=INPUTS, targets=LABELS), None),
        (mappings(x=INPUTS, label=LABELS % 2, identity=LABELS), None),
        (mappings(x=INPUTS, label=LABELS % 2, pid=LABELS), "pid"),
        (tuples(INPUTS, LABELS % 2, LABELS), 2),
        (tuples(INPUTS, LABELS % 2, LABELS), "-1"),
        (DataLoader(list(map(Named, INPUTS, LABELS % 2, LABELS)), 40), "pid"),
    ],
)
def test_labels_come_from_the_batch(data, identities):
    assert validated(Plain(), data, identities=identities).results == expected(Plain())


@pytest.mark.parametrize(
    "step",
    [
        lambda module, batch: (module.net(batch[0]), batch[1]),
        lambda module, batch: {"embeddings": module.net(batch[0])},
        lambda module, batch: {"embeddings": module.net(batch[0]), "labels": batch[1]},
    ],
)
def test_a_step_may_return_its_embeddings(step):
    assert validated(Stepping(step), tuples(), embeddings=None).results == expected(Plain())


@pytest.mark.parametrize(
    ("step", "data", "options", "message"),
    [
        (lambda module, batch: [module.net(batch[0]) for _ in "ab"], tuples(), {}, "called net.neck 2 times"),
        (Plain.training_step, tuples(), {"embeddings": "net.nek"}, "no such submodule. It has net.trunk, net.neck"),
        (lambda module, batch: module.net(batch[0]), tuples(), {"embeddings": "unused"}, "never called unused"),
        (lambda module, batch: None, [tuples(), tuples()], {}, "never called net.neck"),
        (lambda module, batch: module.unused(batch), tuples(), {"embeddings": "unused"}, "a list of length 2, and not"),
        (lambda module, batch: module.net(batch[0]), tuples(), {"embeddings": None}, 'as in `embeddings="net"`'),
        (lambda module, batch: module.net(batch[0]), tuples(INPUTS, INPUTS), {}, "position as `identities`"),
        (lambda module, batch: module.net(batch[0]), tuples(), {"identities": "pid"}, "at 'pid' in its batch"),
        (lambda module, batch: module.net(batch["x"]), mappings(x=INPUTS, label=LABELS, target=LABELS), {}, "'target'"),
    ],
)
def test_what_is_not_clear_is_refused_with_the_reason(step, data, options, message):
    module = Stepping(step)
    with pytest.raises(ValueError, match=message):
        validated(module, data, **options)
    assert not any(each._forward_hooks for each in module.modules())


@pytest.mark.parametrize("part", ["net", "whole"])
def test_a_compiled_module_is_scored_and_not_compiled_again_in_each_epoch(part):
    graphs, module = [], Plain()
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    if part == "net":
        module.net = torch.compile(module.net, backend=backend, fullgraph=True)
    callback = COVECallback(**NOISY, embeddings="net.neck", every_n_epochs=2, check_overlap=False)
    run = trainer(callback, max_epochs=6, num_sanity_val_steps=0, enable_checkpointing=False)
    run.fit(torch.compile(module, backend=backend) if part == "whole" else module, tuples(), tuples())
    assert 2 <= len(graphs) <= 3
    assert callback.report.results == expected(module.eval())


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="It came with Lightning 2.6.")
def test_averaged_weights_are_the_ones_that_are_scored():
    class Watched(Plain):
        def on_validation_batch_start(self, *_):
            self.seen = nn.functional.linear(INPUTS, self.net.neck.weight, self.net.neck.bias)

        def on_train_batch_end(self, *_):
            self.trained = self.net(INPUTS).detach()

    module, callback = Watched(), COVECallback(**NOISY, embeddings="net.neck", check_overlap=False)
    trainer(callback, callbacks.WeightAveraging(), max_epochs=2, enable_checkpointing=False).fit(
        module, tuples(), tuples()
    )
    assert callback.report.results == by_position(module.seen, LABELS).results
    assert callback.report.results != by_position(module.trained, LABELS).results


@pytest.mark.parametrize("flags", [{"is_query": True}, {"is_gallery": False}, {"is_query": True, "is_gallery": False}])
def test_sides_may_be_booleans_under_a_key_that_says_which(flags):
    is_probe = torch.arange(120) % 3 == 0
    data = mappings(x=INPUTS, label=LABELS, **{key: is_probe == means_probe for key, means_probe in flags.items()})
    sides = ["probe" if each else "reference" for each in is_probe]
    assert validated(Plain(), data).results == expected(Plain(), sides=sides)


def test_samples_that_are_all_queries_and_all_gallery_have_no_sides_and_other_booleans_are_refused():
    everyone, some = torch.ones(120, dtype=torch.bool), torch.arange(120) % 3 == 0
    both = mappings(x=INPUTS, label=LABELS, is_query=everyone, is_gallery=everyone)
    assert validated(Plain(), both).results == expected(Plain())
    with pytest.raises(ValueError, match="only a part of the samples is on both sides"):
        validated(Plain(), mappings(x=INPUTS, label=LABELS, is_query=some, is_gallery=everyone))
    with pytest.warns(GuaranteeWarning, match="booleans under the key `is_query`"):
        assert validated(Plain(), mappings(x=INPUTS, label=LABELS, sides=some)) is None


@pytest.mark.parametrize("plots", [True, False])
def test_keys_with_slashes_are_monitored_and_plots_can_be_off(plots):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    callback = COVECallback(**NOISY, key_separator="/", plots=plots, save_report=True, check_overlap=False)
    best = callbacks.ModelCheckpoint(monitor="val/cars/tar_far_5e_2", mode="max")
    run = trainer(callback, best, max_epochs=1, logger=TensorBoardLogger("logs"), log_every_n_steps=1)
    run.fit(Passthrough(), loader(*noisy(4)), {"birds": loader(*noisy()), "cars": loader(*noisy(seed=1))})
    assert set(run.callback_metrics) == {"val/birds/tar_far_5e_2", "val/cars/tar_far_5e_2"}
    assert Report.load(best.best_model_path).results == Report.load(f"{run.log_dir}/cove/val_cars").results
    images = EventAccumulator(run.log_dir).Reload().Tags()["images"]
    assert sorted(images) == (["val/birds/cove", "val/cars/cove"] if plots else [])
    with pytest.raises(ValueError, match='mode="max"'):
        trainer(callback, callbacks.EarlyStopping("val/tar_far_5e_2")).fit(Passthrough(), *[loader(*noisy())] * 2)


def test_saved_reports_are_among_the_files_of_an_offline_wandb_run(monkeypatch, tmp_path):
    import wandb

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    logger = WandbLogger(
        save_dir="runs", offline=True, settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True)
    )
    callback = COVECallback(**NOISY, save_report=True, save_embeddings=True)
    try:
        trainer(callback, logger=logger).validate(Passthrough(), loader(*noisy()), verbose=False)
        folder = Path(logger.experiment.dir)
    finally:
        wandb.teardown()
    assert Report.load(folder / "cove/val/report.json").results == callback.report.results
    (log,) = folder.parent.glob("*.wandb")  # what `wandb sync` sends
    assert all(name in log.read_bytes() for name in (b"cove/val/report.html", b"cove/val.npz", b"val_cove"))


def folder(name, names, seed=0):
    return ImageFolder(write_photos(Path(name), names, each=3, seed=seed), weakly)


def weakly(image):
    """Keeps so little of a photo that some true matches are missed."""
    return to_tensor(image)[:1, ::16, ::16] - 0.5


def test_an_image_folder_gives_the_commands_tar_and_its_overlap_is_found(cove):
    train, val = (folder(split, [f"{split} {n}" for n in range(40)], len(split)) for split in ("train", "val"))
    Path("val/val 3/copy.png").write_bytes(Path("val/val 3/0.png").read_bytes())
    val = ImageFolder("val", weakly)
    module, callback = Plain(4), COVECallback(**NOISY, embeddings="net")
    trainer(callback, max_epochs=1, enable_checkpointing=False).fit(module, DataLoader(train, 40), DataLoader(val, 50))
    assert record_of(module).overlap(val.classes).trained == 0
    encoder = load_encoder(module.net, transform=weakly)
    load_embeddings("val", encoder=encoder).save("val.npz")
    cove("evaluate", "--data", "val.npz", "--far", 0.05, "--num-calibration", 20)
    assert 0 < callback.report.result(0.05).tar == Report.load("cove-output").result(0.05).tar < 1
    assert evaluate(**load_embeddings(val, encoder=encoder), **NOISY).results == callback.report.results
    with pytest.warns(GuaranteeWarning, match="30 trained the encoder"):
        validated(module, DataLoader(Subset(train, range(90)), 50))


class WithPaths(ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), self.samples[index][0]


def by_pid(items):
    return {"x": torch.stack([image for image, _ in items]), "pid": [label for _, label in items]}


@pytest.mark.parametrize(
    ("kind", "collate", "key"), [(ImageFolder, None, None), (WithPaths, None, None), (ImageFolder, by_pid, "pid")]
)
def test_a_query_and_a_gallery_folder_are_matched_by_their_names(kind, collate, key):
    names = [f"bird {number:02}" for number in range(40)]
    gallery = folder("gallery", names)
    query = folder("query", names)
    for path in Path("query").rglob("*.png"):
        if path.parent.name == names[0] or path.name != "0.png":
            path.unlink()
    Path("query", names[0]).rmdir()  # every other class now has another number than in the gallery
    for path in Path("gallery").rglob("0.png"):
        path.unlink()
    data = [DataLoader(kind(each.root, weakly), 50, collate_fn=collate) for each in (query, gallery)]
    assert validated(Plain(4), data, probe_loader=0, reference_loader=1, identities=key).result(0.05).tar > 0.5


def test_a_datasets_data_set_gives_the_tar_of_load_embeddings():
    photos = folder("photos", [f"bird {number}" for number in range(40)])
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=photos.classes))
    table = datasets.Dataset.from_dict(
        {"image": [path for path, _ in photos.samples], "label": photos.targets}, features
    )
    ready = table.with_transform(lambda rows: {"x": list(map(weakly, rows["image"])), "label": rows["label"]})
    report, encoder = validated(Plain(4), DataLoader(ready, 50)), load_encoder(Plain(4).net, transform=weakly)
    for data in (table, ready, DataLoader(ready, 7, shuffle=True, drop_last=True)):
        assert evaluate(**load_embeddings(data, encoder=encoder), **NOISY).results == report.results


@pytest.mark.parametrize(
    ("training", "options", "trained"),
    [
        (tuples(INPUTS, LABELS + 7000), {}, 0),
        (tuples(INPUTS, LABELS + 5030), {}, 10),
        (mappings(x=INPUTS, pid=LABELS + 5030), {"identities": "pid"}, 10),
        (tuples(INPUTS, torch.ones(120, 5).long()), {}, None),  # the tokens of a pair's second text
        (tuples(INPUTS, INPUTS), {}, None),
        (tuples(INPUTS, LABELS), {}, None),  # the same identities, numbered afresh for a loss
        (mappings(x=INPUTS, label=LABELS % 2), {}, None),  # whether a pair matches
    ],
)
@pytest.mark.filterwarnings("ignore:.*trained the encoder")
def test_training_batches_are_read_as_validation_batches_are(training, options, trained):
    data = mappings(x=INPUTS, pid=LABELS + 5000) if options else tuples(INPUTS, LABELS + 5000)
    callback = COVECallback(**NOISY, embeddings="net", **options)
    trainer(callback, max_epochs=1, enable_checkpointing=False).fit(module := Plain(), training, data)
    assert record_of(module).overlap(map(str, range(5000, 5040))).trained == trained


def test_class_names_that_may_not_be_the_identities_never_rule_an_overlap_out():
    class Shifted(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, label - 20

    photos = folder("photos", [f"bird {number:02}" for number in range(60)])
    upper = Subset(Shifted("photos", weakly), range(60, 180))
    trainer(COVECallback(**NOISY, embeddings="net"), max_epochs=1, enable_checkpointing=False, limit_val_batches=0).fit(
        module := Plain(4), DataLoader(upper, 40)
    )
    assert record_of(module).overlap(photos.classes[40:]).trained is None

    rows = {"x": INPUTS.tolist(), "label": (LABELS % 2).tolist(), "pid": [f"item {each}" for each in LABELS.tolist()]}
    table = datasets.Dataset.from_dict(rows).cast_column("label", datasets.ClassLabel(names=["shoe", "bag"]))
    data = DataLoader(table.with_format("torch"), 40)
    module = Stepping(lambda module, batch: (module.net(batch["x"]), batch["pid"]))
    trainer(COVECallback(**NOISY), max_epochs=1, enable_checkpointing=False).fit(module, data, data)
    assert record_of(module).overlap(rows["pid"]).trained is None


def test_a_stream_of_datasets_is_scored():
    table = datasets.Dataset.from_dict({"x": INPUTS.tolist(), "label": LABELS.tolist()})
    assert validated(Plain(), DataLoader(table.to_iterable_dataset().with_format("torch"), 40)).results == expected(
        Plain()
    )
