"""What `Matching` lists on real data, and what it costs.

python benchmarks/matching.py lists DATA_FOLDER    # with abt-buy/, abt_buy_minilm.npz and sites.csv
python benchmarks/matching.py speed [ROWS]
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import KERNELS, announce, bare_product, embeddings_for, in_own_process, side_by_side, table

from cove_lightning import Matching, load_data, load_encoder
from cove_lightning.core.chains import chain_numbers
from cove_lightning.core.rules.discovery import DiscoveryRule

SAMPLES, ANSWERS, FDR = 500, 200, 0.05


def by_side(embeddings, identities, sides):
    sides = np.array(sides)
    return [[np.asarray(each)[sides == side] for side in ("probe", "reference")] for each in (embeddings, identities)]


def real_tables(folder):
    encoder, shops = load_encoder("trigrams"), folder / "abt-buy"
    both = {"references": shops / "Abt.csv", "matches": shops / "abt_buy_perfectMapping.csv"}
    rows = load_data(shops / "Buy.csv", **both, input_column="name", encoding="cp1252")[:]
    yield "Abt-Buy, trigrams", *by_side(encoder.embed(rows["text"]), rows["identity"], rows["side"])
    with np.load(folder / "abt_buy_minilm.npz") as saved:
        yield "Abt-Buy, all-MiniLM-L6-v2", *by_side(saved["embeddings"], saved["identities"], saved["sides"])
    rows = load_data(folder / "sites.csv", input_column=["name", "address"])[:]
    yield "Chicago's sites, one table, trigrams", [encoder.embed(rows["text"])], [np.array(rows["identity"])]


def pairs_within(*labels):
    """How many pairs of rows agree in all the labels."""
    sizes = np.unique(np.c_[labels], axis=0, return_counts=True)[1]
    return (sizes * (sizes - 1) // 2).sum()


def wrong_within_groups(pairs, identities):
    """The wrong share among all pairs of rows that a chain of listed pairs joins."""
    offset = len(identities[0]) if identities[1:] else 0
    true = np.unique(np.concatenate(identities), return_inverse=True)[1]
    groups = chain_numbers(pairs[:, 0], pairs[:, 1] + offset, len(true))
    return 1 - pairs_within(groups, true) / pairs_within(groups)


def listed(name, tables, identities):
    """The share of the pairs that true groups need which is listed, and the wrong share, over many reviews."""
    proposals = Matching(*tables).proposals
    wrong = identities[0][proposals[:, 0]] != identities[-1][proposals[:, 1]]
    needed = sum(map(len, identities)) - len(set(np.concatenate(identities)))
    cells, random = [name, f"{len(wrong):,}"], np.random.default_rng(0)
    for confidence in (None, 0.95):
        rule = DiscoveryRule(FDR, confidence, len(wrong), ANSWERS)
        found, shares, implied = [], [], []
        for _ in range(SAMPLES):
            sample = random.permutation(len(wrong))[:ANSWERS]
            unreviewed = np.setdiff1d(np.arange(rule.cut(sample, wrong[sample])), sample)
            found.append(((~wrong[unreviewed]).sum() + (~wrong[sample]).sum()) / needed)
            shares.append(wrong[unreviewed].sum() / max(len(unreviewed), 1))
            implied.append(wrong_within_groups(proposals[np.r_[unreviewed, sample[~wrong[sample]]]], identities))
        last = f"{np.mean(np.array(shares) > FDR):.1%}" if confidence else f"{np.mean(shares):.3f}"
        cells += [f"{np.mean(found):.0%}", last, f"{np.mean(implied):.3f}"]
    return cells


def synthetic(rows):
    embeddings = embeddings_for([2] * rows, 512)[0]
    return embeddings[::2], embeddings[1::2]


def proposing(left, right):
    return len(Matching(left, right).proposals)


if __name__ == "__main__":
    announce()
    if sys.argv[1] == "lists":
        on_average = ["listed, on average", "wrong share", "wrong within groups"]
        header = ["data", "proposals", *on_average, "listed, at 95%", "reviews over the FDR", "wrong within groups"]
        table(header, (listed(*each) for each in real_tables(Path(sys.argv[2]))))
    else:
        rows = int(sys.argv[2]) if sys.argv[2:] else 100_000
        _, seconds, peak, _ = in_own_process(partial(synthetic, rows), proposing)
        left, right = torch.randn(2, rows, 512)
        # Every band of rows takes as long as any other, so four of them are timed.
        works = {name: partial(bare_product, each, left[:4096], right) for name, each in KERNELS.items()}
        bare = rows / 4096 * min(side_by_side(works, 3).values())
        table(
            ["rows a side", "seconds", "bare product", "ratio", "peak GB"],
            [[rows, *(f"{each:.2f}" for each in (seconds, bare, seconds / bare, peak))]],
        )
