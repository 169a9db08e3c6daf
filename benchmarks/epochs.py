"""What an epoch's figures cost, beside bare products and other tools: python benchmarks/epochs.py [COMMIT]

With COMMIT, run it in a clone: `evaluate` on a million samples is then set beside that commit's. Set
OPENBLAS_CORETYPE as for search.py.
"""

import logging
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import faiss
import torch
from lightning.pytorch import Trainer
from measuring import KERNELS, announce, embeddings_for, half_product, peak_gigabytes, side_by_side, table, timed
from torch.utils.data import DataLoader, TensorDataset
from training import QUIET, Passthrough, TimedCallback

import cove_lightning

ROUNDS = 3
data = cache(lambda samples, width: embeddings_for([5] * (samples // 5), width))


def epoch(samples, **options):
    """Return the seconds in the callback's hooks during one epoch of `fit`."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    embeddings, identities = data(samples, 512)
    loader = DataLoader(TensorDataset(embeddings, torch.from_numpy(identities)), batch_size=256)
    callback = TimedCallback(**options)
    trainer = Trainer(callbacks=[callback], max_epochs=1, num_sanity_val_steps=0, accelerator="cpu", **QUIET)
    trainer.fit(Passthrough(), DataLoader([0]), loader)
    return callback.seconds


def half_of_the_scores(samples):
    products = (partial(half_product, data(samples, 512)[0], multiply) for multiply in KERNELS.values())
    return min(map(timed, products))


def accuracy_calculator():
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

    embeddings, identities = data(60_000, 512)
    calculator = AccuracyCalculator(("precision_at_1", "mean_average_precision_at_r"), k="max_bin_count")
    return timed(lambda: calculator.get_accuracy(torch.nn.functional.normalize(embeddings), identities))


def a_million():
    return timed(partial(cove_lightning.evaluate, *data(1_000_000, 256), far=(1e-2, 1e-4)))


def one_probe():
    """Return the seconds of the exported gallery and of faiss, for one probe."""
    from serving import session_of

    embeddings = embeddings_for([2] * 6000, 512)[0].numpy()
    enrolled, probe, index = embeddings[::2].copy(), embeddings[1:2], faiss.IndexFlatIP(512)
    index.add(enrolled)
    with tempfile.TemporaryDirectory() as folder:
        session = session_of(cove_lightning.Gallery(enrolled, range(6000)), Path(folder, "search.onnx"))
    works = {"ours": partial(session.run, None, {"probes": probe}), "faiss": partial(index.search, probe, 1)}
    in_a_row = {name: lambda work=work: [work() for _ in range(20)] for name, work in works.items()}
    return [seconds / 20 for seconds in side_by_side(in_a_row, 50).values()]


def location():
    return cove_lightning.__file__


@contextmanager
def process(commit=None):
    """Yield a function that runs a work in a new process, which imports this code or that of a commit."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        if commit:
            archive = subprocess.run(["git", "archive", commit, "cove_lightning"], check=True, capture_output=True)
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
            sys.path.insert(0, folder)  # the new process starts with this one's path
            assert pool.submit(location).result().startswith(folder)
            sys.path.remove(folder)
        yield lambda work, *arguments: pool.submit(work, *arguments).result()


def in_turns(*works):
    """Return the median of the seconds that each work reports."""
    return [statistics.median(each) for each in zip(*([work() for work in works] for _ in range(ROUNDS)), strict=True)]


def rows(commit):
    def row(name, baseline, ours, theirs):
        return name, f"{ours:.3g}", baseline, f"{theirs:.3g}", f"{ours / theirs:.2f}"

    default = partial(epoch, 60_000)
    for samples in (20_000, 60_000):
        times = in_turns(partial(epoch, samples), partial(half_of_the_scores, samples))
        yield row(f"an epoch on {samples:,}", "half the score matrix", *times)
    with process() as run:
        times = in_turns(partial(run, epoch, 600_000), default)
        yield row(f"an epoch on 600,000, with a peak of {run(peak_gigabytes):.1f} GB", "one on 60,000", *times)
    times = in_turns(partial(default, metrics=("rank1", "map_at_r")), accuracy_calculator)
    yield row("one on 60,000 with `rank1` and `map_at_r`", "`AccuracyCalculator`", *times)
    yield row("one probe in an exported gallery of 6,000", "faiss", *one_probe())
    with process() as now, process(commit) as then:
        yield row(
            "`evaluate` on 1,000,000 x 256",
            commit or "itself",
            *in_turns(partial(now, a_million), partial(then, a_million)),
        )


if __name__ == "__main__":
    announce()
    table(["width 512, median of 3", "seconds", "baseline", "its seconds", "ratio"], rows(*sys.argv[1:] or [None]))
