"""How often the 95% interval of a TAR holds the TAR of the population, over many data sets drawn from it.

The population's TAR is taken as the mean over the data sets, each of which estimates it without bias.
"""

import sys
import warnings

import numpy as np
from measuring import table

from cove_lightning import evaluate

WIDTH, FARS, DRAWS = 24, (1e-1, 1e-2, 1e-3), 20


def population(random, identities, each, noise=0.6):
    """Identities differ in how noisy they are, and one in twenty leans far towards a common direction."""
    centres = random.normal(size=(identities, WIDTH))
    centres[:, 0] += np.where(random.random(identities) < 0.05, 8, 1.5)
    labels = np.repeat(np.arange(identities), each)
    noises = noise * random.lognormal(0, 0.4, identities)[labels, None]
    return {"embeddings": centres[labels] + noises * random.normal(size=(len(labels), WIDTH)), "identities": labels}


def two_sided(random):
    return population(random, 200, 2) | {"sides": ["probe", "reference"] * 200}


def fixed(random):
    pool = population(random, 60, 3)
    return population(random, 120, 3) | {
        "split": "fixed",
        "calibration": (pool["embeddings"], -1000 - pool["identities"]),
    }


def by_group(random):
    return population(random, 160, 3) | {"groups": np.repeat(random.integers(0, 2, 160), 3), "per_group": True}


CASES = {
    "one side, 30 x 4": lambda random: population(random, 30, 4),
    "one side, 120 x 3": lambda random: population(random, 120, 3),
    "one side, 100 x 3, easy": lambda random: population(random, 100, 3, noise=0.25),
    "two sides, 200 x 2": two_sided,
    "fixed split, 60 and 120 x 3": fixed,
    "per group, 160 x 3": by_group,
    "confidence 0.9, 200 x 2": lambda random: population(random, 200, 2) | {"confidence": 0.9},
}


def rows(sets):
    for name, make in CASES.items():
        reports = [
            evaluate(**make(np.random.default_rng(seed)), far=FARS, draws=DRAWS, rules="cove") for seed in range(sets)
        ]
        for own in zip(*(report.results for report in reports), strict=True):
            if any(row.tar_low is None for row in own):
                continue
            tar, low, high, error, draws_alone = (
                np.array([getattr(row, key) for row in own])
                for key in ("tar", "tar_low", "tar_high", "tar_population_error", "tar_error")
            )
            under, over = np.mean(high < tar.mean()), np.mean(low > tar.mean())
            spreads = (f"{each:.3f}" for each in (tar.mean(), tar.std(ddof=1), error.mean(), draws_alone.mean()))
            yield name, own[0].rule, own[0].far, *spreads, f"{1 - under - over:.1%}", f"{under:.1%}", f"{over:.1%}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # among hundreds of data sets, some look shifted by chance
    header = [
        "data",
        "rule",
        "FAR",
        "TAR",
        "its spread",
        "population error",
        "tar_error",
        "held",
        "too low",
        "too high",
    ]
    table(header, rows(int(sys.argv[1]) if sys.argv[1:] else 300))
