"""`evaluate` on 20,000 x 768, beside the direct way and two peers: python benchmarks/engine.py"""

from functools import partial
from math import comb

import numpy as np
import torch
from measuring import announce, embeddings_for, in_own_process, table
from score_analysis import Scores
from torchmetrics.functional.classification import binary_roc

from cove_lightning import COVEFAR, evaluate

SIZE, DRAWS, FARS, BLOCK = 1000, 200, (1e-3, 1e-4, 1e-5), 1024
make = partial(embeddings_for, [5] * 4000, 768)


def cove(
    embeddings,
    identities,
):
    return evaluate(embeddings, identities, far=FARS, num_calibration=SIZE, draws=DRAWS).result(1e-4).tar


def metric(embeddings, identities):
    tar = COVEFAR(far=1e-4, num_calibration=SIZE, draws=DRAWS)
    tar.update(embeddings, identities)
    return tar.compute().item()


def one_direct_draw(embeddings, identities):
    """200,000 impostor and 20,000 genuine trials, each with two products against the calibration set."""
    random, units = np.random.default_rng(0), torch.nn.functional.normalize(embeddings)
    order = random.permutation(identities.max() + 1) * 5
    calibration, tried = units[order[:SIZE] + random.integers(5, size=SIZE)], order[SIZE:]
    pairs = (calibration @ calibration.T)[tuple(torch.triu_indices(SIZE, SIZE, 1))].sort().values
    impostors = random.choice(tried, (200_000, 2)) + random.integers(5, size=(200_000, 2))
    genuine = random.choice(tried, (20_000, 1)) + random.permuted(np.tile(np.arange(5), (20_000, 1)), axis=1)[:, :2]
    ranks = []
    for trials in torch.from_numpy(np.r_[impostors, genuine]).split(2048):
        probes, references = units[trials[:, 0]], units[trials[:, 1]]
        scores = (probes * references).sum(dim=1, keepdim=True)
        load = sum((side @ calibration.T >= scores).sum(dim=1) for side in (probes, references))
        ranks.append(1 + len(pairs) - torch.searchsorted(pairs, scores[:, 0]) + load)
    return (torch.cat(ranks)[len(impostors) :] <= 1e-4 * comb(SIZE + 2, 2)).float().mean().item()


def all_pairs(embeddings, identities):
    """Every pair's score and whether it is genuine, which is what the peers take."""
    units, total, end = torch.nn.functional.normalize(embeddings), comb(len(embeddings), 2), 0
    scores, genuine = np.empty(total, np.float32), np.empty(total, bool)
    for top in range(0, len(units), BLOCK):
        for row, products in enumerate((units[top : top + BLOCK] @ units[top:].T).numpy(), top):
            start, end = end, end + len(units) - row - 1
            scores[start:end], genuine[start:end] = products[row - top + 1 :], identities[row + 1 :] == identities[row]
    return scores, genuine


def by_score_analysis(embeddings, identities):
    values, genuine = all_pairs(embeddings, identities)
    scores = Scores(pos=values[genuine], neg=values[~genuine])
    return float(scores.tpr(scores.threshold_at_fpr(1e-4)))


def by_binary_roc(embeddings, identities):
    scores, genuine = map(torch.from_numpy, all_pairs(embeddings, identities))
    far, tar, _ = binary_roc(scores, genuine, validate_args=False)
    return tar[far <= 1e-4].max().item()


if __name__ == "__main__":
    announce()
    contenders = {
        "evaluate": cove,
        "COVEFAR": metric,
        "direct way, one draw": one_direct_draw,
        "score-analysis": by_score_analysis,
        "binary_roc": by_binary_roc,
    }
    measured = {name: in_own_process(make, work) for name, work in contenders.items()}
    table(
        ["first call in a process", "seconds", "GB beyond the embeddings", "TAR at 1e-4"],
        ([name, f"{seconds:.2f}", f"{added:.2f}", f"{tar:.3f}"] for name, (tar, seconds, _, added) in measured.items()),
    )
    print(
        f"\n{DRAWS} direct draws would take "
        f"{DRAWS * measured['direct way, one draw'][1] / measured['evaluate'][1]:,.0f} times as long as evaluate."
    )
