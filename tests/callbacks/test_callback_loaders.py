"""The callback under the samplers, arrangements of loaders and interruptions that training runs have."""

import csv
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader
from modules import Passthrough, Stream, by_position, loader, stream, trainer
from support import NOISY, noisy
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler, Subset

from cove_lightning import COVEFAR, COVECallback
from cove_lightning.callbacks.epochs import StepRows
from cove_lightning.core.rows import Rows

pytestmark = pytest.mark.filterwarnings("ignore:.*has shuffling enabled")

KEY = "val_tar_far_5e_2"
ROWS = loader(*noisy()).dataset
ORDER = torch.randperm(120, generator=torch.Generator().manual_seed(0)).tolist()


def tar(*data, **options):
    return torch.tensor(by_position(*data, **options).result(0.05).tar).item()


def logged(loaders, module=None, **options):
    return trainer(COVECallback(**NOISY, **options)).validate(module or Passthrough(), loaders, verbose=False)[0]


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(ROWS, batch_size=7),
        DataLoader(ROWS, batch_size=7, sampler=ORDER + ORDER[:30]),
        DataLoader(ROWS, batch_sampler=[ORDER[:50], ORDER[50:]]),
        DataLoader(ROWS, batch_sampler=BatchSampler(SequentialSampler(ROWS), 9, False)),
        DataLoader(ROWS, batch_size=7, sampler=DistributedSampler(ROWS, 1, 0, shuffle=True)),
        DataLoader(Subset(ROWS[:5] + ROWS, range(5, 125)), batch_size=7),
        DataLoader(list(DataLoader(ROWS, batch_size=7)), batch_size=None),
        DataLoader(Stream(ROWS), batch_size=7),
    ],
    ids=["sequential", "listed with repeats", "listed batches", "batches", "distributed", "subset", "ready", "stream"],
)
def test_positions_are_the_ids(data):
    callback = COVECallback(**NOISY)
    trainer(callback).validate(Passthrough(), data, verbose=False)
    assert replace(callback.report, checkpoint=None) == by_position(*noisy())


def test_a_small_change_barely_moves_the_tar():
    (embeddings, identities), random = noisy(100), torch.Generator().manual_seed(0)
    nearby = [embeddings + 1e-3 * torch.randn(embeddings.shape, generator=random) for _ in range(4)]
    tars = [logged(loader(each, identities), draws=5)[KEY] for each in nearby]
    by_content = [tar(each, identities, sample_ids=None, draws=5) for each in nearby]
    assert max(tars) - min(tars) < 0.005 < 0.02 < max(by_content) - min(by_content)


def test_the_order_of_a_shuffled_loader_does_not_move_the_tar():
    shuffled = [loader(*noisy(100), shuffle=True, generator=torch.Generator().manual_seed(seed)) for seed in (1, 2)]
    assert logged(shuffled[0], draws=5) == logged(shuffled[1], draws=5)


def test_no_sampler_is_run_again_and_no_random_number_is_drawn():
    class Counting(SequentialSampler):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    def after(*callbacks):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            sampler = Counting(ROWS)
            loaders = [loader(*noisy(), sampler=sampler), loader(*noisy(), shuffle=True)]
            trainer(*callbacks).validate(Passthrough(), loaders, verbose=False)
            return sampler.passes, torch.rand(1)

    assert after(COVECallback(**NOISY)) == after()


def test_fit_says_when_epochs_cannot_share_their_draws():
    class Reshuffled(Stream):
        def __iter__(self):
            self.rows = [self.rows[row] for row in ORDER]
            return super().__iter__()

    for data, cause in (
        (loader(*noisy(), shuffle=True), "shuffles its samples"),
        (DataLoader(Reshuffled(ROWS), batch_size=16), "changed between epochs"),
    ):
        with pytest.warns(UserWarning, match=f"{cause}.*`sample_ids`"):
            trainer(COVECallback(**NOISY), max_epochs=2, enable_checkpointing=False).fit(
                Passthrough(), loader(*noisy(4)), data
            )


