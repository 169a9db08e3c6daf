"""The rules beyond the paper's, on real data: python benchmarks/own_rules.py omniglot.npz abt.npz

The files are as `cove embed` writes them. The first needs groups, and the second sides.
"""

import sys

import numpy as np
from measuring import table

from cove_lightning import Gallery, evaluate, hub_model

DRAWS = 300


def loaded(path, *columns):
    with np.load(path) as saved:
        return {name: saved[name] for name in ("embeddings", "identities", *columns)}


def verification(name, data, rules=("cove",), far=1e-3, **options):
    report = evaluate(**data, far=far, draws=DRAWS, **options)
    for rule in rules:
        row = report.result(far, rule=rule)
        figures = f"{row.tar:.4f} ± {row.tar_error:.4f}", f"{row.measured_far / far:.2f}", f"{row.share_over_far:.1%}"
        yield name, f"{far:g}", f"`{rule}`", *figures


def one_search(data, random, fpir, enrol, strangers, calibrate_on):
    """The FPIR and DIR of a real `Gallery`, with each identity counting alike."""
    embeddings, (names, owners) = data["embeddings"], np.unique(data["identities"], return_inverse=True)
    shuffled, place = random.permutation(len(owners)), random.permutation(len(names))[owners]
    is_reference = data["sides"] == "reference" if "sides" in data else np.ones(len(owners), dtype=bool)

    def one_of_each(allowed):
        rows = shuffled[allowed[shuffled]]
        return rows[np.unique(owners[rows], return_index=True)[1]]

    enrolled = one_of_each(is_reference & (place < enrol))
    is_probe = ~is_reference if "sides" in data else ~np.isin(np.arange(len(owners)), enrolled)
    spared = (place >= enrol) & (place < enrol + strangers)
    given = one_of_each(is_probe & (spared if calibrate_on == "strangers" else place < enrol))
    calibration = None if calibrate_on == "gallery" else (embeddings[given], owners[given])
    gallery = Gallery(embeddings[enrolled], owners[enrolled], calibration=calibration, fpir=fpir)
    probes = one_of_each(is_probe & ~spared)
    found, known = np.array(gallery.search(embeddings[probes]).identities), place[probes] < enrol
    return found[~known].astype(bool).mean(), (found == owners[probes].astype(str))[known].mean()


def search(name, data, *setting):
    random = np.random.default_rng(0)
    rates = np.array([one_search(data, random, *setting) for _ in range(DRAWS)])
    errors = rates.std(axis=0, ddof=1) / DRAWS**0.5
    return name, *setting, *(f"{mean:.4f} ± {error:.4f}" for mean, error in zip(rates.mean(0), errors, strict=True))


if __name__ == "__main__":
    drawings, grouped, shops = loaded(sys.argv[1]), loaded(sys.argv[1], "groups"), loaded(sys.argv[2], "sides")
    hubs = dict(zip(("embeddings", "identities"), hub_model(num_identities=4000), strict=True))
    sure, size = {"rules": ("cove", "cove_capped"), "confidence": 0.95}, {"num_calibration": 800}
    table(
        ["data", "FAR", "rule", "TAR", "measured FAR / asked", "sets over the FAR"],
        [
            *verification("Omniglot", drawings, **size),
            *verification("Omniglot, templates of 2", drawings, template_size=2, **size),
            *verification("Omniglot, each alphabet alone", grouped, far=1e-2, per_group=True, **size),
            *verification("Omniglot, 95% confidence", drawings, **sure, **size),
            *verification("Abt-Buy, two sides", shops),
            *verification("hub model, 95% confidence", hubs, **sure, **size),
            *verification("the same, two sides", hubs, sides=["probe", "reference"] * 8000, **sure, **size),
        ],
    )
    table(
        ["a search", "FPIR asked", "enrolled", "strangers set aside", "calibrated on", "measured FPIR", "DIR"],
        [
            search("Omniglot", drawings, 0.1, 800, 400, "strangers"),
            search("Omniglot", drawings, 0.1, 800, 400, "gallery"),
            search("Abt-Buy", shops, 0.05, 538, 269, "strangers"),
            search("Abt-Buy", shops, 0.05, 538, 269, "enrolled"),
        ],
    )
