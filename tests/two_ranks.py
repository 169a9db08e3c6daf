"""Run by test_distributed.py as two processes. Each saves what it saw in every case."""

import json
import os
import warnings
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from modules import Passthrough, loader, stream, trainer
from support import NOISY, noisy, one_hot
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler

from cove_lightning import COVEFAR, COVECallback
from cove_lightning.metrics import scoring
from cove_lightning.overlap.record import TrainingRecord

NAMES = ["007", "7", "zèbre", *map(str, range(100, 117))]


def with_singleton():
    """121 rows, so that the sampler repeats the first: a singleton. Two distinct samples have equal vectors."""
    embeddings, identities = noisy()
    embeddings[1] = embeddings[0]
    return torch.cat([torch.ones(1, 16), embeddings]), torch.cat([torch.tensor([99]), identities])


def layouts():
    """The labels and options of some evaluations, on 241 rows so that the sampler pads."""
    rows = torch.arange(241)
    sides = ["probe" if row % 2 else "reference" for row in rows]
    return {
        "sides": ({"sides": sides}, {}),
        "templates": ({}, {"template_size": 2}),
        "sessions": ({"sessions": (rows % 3 == 0).long()}, {}),
        "per group": ({"groups": rows // 4 % 2}, {"per_group": True}),
        "capped": ({}, {"confidence": 0.6, "rule": "cove_capped"}),
    }


def four_each():
    return [each[:241] for each in noisy(61, each=4)]


def two_sides():
    """121 probes and 119 references."""
    embeddings, identities = noisy(60, each=4)
    probes = (torch.arange(240) % 2 == 1) | (torch.arange(240) == 0)
    return [(embeddings[rows], identities[rows]) for rows in (probes, ~probes)]


class FirstRankOnly(IterableDataset):
    def __iter__(self):
        return iter(loader(*noisy(), ids=True).dataset if os.environ["LOCAL_RANK"] == "0" else [])


class WithMetric(Passthrough):
    def __init__(self):
        super().__init__()
        self.metric = COVEFAR(**NOISY)

    def validation_step(self, batch, batch_idx):
        self.metric(**batch)
        self.log("metric", self.metric)
        return batch


class Tapped(Passthrough):
    def __init__(self):
        super().__init__()
        self.neck = torch.nn.Identity()

    def validation_step(self, batch, batch_idx):
        self.neck(batch["embeddings"])


def by_callback(data, module=None, fit=False, **options):
    callback = COVECallback(**NOISY, check_overlap=False, **options)
    run = trainer(callback, devices=2, strategy="ddp", max_epochs=1, enable_checkpointing=False)
    if fit:
        run.fit(module or Passthrough(), loader(*noisy(4)), data)
    else:
        run.validate(module or Passthrough(), data, verbose=False)
    logged = {key: value.item() for key, value in run.callback_metrics.items()}
    return logged | {"report": callback.report and callback.report.to_dict() | {"checkpoint": None, "layer_hashes": []}}


def remembered():
    """The overlap of the identities 100 to 1,999 with a run that is saved and resumed. Each rank sees half of them."""
    validation = loader(noisy()[0], noisy()[1] + 1000)
    for epochs, resumed in ((1, None), (2, "run.ckpt")):
        run = trainer(COVECallback(**NOISY), devices=2, strategy="ddp", max_epochs=epochs, enable_checkpointing=False)
        run.fit(
            Passthrough(), loader(torch.ones(10, 2), torch.arange(10) + 100 * epochs), validation, ckpt_path=resumed
        )
        run.save_checkpoint("run.ckpt")
    overlap = TrainingRecord.within(torch.load("run.ckpt", weights_only=True)).overlap(map(str, range(100, 2000)))
    return {"overlap": [overlap.trained, overlap.validated]}


def saved_in_an_epoch():
    """What checkpoints of the first step know of the identities that each rank has seen, and of new ones."""
    savers = [
        ModelCheckpoint(kind, "step", every_n_train_steps=1, save_weights_only=kind == "weights", monitor=monitor)
        for kind, monitor in (("weights", "step"), ("whole", None))
    ]
    run = trainer(COVECallback(**NOISY), *savers, devices=2, strategy="ddp", max_steps=1)
    names = [f"bird {number}" for number in range(10)]
    run.fit(Passthrough(), loader(torch.ones(10, 2), names, batch_size=3))
    found = {}
    for kind in ("whole", "weights"):
        content = torch.load(f"{kind}/step.ckpt", weights_only=True)
        record = TrainingRecord.within(content if kind == "whole" else content["state_dict"]._metadata[""])
        found[kind] = [record.overlap(names).trained, record.overlap(["cat"]).trained]
    return found


def own_gather(tensor, group=None):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    torch.distributed.all_gather(parts, tensor, group=group)
    return parts


def by_metric(batches, labels=None, **options):
    metric = COVEFAR(**options or NOISY)
    for batch in batches:
        metric.update(*batch, **labels or {})
    first, report = metric.compute().item(), metric.report()
    return {"tars": [first, metric.compute().item()], "report": report and report.to_dict()}


def in_own_group(rank):
    """The other rank holds NaNs, which would spoil the result if the group were passed over."""
    group, (embeddings, identities) = torch.distributed.new_subgroups(1)[0], noisy()
    return by_metric([(embeddings * torch.nan if rank else embeddings, identities)], **NOISY, process_group=group)


def main():
    rank, scored, score = int(os.environ["LOCAL_RANK"]), [], scoring.score_epoch
    scoring.score_epoch = lambda *given, **options: scored.append(1) or score(*given, **options)
    embeddings, identities = noisy()
    spoiled = embeddings.index_fill(0, torch.tensor(5), torch.nan)
    vectors, labels = (each[rank::2].flip(0) if rank else each[::2] for each in one_hot())
    uneven = torch.arange(120)[100:].split(3) if rank else [torch.arange(100)]
    cases = {
        "padding": lambda: by_callback(loader(*with_singleton()), save_report=True),
        "padding in fit": lambda: by_callback(loader(*with_singleton()), fit=True),
        "padding with ids": lambda: by_callback(loader(*with_singleton(), ids=True), WithMetric()),
        "callback, empty rank": lambda: by_callback(DataLoader(FirstRankOnly(), batch_size=16)),
        "submodule": lambda: by_callback(loader(*with_singleton()), Tapped(), fit=True, embeddings="neck"),
        "callback, NaN": lambda: by_callback(loader(spoiled, identities)),
        "uneven": lambda: by_metric([(embeddings[rows], identities[rows]) for rows in uneven]),
        "metric, padding": lambda: by_metric([[each[torch.arange(rank, 122, 2) % 121] for each in with_singleton()]]),
        "empty rank": lambda: by_metric([(embeddings, identities)] if rank else []),
        "NaN": lambda: by_metric([(spoiled[rank::2], identities[rank::2])]),
        "text": lambda: by_metric([(vectors, [NAMES[each] for each in labels])], far=0.01, num_calibration=13),
        "shuffled": lambda: by_callback(loader(*with_singleton(), shuffle=True)),
        "wrapped sampler": lambda: by_callback(
            loader(*with_singleton(), sampler=SubsetRandomSampler(range(121), torch.Generator().manual_seed(0)))
        ),
        "tensor parallel": lambda: by_callback(loader(*noisy(), sampler=DistributedSampler(range(120), 1, 0))),
        "unsharded stream": lambda: by_callback(stream(*noisy())),
        "sharded stream": lambda: by_callback(stream(embeddings[rank::2], identities[rank::2])),
        "own gather": lambda: by_metric([(embeddings, identities)] if rank else [], **NOISY, dist_sync_fn=own_gather),
        "remembered": remembered,
        "saved in an epoch": saved_in_an_epoch,
        "own group": lambda: in_own_group(rank),
        "more figures": lambda: by_callback(loader(*with_singleton()), fpir=0.2, metrics="eer", save_embeddings=True),
        "two loaders": lambda: by_callback(
            [loader(*noisy()), *(loader(*side) for side in two_sides())], probe_loader=1, reference_loader=2
        ),
    }
    for name, (columns, options) in layouts().items():
        own = {key: each[rank::2] for key, each in (columns | {"sample_ids": range(241)}).items()}
        cases[f"callback, {name}"] = partial(by_callback, loader(*four_each(), labels=columns), **options)
        cases[f"metric, {name}"] = partial(
            by_metric, [[each[rank::2] for each in four_each()]], own, **NOISY, **options
        )
    seen = {}
    for name, case in cases.items():
        scored.clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            seen[name] = case() | {"warnings": [str(each.message) for each in caught if "COVE" in str(each.message)]}
        seen[name]["scored"] = len(scored)
    Path(f"rank{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