def test_samples_that_arrive_twice_are_warned_of_or_counted_once():
    twice = [torch.cat([each, each]) for each in noisy()]
    drawn = RandomSampler(ROWS, replacement=True, generator=torch.Generator().manual_seed(0))
    for data in (stream(*twice), loader(*noisy(), sampler=drawn)):
        with pytest.warns(UserWarning, match="same embedding as another"):
            logged(data)
    assert logged(loader(*twice, labels={"sample_ids": [*range(120)] * 2})) == {KEY: tar(*noisy())}


def test_padding_of_an_own_sampler_is_dropped_unless_a_step_drops_rows():
    class Own(DistributedSampler):
        def __iter__(self):
            return super().__iter__()

    def share(rows):
        received = StepRows()
        received.add(Rows.from_embeddings(torch.eye(4)[:rows], range(rows)))
        found = received.own_rows(DataLoader(range(7), batch_size=4, sampler=Own(range(7), 2, 1)))
        return sum(map(len, found.batches)), found.is_sharded

    assert (share(4), share(3)) == ((3, True), (3, False))


def test_nested_loaders_are_named_by_their_path():
    first, second, third = (loader(*noisy(seed=seed)) for seed in range(3))
    assert logged({"faces": [first, second], "cars": third}) == {
        f"val_{name}_tar_far_5e_2": tar(*noisy(seed=seed)) for seed, name in enumerate(("faces_0", "faces_1", "cars"))
    }


class Joining(Passthrough):
    def validation_step(self, batch, batch_idx):
        return {key: torch.cat([part[key] for part in batch if part]) for key in ("embeddings", "identities")}


def test_a_combined_loader_that_is_not_sequential_is_one_data_set():
    embeddings, identities = noisy()

    def combined(mode):
        parts = slice(48), slice(48, None)
        return CombinedLoader([loader(embeddings[rows], identities[rows]) for rows in parts], mode)

    for mode, samples in (("max_size", 120), ("min_size", 96)):
        callback = COVECallback(**NOISY)
        assert list(trainer(callback).validate(Joining(), combined(mode), verbose=False)[0]) == [KEY]
        assert callback.report.counts.samples == samples
    with pytest.warns(UserWarning, match="same embedding as another"):
        logged(combined("max_size_cycle"), Joining())
    with pytest.raises(ValueError, match=r"max_size mode.*sequential"):
        logged(combined("max_size"), Joining(), probe_loader=0, reference_loader=1)


def test_a_probe_and_a_reference_loader_are_one_data_set():
    embeddings, identities = noisy(60, each=4)
    sides = {"query": (embeddings[::2], identities[::2]), "gallery": (embeddings[1::2], identities[1::2])}
    sessions = torch.arange(120) % 2
    loaders = {name: loader(*data, labels={"sessions": sessions}) for name, data in sides.items()}
    both = tar(
        *map(torch.cat, zip(*sides.values(), strict=True)),
        sample_ids=[*range(120)] * 2,
        sides=["probe"] * 120 + ["reference"] * 120,
        sessions=sessions.repeat(2),
    )
    assert logged(loaders, probe_loader="query", reference_loader=1) == {KEY: both}
    assert logged({"other": loader(*noisy())} | loaders, probe_loader="query", reference_loader="gallery") == {
        "val_other_tar_far_5e_2": tar(*noisy()),
        "val_query_tar_far_5e_2": both,
    }
    loaders["query"] = loader(*sides["query"], labels={"sides": ["gallery"] * 120})
    with pytest.warns(UserWarning, match="'reference' to rows of `probe_loader`"):
        assert logged(loaders, probe_loader=0, reference_loader=1) == {KEY: 0}
    for options, cause in (
        ({"probe_loader": 0}, "go together"),
        ({"probe_loader": 0, "reference_loader": "query"}, "both name"),
        ({"probe_loader": 0, "reference_loader": 2}, "reference_loader is 2"),
    ):
        with pytest.raises(ValueError, match=cause):
            logged(loaders, **options)


