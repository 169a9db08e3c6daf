"""What `Matching` lists on real data, and what it costs.

python benchmarks/matching.py lists DATA_FOLDER    # with abt-buy/, dblp-scholar/, sites.csv and febrl.csv
python benchmarks/matching.py speed [ROWS]
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import KERNELS, announce, bare_product, in_own_process, side_by_side, table

from cove_lightning import Matching, load_data, load_encoder
from cove_lightning.deploy.matching.matching import commitment_of, listed_proposals
from cove_lightning.encoders.families.trigrams import WIDTH

REVIEWS, FDR = 300, 0.05


def by_side(texts, identities, sides):
    sides = np.array(sides)
    return [[np.array(each)[sides == side] for side in ("probe", "reference")] for each in (texts, identities)]


def real_tables(folder):
    shops, papers = folder / "abt-buy", folder / "dblp-scholar"
    both = {"references": shops / "Abt.csv", "matches": shops / "abt_buy_perfectMapping.csv"}
    rows = load_data(shops / "Buy.csv", **both, input_column="name", encoding="cp1252")[:]
    yield "Abt-Buy's names", *by_side(rows["text"], rows["identity"], rows["side"])
    texts, ids = [], []
    for name in ("scholar.csv", "dblp.csv"):
        columns = ["title", "authors", "venue", "year"]
        rows = load_data(papers / name, input_column=columns, identity_column="id")[:]
        texts.append(rows["text"])
        ids.append(rows["identity"])
    matches = {tuple(line.split(",")) for line in (papers / "matches.csv").read_text().split()[1:]}
    yield "DBLP-Scholar", texts, (ids, matches)
    for name, file, columns in (("Chicago's sites", "sites.csv", ["name", "address"]), ("FEBRL", "febrl.csv", "text")):
        rows = load_data(folder / file, input_column=columns)[:]
        yield name, [rows["text"]], [np.array(rows["identity"])]


def truth_of(pairs, known):
    """Whether each pair is true, and how many true pairs there are, from identities or from ids and their matches."""
    if isinstance(known, tuple):
        (first, second), matches = known
        return np.array([(first[one], second[other]) in matches for one, other in pairs]), len(matches)
    names = np.unique(np.concatenate(known))
    first, second = (np.bincount(np.searchsorted(names, each), minlength=len(names)) for each in (known[0], known[-1]))
    return known[0][pairs[:, 0]] == known[-1][pairs[:, 1]], first @ second if known[1:] else first @ (first - 1) // 2


def listed(name, tables, known):
    """Over many reviews: the share of the true pairs that is listed, and how wrong the unreviewed ones are."""
    fixed = commitment_of(Matching(*tables, fdr=FDR, encoder=load_encoder("trigrams")))
    is_true, true_pairs = truth_of(fixed.pairs, known)
    cells, random = [name, f"{len(is_true):,}"], np.random.default_rng(0)
    for confidence, bound in ((None, 2 * FDR), (0.95, FDR)):
        found, shares, empty = [], [], []
        for _ in range(REVIEWS):
            sample = random.permutation(len(is_true))[: len(fixed.sample)]
            is_listed, _ = listed_proposals(replace(fixed, sample=sample, confidence=confidence), is_true[sample])
            found.append((is_listed & is_true).sum() / true_pairs)
            is_listed[sample] = False
            shares.append((is_listed & ~is_true).sum() / max(is_listed.sum(), 1))
            empty.append(not is_listed.any())
        over = np.mean(np.array(shares) > bound)
        cells += [f"{np.mean(found):.1%}", f"{np.mean(shares):.3f}", f"{over:.1%}", f"{np.mean(empty):.1%}"]
    return cells


def short_texts(rows):
    """Names of three made-up words. A tenth of them repeat another with one letter lost."""
    random = np.random.default_rng(0)
    syllables = np.char.add(
        *(random.choice(list(each), (rows - rows // 10, 3, 3)) for each in ("bdfgklmnprstvz", "aeiou"))
    )
    names = [" ".join(map("".join, words)) for words in syllables.tolist()]
    return (names + [name[:7] + name[8:] for name in names[: rows // 10]],)


def proposing(texts):
    return len(Matching(texts, encoder=load_encoder("trigrams")).proposals)


if __name__ == "__main__":
    announce()
    if sys.argv[1] == "lists":
        columns = ["found", "wrong share", "over the bound", "only confirmed"]
        header = ["data", "proposals", *columns, *(f"{each}, at 95%" for each in columns)]
        table(header, (listed(*each) for each in real_tables(Path(sys.argv[2]))))
    else:
        rows = int(sys.argv[2]) if sys.argv[2:] else 100_000
        proposals, seconds, peak, _ = in_own_process(partial(short_texts, rows), proposing)
        vectors = torch.randn(rows, WIDTH)
        # Every band of rows takes as long as any other, so two of them are timed.
        works = {name: partial(bare_product, each, vectors[:2048], vectors) for name, each in KERNELS.items()}
        bare = rows / 2 / 2048 * min(side_by_side(works, 3).values())
        table(
            ["rows", "proposals", "seconds", "bare product of half the pairs", "ratio", "peak GB"],
            [[rows, proposals, *(f"{each:.2f}" for each in (seconds, bare, seconds / bare, peak))]],
        )
