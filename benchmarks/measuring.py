"""Timing, peak memory and synthetic data for the speed benchmarks."""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import cpuinfo
import numpy as np
import torch

from cove_lightning import hub_model

BLOCK = 1024
# A float32 baseline gets the faster of these. Which it is depends on the processor.
KERNELS = {
    "torch.mm": lambda left, right: left @ right.T,
    "oneDNN": lambda left, right: torch.nn.functional.linear(left.to_mkldnn(), right).to_dense(),
}


def bare_product(multiply, left, right):
    for rows in left.split(BLOCK):
        for columns in right.split(BLOCK):
            multiply(rows, columns)


def half_product(embeddings, multiply):
    blocks = embeddings.split(BLOCK)
    for index, rows in enumerate(blocks):
        for columns in blocks[index:]:
            multiply(rows, columns)


def embeddings_for(counts, width):
    """`counts[i]` samples of identity i: the hub model's centres with more noise, turned into `width` dimensions."""
    random = torch.Generator().manual_seed(0)
    centres = torch.from_numpy(hub_model(num_identities=len(counts), samples_per_identity=1)[0])
    turn = torch.randn(centres.shape[1], width, generator=random)
    identities = np.repeat(np.arange(len(counts)), counts)
    embeddings = torch.empty(len(identities), width)
    for start in range(0, len(identities), 4096):  # in parts, so that making the data is not the peak of memory
        latent = centres[identities[start : start + 4096]]
        embeddings[start : start + 4096] = (latent + 0.14 * torch.randn(latent.shape, generator=random)) @ turn
    return embeddings, identities


def real_embeddings(path):
    with np.load(path) as saved:
        return torch.from_numpy(saved["embeddings"]).float(), saved["identities"]


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def side_by_side(works, rounds=5):
    """The median seconds of each. They take turns, so that a busy moment hurts all alike."""
    times = [[timed(work) for work in works.values()] for _ in range(rounds)]
    return dict(zip(works, map(statistics.median, zip(*times, strict=True)), strict=True))


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _measure(make, work):
    data = make()
    before, start = peak_gigabytes(), time.perf_counter()
    result = work(*data)
    return result, time.perf_counter() - start, peak_gigabytes(), peak_gigabytes() - before


def in_own_process(make, work):
    """The result of `work(*make())`, its seconds, the peak gigabytes, and how many of them the work added."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measure, make, work).result()


def table(header, rows):
    """Print Markdown, a row as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def announce():
    processor, instructions = cpuinfo.get_cpu_info()["brand_raw"], torch.backends.cpu.get_cpu_capability()
    print(f"{processor}, {instructions}, {torch.get_num_threads()} threads, torch {torch.__version__}")
