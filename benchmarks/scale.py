"""Time and peak memory on large and on skewed data: python benchmarks/scale.py [part of a case's name]"""

import sys
from functools import partial

from measuring import announce, embeddings_for, in_own_process, table

from cove_lightning import evaluate

SOP = [5] * 15_600 + [6] * 7_000
ALL_FARS = [10.0**-power for power in range(1, 8)]


def collapsed():
    embeddings, identities = embeddings_for([5] * 12_000, 256)
    return embeddings.fill_(1), identities


CASES = {
    "120,000 x 768, m = 1,000": (partial(embeddings_for, SOP, 768), {"far": ALL_FARS}),
    "120,000 x 768, m = 10,000": (partial(embeddings_for, SOP, 768), {"far": ALL_FARS, "num_calibration": 10_000}),
    "20,000 x 768, m = 50, FAR 0.1": (partial(embeddings_for, [5] * 4000, 768), {"far": 0.1, "num_calibration": 50}),
    **{
        f"{count:,} x 256": (partial(embeddings_for, [5] * (count // 5), 256), {})
        for count in (60_000, 250_000, 500_000, 1_000_000)
    },
    "60,000 x 256, one identity of 50,000": (partial(embeddings_for, [50_000] + [5] * 2_000, 256), {}),
    "60,000 x 256, ten identities of 5,000": (partial(embeddings_for, [5_000] * 10 + [5] * 2_000, 256), {}),
    "60,000 x 256, collapsed": (collapsed, {}),
}


def run(embeddings, identities, **options):
    options = {"far": (1e-3, 1e-4, 1e-5), "num_calibration": 1000} | options
    return evaluate(embeddings, identities, **options).result(options["far"] if options["far"] == 0.1 else 1e-4)


def rows(wanted):
    for name, (make, options) in CASES.items():
        if wanted in name:
            row, seconds, peak, _ = in_own_process(make, partial(run, **options))
            ratio = f"{row.measured_far / row.level:.2f} ± {row.measured_far_error / row.level:.2f}"
            yield name, f"{seconds:.1f}", f"{peak:.2f}", f"{row.tar:.3f}", ratio


if __name__ == "__main__":
    announce()
    table(
        ["100 draws", "seconds", "peak GB in all", "TAR at 1e-4, or the one FAR", "FAR / level"],
        rows("".join(sys.argv[1:])),
    )
