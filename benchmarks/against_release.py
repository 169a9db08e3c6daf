"""This code beside an earlier commit and bare products: python benchmarks/against_release.py COMMIT [ROUNDS]

Run it in a clone. Each version has a process of its own, and they take turns. Set OPENBLAS_CORETYPE as for search.py.
"""

import logging
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import faiss
import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from measuring import KERNELS, announce, bare_product, embeddings_for, half_product, side_by_side, table, timed
from training import TimedCallback

import cove_lightning
from cove_lightning import Gallery, evaluate

data = cache(lambda identities, each, width: embeddings_for([each] * identities, width))


class Passthrough(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return self.weight.sum()

    def validation_step(self, batch):
        return {"embeddings": batch[0], "identities": batch[1]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def epoch(width, **options):
    """The seconds in the callback's hooks during one epoch of `fit`, and what it logs."""
    embeddings, identities = data(12_000, 5, width)
    rows = torch.utils.data.TensorDataset(embeddings, torch.from_numpy(identities))
    callback = TimedCallback(**options)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = Trainer(callbacks=[callback], max_epochs=1, num_sanity_val_steps=0, accelerator="cpu", **quiet)
    trainer.fit(Passthrough(), torch.utils.data.DataLoader([0]), torch.utils.data.DataLoader(rows, batch_size=256))
    return callback.seconds, {key: value.item() for key, value in trainer.callback_metrics.items()}


def draws():
    reports = []
    run = partial(evaluate, *data(4000, 5, 768), far=(1e-3, 1e-4, 1e-5), num_calibration=1000, draws=200)
    seconds = timed(lambda: reports.append(run()))
    return seconds, [row.tar for row in reports[0].results if row.rule == "cove"]


def search(probes, enrolled, repeats):
    units = data(102_000, 1, 512)[0]
    gallery = Gallery(units[-enrolled:], np.arange(enrolled))
    found = gallery.search(units[:probes])
    seconds = statistics.median(timed(partial(gallery.search, units[:probes])) for _ in range(repeats))
    return seconds, (found.identities, found.scores.tolist())


def fastest_product(product):
    return min(side_by_side({name: partial(product, multiply=each) for name, each in KERNELS.items()}, 1).values())


def half_of(*shape):
    """Every block takes as long as any other, so a part of the matrix is timed."""
    embeddings = data(*shape)[0]
    part = embeddings[:20_480]
    return fastest_product(partial(half_product, part)) * (len(embeddings) / len(part)) ** 2


def whole_product():
    units = data(102_000, 1, 512)[0]
    return fastest_product(partial(bare_product, left=units[:2000], right=units[2000:]))


def by_faiss():
    units, index = data(102_000, 1, 512)[0].numpy(), faiss.IndexFlatIP(512)
    index.add(units[-6000:])
    return statistics.median(timed(partial(index.search, units[:1], 1)) for _ in range(101))


# Each work has its baseline, if it has one. Only those are timed with screening too.
WORKS = {
    "an epoch of `fit`, 60,000 x 512": (partial(epoch, 512), partial(half_of, 12_000, 5, 512)),
    "the same at width 32": (partial(epoch, 32), None),
    'with `metrics="all"` and `fpir`, width 512': (partial(epoch, 512, metrics="all", fpir=0.01), None),
    'with `metrics="all"` and `fpir`, width 32': (partial(epoch, 32, metrics="all", fpir=0.01), None),
    "200 draws on 20,000 x 768": (draws, partial(half_of, 4000, 5, 768)),
    "2,000 probes in 100,000 x 512": (partial(search, 2000, 100_000, 3), whole_product),
    "one probe in 6,000 x 512": (partial(search, 1, 6000, 101), by_faiss),
}


def measure(name, screens):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    module = screening()
    own = module.is_worthwhile
    module.is_worthwhile = own if screens else lambda: False
    try:
        return WORKS[name][0]()
    finally:
        module.is_worthwhile = own


def screening():
    """This module has moved between versions."""
    return next(each for key, each in sys.modules.items() if key.startswith("cove_") and key.endswith(".screening"))


def location():
    return cove_lightning.__file__


def rows(earlier, rounds):
    for name, (_, baseline) in WORKS.items():
        for screens in (False, True) if baseline and screening().is_worthwhile() else (False,):
            times = []
            for _ in range(rounds):
                before, expected = earlier.submit(measure, name, screens).result()
                now, found = measure(name, screens)
                assert found == expected, f"{name}: the two versions disagree"
                times.append((before, now, baseline() if baseline else np.nan))
            before, now, bare = np.median(times, axis=0)
            over_bare = [f"{bare:.3g}", f"{now / bare:.2f}"] if baseline else ["", ""]
            yield name, "on" if screens else "off", f"{before:.3g}", f"{now:.3g}", f"{now / before:.2f}", *over_bare


if __name__ == "__main__":
    announce()
    commit, rounds = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 3
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        archive = subprocess.run(["git", "archive", commit, "cove_lightning"], check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        sys.path.insert(0, folder)  # the new process starts with this one's path
        assert pool.submit(location).result().startswith(folder)
        sys.path.remove(folder)
        header = ["median seconds", "screening", commit, "now", "now / then", "baseline", "now / baseline"]
        table(header, rows(pool, rounds))