@pytest.mark.parametrize("other", [{"rule": "cove_capped"}, {"template_size": 2}, {"per_group": True}])
def test_callbacks_that_differ_only_in_an_option_are_told_to_take_names(other):
    callbacks = COVECallback(confidence=0.9), COVECallback(confidence=0.9, **other)
    with pytest.raises(ValueError, match="its own `name`"):
        trainer(*callbacks).validate(Passthrough(), loader(*noisy()))


def test_a_resume_inside_validation_gives_no_tar_from_a_part():
    class Interrupted(Passthrough):
        def validation_step(self, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (1, 3):
                raise InterruptedError
            return batch

    data = loader(*noisy(4)), loader(*noisy())
    with suppress(InterruptedError):
        trainer(COVECallback(**NOISY), OnExceptionCheckpoint("."), max_epochs=3).fit(Interrupted(), *data)
    best, logger = ModelCheckpoint("best", monitor=KEY, mode="max"), CSVLogger("logs")
    stopping = EarlyStopping(KEY, mode="max", divergence_threshold=0.01)
    run = trainer(COVECallback(**NOISY), best, stopping, max_epochs=3, logger=logger)
    with pytest.warns(UserWarning, match="resumed in the middle of validation"):
        run.fit(Passthrough(), *data, ckpt_path="on_exception.ckpt")
    assert best.best_model_score == tar(*noisy())
    with Path(logger.experiment.metrics_file_path).open() as lines:
        assert {float(row[KEY]) for row in csv.DictReader(lines) if row[KEY]} == {tar(*noisy())}


def test_a_stream_that_starts_again_after_a_resume_is_scored():
    class Interrupted(Passthrough):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 3:
                raise InterruptedError
            return batch

    data = loader(*noisy(4)), stream(*noisy())
    with suppress(InterruptedError):
        trainer(COVECallback(**NOISY), OnExceptionCheckpoint("."), max_epochs=1).fit(Interrupted(), *data)
    run = trainer(COVECallback(**NOISY), max_epochs=1)
    run.fit(Passthrough(), *data, ckpt_path="on_exception.ckpt")
    assert run.callback_metrics[KEY] == tar(*noisy())


def test_a_strategy_without_torch_distributed_is_refused():
    strategy = SingleDeviceStrategy()
    strategy.world_size = 2
    with pytest.raises(ValueError, match=r"2 processes without torch\.distributed"):
        trainer(COVECallback(), strategy=strategy).validate(Passthrough(), loader(*noisy()))


@pytest.mark.parametrize(
    ("name", "label", "cause"),
    [
        ("identities", None, "is empty"),
        ("identities", float("nan"), "is empty"),
        ("identities", "1.23E+17", "rounded"),
        ("sides", None, "A side is probe or reference"),
        ("sides", "left", "A side is probe or reference"),
        ("groups", None, "two groups"),
        ("groups", "caf\udce9", "two groups"),
        ("sessions", None, "blank `sessions`"),
        ("sample_ids", None, "blank `sample_ids`"),
    ],
)
def test_blank_and_damaged_labels_warn(name, label, cause):
    embeddings, identities = noisy()
    good = {"identities": identities.tolist(), "sides": ["probe", "reference"] * 60, "groups": ["a"] * 120}
    step = {"embeddings": embeddings, "identities": identities, name: [label, *good.get(name, range(120))[1:]]}
    with pytest.warns(UserWarning, match=cause):
        by_callback = logged(DataLoader([0]), extract=lambda *_: step, module=Ignoring())[KEY]
    metric = COVEFAR(**NOISY)
    metric.update(**step)
    with pytest.warns(UserWarning, match=cause):
        assert (metric.compute() > 0) == (by_callback > 0) == cause.startswith("blank")


class Ignoring(Passthrough):
    def validation_step(self, batch, batch_idx):
        return None
