"""What sides, templates, sessions, groups and the capped rule cost, on 20,000 x 768: python benchmarks/layouts.py"""

from functools import partial

import numpy as np
from measuring import announce, embeddings_for, in_own_process, side_by_side, table

from cove_lightning import evaluate

IDENTITIES, EACH = 4000, 5
TURN = np.tile(np.arange(EACH), IDENTITIES)
LAYOUTS = {
    "plain": {},
    "two sides": {"sides": np.where(TURN < 2, "reference", "probe")},
    "templates of 2": {"template_size": 2},
    "3 sessions": {"sessions": TURN % 3},
    "20 groups, each alone": {"groups": np.arange(IDENTITIES).repeat(EACH) % 20, "per_group": True},
    "confidence 0.95, with the capped rule": {"confidence": 0.95},
}
make = partial(embeddings_for, [EACH] * IDENTITIES, 768)


def run(embeddings, identities, **layout):
    evaluate(embeddings, identities, far=(1e-3, 1e-4, 1e-5), num_calibration=1000, draws=200, **layout)


if __name__ == "__main__":
    announce()
    memory = {name: in_own_process(make, partial(run, **layout))[3] for name, layout in LAYOUTS.items()}
    data = make()
    times = side_by_side({name: partial(run, *data, **layout) for name, layout in LAYOUTS.items()}, rounds=3)
    table(
        ["median of 3", "seconds", "times plain", "GB beyond the embeddings"],
        ([name, f"{each:.1f}", f"{each / times['plain']:.2f}", f"{memory[name]:.2f}"] for name, each in times.items()),
    )
