"""Two sides, templates, sessions, groups and the capped rule, straight from their definitions, with no package code."""

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import combinations, product

import brute_force
import numpy as np
from brute_force import budget, kth, pac_order, quantise


def score_matrix(embeddings, is_reference, score, cohort, cohort_is_reference, top_k=None):
    """Each unit is described by the cohort's other side."""
    if score in ("cosine", "whitened") or is_reference is None:
        return brute_force.score_matrix(embeddings, score, cohort, top_k)
    rows, others = quantise(embeddings), quantise(cohort)
    against = [
        np.sort(others[cohort_is_reference != side] @ row)[::-1] for row, side in zip(rows, is_reference, strict=True)
    ]
    dots = rows @ rows.T
    if score == "csls":
        nearest = np.array([each[:10].sum() for each in against])
        return 20 * dots - nearest[:, None] - nearest[None, :]
    mean = np.array([brute_force.statistics.mean(each[:top_k].tolist()) for each in against])
    deviation = np.array([max(1, brute_force.statistics.pstdev(each[:top_k].tolist())) for each in against])
    z = (dots - mean[:, None]) / deviation[:, None]
    return (z + z.T) / 2


def template(embeddings):
    return quantise(embeddings).mean(axis=0)


@cache
def largest_budget(far, confidence, sizes, cap):
    """Section by section: `sizes` is (m,) or (p, r), and `cap` is None for the uncapped bound."""

    def array(i):
        return math.comb(sizes[0] + 2 * i, 2) if len(sizes) == 1 else (sizes[0] + i) * (sizes[1] + i)

    def q(k, i):
        if cap is None:
            return k + (i - 1) * (2 * k + (4 * i - 5 if len(sizes) == 1 else 2 * i - 3))
        return k + (i - 1) * (cap + 1) + (2 if len(sizes) == 1 else 1) * i * (i - 1)

    def holds(k):
        bound = Fraction(1)
        for i in range(1, (32 if cap is None else 64) + 1):
            bound *= Fraction(q(k, i), array(i)) / Fraction(far)
            if bound <= 1 - Fraction(confidence):
                return True
        return False

    if confidence is None:
        return budget(far, array(1))
    k = 0
    while holds(k + 1):
        k += 1
    return k


@dataclass
class Calibration:
    """The rows of one cell. With one side, `references` is None."""

    scores: np.ndarray
    probes: list
    references: list | None = None

    def __post_init__(self):
        one = self.references is None
        self.sizes = (len(self.probes),) if one else (len(self.probes), len(self.references))
        self.index_pairs = list(combinations(self.probes, 2) if one else product(self.probes, self.references))
        self.pairs = [self.scores[pair] for pair in self.index_pairs]
        self.array = len(self.pairs) + (2 if one else 1) * sum(self.sizes) + 1

    def loads(self, a, b):
        return np.r_[
            self.scores[a, self.probes if self.references is None else self.references], self.scores[b, self.probes]
        ]

    def rank(self, a, b):
        return 1 + int((np.r_[self.pairs, self.loads(a, b)] >= self.scores[a, b]).sum())

    def budget_and_cap(self, rule, far, confidence):
        plain = largest_budget(far, confidence, self.sizes, None)
        if rule != "cove_capped" or not sum(self.sizes):
            return plain, None
        marginal = budget(far, self.array)
        cap = math.isqrt(marginal) // 2 + math.ceil(Fraction(8 * marginal, sum(self.sizes)))
        capped = largest_budget(far, confidence, self.sizes, cap)
        return (capped, cap) if capped > plain else (plain, None)

    def decision(self, rule, far, confidence=None, resamples=None):
        """A function from a probe and a reference to whether the rule accepts them."""
        if rule in ("cove", "cove_capped"):
            k, cap = self.budget_and_cap(rule, far, confidence)
            t = kth(self.pairs, k)
            return lambda a, b: self.rank(a, b) <= k and (cap is None or (self.loads(a, b) > t).sum() <= cap)
        bar = self.threshold(rule, far, resamples)
        return lambda a, b: self.scores[a, b] > bar

    def threshold(self, rule, far, resamples):
        if self.references is None:
            return brute_force.threshold(rule, far, self.scores, self.probes, resamples) if self.pairs else math.inf
        n, share = len(self.pairs), Fraction(str(far))
        matching = [self.scores[pair] for pair in zip(self.probes, self.references, strict=False)]
        if rule == "bootstrap":
            p = len(self.probes)
            lists = [np.repeat(self.pairs, np.outer(counts[:p], counts[p:]).ravel()).tolist() for counts in resamples]
            found = sorted(kth(each, math.floor(share * len(each)) + 1) for each in lists)
            return found[math.ceil(0.95 * len(found)) - 1]
        values, order = {
            "u_conformal": (self.pairs, budget(far, self.array) - sum(self.sizes)),
            "disjoint": (matching, math.floor(share * (len(matching) + 1))),
            "disjoint_pac": (matching, pac_order(far, len(matching))),
            "quantile": (self.pairs, math.floor(share * n) + 1 if n else 0),
            "binomial": (self.pairs, pac_order(far, n)),
            "pair_conformal": (self.pairs, math.floor(share * (n + 1))),
        }[rule]
        return kth(values, order)


def cell_of(scores, rows, is_reference, groups=None, first=None, second=None):
    """The calibration for a probe of the group `first` and a reference of the group `second`."""
    probes, references = ([row for row in rows if groups is None or groups[row] == each] for each in (first, second))
    if is_reference is not None:
        probes, references = (
            [row for row in probes if not is_reference[row]],
            [row for row in references if is_reference[row]],
        )
    elif first == second:
        return Calibration(scores, probes)
    lacking = groups is not None and not (probes and references)
    return Calibration(scores, [], []) if lacking else Calibration(scores, probes, references)


def trials(rows, identities, is_reference=None, sessions=None):
    """The genuine trials of each identity, and the impostor trials of each pair. A row has a set of sessions."""
    genuine, impostor = defaultdict(list), defaultdict(list)
    sided = is_reference is not None
    for a, b in product(rows, repeat=2) if sided else combinations(rows, 2):
        if sided and (is_reference[a] or not is_reference[b]):
            continue
        if identities[a] != identities[b]:
            impostor[(tuple if sided else frozenset)((identities[a], identities[b]))].append((a, b))
        elif sessions is None or not sessions[a] & sessions[b]:
            genuine[identities[a]].append((a, b))
    return list(genuine.values()), list(impostor.values())


def rate(accepts, lists):
    """The mean over some lists of the share of each that is accepted."""
    return float(np.mean([np.mean([accepts(*trial) for trial in each]) for each in lists])) if lists else None


def oracle(scores, impostors, level):
    """The lowest threshold that keeps some impostor trials within a level."""
    weighted = sorted(
        ((scores[pair], 1 / len(each) / len(impostors)) for each in impostors for pair in each), reverse=True
    )
    over = np.flatnonzero(np.cumsum([weight for _, weight in weighted]) > level + 1e-12)
    return weighted[over[0]][0] if len(over) else -math.inf
