"""`Gallery.search` beside faiss's flat index and a float32 product: python benchmarks/search.py [embeddings.npz]

The file, as `cove embed` writes it, adds real embeddings. Set OPENBLAS_CORETYPE to suit the processor, such as SkylakeX
with AVX-512: the OpenBLAS inside faiss does not know newer ones, and then takes several times as long.
"""

import sys
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import torch
from measuring import KERNELS, announce, embeddings_for, real_embeddings, side_by_side, table

from cove_lightning import Gallery

PROBES, BLOCK = 2000, 2048


def by_product(multiply, enrolled, probes):
    best = [multiply(probes, block).max(dim=1) for block in enrolled.split(max(BLOCK, BLOCK**2 // 4 // len(probes)))]
    return torch.stack([each.values for each in best]).max(dim=0).values


def contenders(enrolled):
    gallery, index = Gallery(enrolled, np.arange(len(enrolled))), faiss.IndexFlatIP(enrolled.shape[1])
    index.add(enrolled.numpy())
    return {
        "Gallery.search": lambda probes: gallery.search(probes).scores,
        "faiss": lambda probes: torch.from_numpy(index.search(probes.numpy(), 1)[0][:, 0]),
        **{name: partial(by_product, multiply, enrolled) for name, multiply in KERNELS.items()},
    }


def rows(name, embeddings):
    order = torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(0))
    units = torch.nn.functional.normalize(embeddings[order])
    works, probes = contenders(units[PROBES:]), units[:PROBES]
    ours, *others = (work(probes).float() for work in works.values())
    assert all((ours - other).abs().max() < 0.005 for other in others), "the contenders found different best scores"
    for count, rounds in ((PROBES, 7), (1, 51)):
        times = side_by_side({key: partial(work, probes[:count]) for key, work in works.items()}, rounds)
        mine, *theirs = times.values()
        shape = f"{count:,} in {len(units) - PROBES:,} x {units.shape[1]}, {name}"
        yield shape, *(f"{1000 * each:,.1f}" for each in times.values()), f"{mine / min(theirs):.2f}"


if __name__ == "__main__":
    announce()
    sets = {"synthetic": embeddings_for([1] * 100_000 + [1] * PROBES, 512)[0]}
    sets |= {Path(path).stem: real_embeddings(path)[0] for path in sys.argv[1:]}
    table(
        ["median milliseconds", "Gallery.search", "faiss", *KERNELS, "over the fastest other"],
        (row for name, embeddings in sets.items() for row in rows(name, embeddings)),
    )
