"""The TAR from sampled hub loads beside the exact one, on 25,000 samples: python benchmarks/sampling.py"""

from unittest import mock

import numpy as np
from measuring import table

from cove_lightning import evaluate
from cove_lightning.evaluation.calibration_cells import Cell

IDENTITIES, EACH, WIDTH, EPOCHS = 5000, 5, 24, 8
# Noise of this length on embeddings of about length 1 makes each epoch from the same embeddings.
CHANGE = 0.002
CASES = {
    "no look-alikes": (0, {}),
    "strong look-alikes": (2, {}),
    "and templates of 2": (2, {"template_size": 2}),
    "and the capped rule": (2, {"confidence": 0.95, "rules": "cove_capped"}),
}


def row(name, strength, options):
    """A tenth of the identities lean towards one direction, by up to `strength` times their own length."""
    random, identities = np.random.default_rng(0), np.repeat(np.arange(IDENTITIES), EACH + ("template_size" in options))

    def noise(rows):
        return random.normal(size=(rows, WIDTH)) / WIDTH**0.5

    centres = noise(IDENTITIES)
    centres[:, 0] += strength * random.random(IDENTITIES) * (random.random(IDENTITIES) < 0.1)
    embeddings = centres[identities] + 0.6 * noise(len(identities))
    epochs = [embeddings + CHANGE * noise(len(identities)) for _ in range(EPOCHS)]
    options = {"far": 1e-3, "num_calibration": 1000, "rules": "cove", "sample_ids": range(len(identities))} | options

    def results():
        return [evaluate(each, identities, **options).result(1e-3, options["rules"]) for each in epochs]

    sampled = results()
    with mock.patch.object(Cell, "samples_loads", False):
        exact = results()
    movements = [np.std([each.tar for each in own]) for own in (sampled, exact)]
    figures = exact[0].tar, sampled[0].tar, exact[0].tar_error, sampled[0].tar_error
    return name, *(f"{each:.5f}" for each in figures), f"{movements[0] / movements[1]:.2f}"


if __name__ == "__main__":
    header = ["FAR 1e-3, m = 1,000", "exact TAR", "sampled", "exact error", "sampled error", "movement over the exact"]
    table(header, (row(name, *case) for name, case in CASES.items()))
