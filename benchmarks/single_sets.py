"""How far the FAR of one calibration set strays over the FAR that was asked for, on saved and on synthetic embeddings.

python benchmarks/single_sets.py omniglot_resnet18.npz
"""

import sys

import numpy as np
from measuring import real_embeddings, table

from cove_lightning import evaluate, hub_model

FAR, SIZES, DRAWS = 1e-3, (44, 300, 1000), 2000


def rows(name, embeddings, identities):
    for size in SIZES:
        report = evaluate(embeddings, identities, far=FAR, num_calibration=size, draws=DRAWS, rules="cove")
        ratios = np.array(report.result(FAR).measured_far_by_draw) / FAR
        tails = (f"{each:.2f}" for each in np.quantile(ratios, [0.9, 0.99]))
        yield name, f"{size:,}", f"{ratios.mean():.2f}", f"{(ratios > 1).mean():.0%}", *tails


if __name__ == "__main__":
    data = {path: real_embeddings(path) for path in sys.argv[1:]}
    data["hub model"] = hub_model(num_identities=6000, samples_per_identity=2)
    header = ["data", "identities", "mean", "sets over the FAR", "1 set in 10 is over", "1 set in 100 is over"]
    table(header, (row for name, each in data.items() for row in rows(name, *each)))
