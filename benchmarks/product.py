"""`evaluate` over a bare float32 product of half the score matrix: python benchmarks/product.py [embeddings.npz]"""

import sys
from functools import partial
from pathlib import Path

from measuring import KERNELS, announce, embeddings_for, half_product, real_embeddings, side_by_side, table

from cove_lightning import evaluate
from cove_lightning.core.rules import RULES


def row(name, embeddings, identities):
    size = min(1000, len(set(identities)) // 2)
    run = partial(evaluate, embeddings, identities, far=(1e-3, 1e-4, 1e-5), num_calibration=size, draws=200)
    works = {key: partial(half_product, embeddings, kernel) for key, kernel in KERNELS.items()}
    works |= {"evaluate": run, "all": partial(run, rules=sorted(set(RULES) - {"bootstrap", "cove_capped"}))}
    times = side_by_side(works)
    ratio = times["evaluate"] / min(times[key] for key in KERNELS)
    shape = f"{len(embeddings):,} x {embeddings.shape[1]}, {name}"
    return shape, *(f"{each:.2f}" for each in (*times.values(), ratio))


if __name__ == "__main__":
    announce()
    sets = {"synthetic": embeddings_for([5] * 4000, 768)}
    sets |= {Path(path).stem: real_embeddings(path) for path in sys.argv[1:]}
    table(
        ["median seconds", *KERNELS, "`evaluate`", "with all rules but `bootstrap`", "`evaluate` / faster product"],
        (row(name, *data) for name, data in sets.items()),
    )
