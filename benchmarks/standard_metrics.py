"""What all five standard metrics add to `evaluate` on 20,000 x 768, in processor time and memory."""

import time
from functools import partial

from measuring import announce, embeddings_for, in_own_process, table

from cove_lightning import evaluate

SAMPLES, WIDTH = 20_000, 768


def work(metrics, embeddings, identities):
    start = time.process_time()
    report = evaluate(embeddings, identities, metrics=metrics)
    return time.process_time() - start, report.metrics


def row(each):
    make = partial(embeddings_for, [each] * (SAMPLES // each), WIDTH)
    ((plain, _), _, plain_peak, _), ((full, found), _, full_peak, _) = (
        in_own_process(make, partial(work, metrics)) for metrics in ((), "all")
    )
    costs = f"{plain:.1f} s", f"{full:.1f} s", f"{full / plain:.2f}", f"{full_peak - plain_peak:.2f} GB"
    return each, f"{found['eer']:.1%}", *costs


if __name__ == "__main__":
    announce()
    table(["samples of each", "EER", "evaluate", "with all five", "ratio", "more memory"], map(row, (4, 20, 100)))
