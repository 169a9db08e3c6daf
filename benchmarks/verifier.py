"""`Verifier.verify` beside the direct way, at m = 1000, width 768 and FAR 1e-4: python benchmarks/verifier.py"""

from functools import partial
from math import comb

import torch
from measuring import announce, embeddings_for, in_own_process, side_by_side, table

from cove_lightning import Verifier

SIZE, FAR = 1000, 1e-4


def make(count, device="cpu"):
    """A calibration set, and trials of which 1 in 100 is genuine."""
    embeddings = embeddings_for([2] * 21_000, 768)[0].to(device)
    random, tried = torch.Generator().manual_seed(1), embeddings[2 * SIZE :]
    probes, references = torch.randint(len(tried), (2, count), generator=random)
    references[::100] = probes[::100] ^ 1
    return embeddings[: 2 * SIZE : 2], tried[probes], tried[references]


def direct(calibration, pairs, probes, references):
    accepted = []
    for sides in zip(probes.split(2048), references.split(2048), strict=True):
        left, right = map(torch.nn.functional.normalize, sides)
        scores = (left * right).sum(dim=1, keepdim=True)
        load = sum((side @ calibration.T >= scores).sum(dim=1) for side in (left, right))
        accepted.append(1 + len(pairs) - torch.searchsorted(pairs, scores[:, 0]) + load <= FAR * comb(SIZE + 2, 2))
    return torch.cat(accepted)


def verify_all(calibration, probes, references):
    return int(Verifier(calibration).verify(probes, references, far=FAR).sum())


def first_p_value(embeddings, _):
    return Verifier(embeddings[:-2]).p_value(embeddings[-2:-1], embeddings[-1:]).item()


if __name__ == "__main__":
    announce()
    _, seconds, _, added = in_own_process(partial(embeddings_for, [1] * 20_002, 768), first_p_value)
    print(f"\nThe first p_value at m = 20,000 takes {seconds:.1f} s and {added:.2f} GB.")
    table(
        ["trials", "GB beyond the inputs"],
        (
            [f"{count:,}", f"{in_own_process(partial(make, count), verify_all)[3]:.2f}"]
            for count in (100_000, 1_000_000)
        ),
    )
    calibration, probes, references = make(100_000, "cuda" if torch.cuda.is_available() else "cpu")
    units = torch.nn.functional.normalize(calibration)
    pairs = (units @ units.T)[tuple(torch.triu_indices(SIZE, SIZE, 1))].sort().values
    works = {"verify": partial(Verifier(calibration).verify, far=FAR), "direct way": partial(direct, units, pairs)}
    ours, theirs = (work(probes, references) for work in works.values())
    print(
        f"\nOn {probes.device}: {int(ours.sum())} accepted, {int((ours != theirs).sum())} decided otherwise than the "
        f"direct way."
    )

    def microseconds(rows, rounds):
        # Reading the result waits for a GPU to finish.
        calls = {name: lambda work=work: work(probes[rows], references[rows]).cpu() for name, work in works.items()}
        return [f"{1e6 * seconds / len(probes[rows]):.1f}" for seconds in side_by_side(calls, rounds).values()]

    genuine = int(ours.nonzero()[0])
    table(
        ["microseconds a trial", *works],
        [
            ["100,000 at once", *microseconds(slice(None), 5)],
            ["one impostor", *microseconds(slice(1, 2), 500)],
            ["one accepted pair", *microseconds(slice(genuine, genuine + 1), 500)],
        ],
    )
