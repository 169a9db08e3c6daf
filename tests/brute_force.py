"""The method, written straight from its definitions. It shares no code with the package."""

import math
import statistics
from collections import Counter
from fractions import Fraction
from itertools import combinations

import numpy as np
from scipy.linalg import fractional_matrix_power
from scipy.stats import beta


def quantise(embeddings):
    rows = np.asarray(embeddings, dtype=np.float64)
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return np.rint(unit * (4095 - math.sqrt(rows.shape[1]) / 2)).astype(np.int64)


def whitened(embeddings, cohort):
    others = quantise(cohort)
    width = others.shape[1]
    covariance = np.cov(others.T).reshape(width, width)
    root = fractional_matrix_power(np.eye(width) + 2 * covariance / (np.trace(covariance) / width or 1), -0.5)
    mean, matrix = (np.rint(each).astype(np.int64) for each in (others.mean(axis=0), 2**20 * root.real))
    return quantise((quantise(embeddings) - mean) @ matrix)


def score_matrix(embeddings, score="cosine", cohort=None, top_k=None):
    """Raw scores: the integer product of plain or whitened rows, ten times CSLS, or S-norm."""
    rows = whitened(embeddings, cohort) if score == "whitened" else quantise(embeddings)
    dots = rows @ rows.T
    if score in ("cosine", "whitened"):
        return dots
    against = np.sort(rows @ quantise(cohort).T, axis=1)[:, ::-1]
    if score == "csls":
        nearest = against[:, :10].sum(axis=1)
        return 20 * dots - nearest[:, None] - nearest[None, :]
    mean = np.array([statistics.mean(row[:top_k].tolist()) for row in against])
    deviation = np.array([max(1, statistics.pstdev(row[:top_k].tolist())) for row in against])
    z = (dots - mean[:, None]) / deviation[:, None]
    return (z + z.T) / 2


def rank(scores, calibration, a, b):
    """The trial's place among all pairs of its array, counting itself."""
    array = [*calibration, a, b]
    return int((scores[np.ix_(array, array)][np.triu_indices(len(array), 1)] >= scores[a, b]).sum())


def lightest_load(scores, calibration, a, b):
    return min(
        sum(scores[c, other] >= scores[a, b] for other in (*calibration, a, b) if other != c) for c in calibration
    )


def budget(far, pairs):
    return max(k for k in range(pairs + 1) if k / pairs <= far)


def confident_budget(far, m, confidence):
    def holds(k):
        terms = [Fraction(k + (i - 1) * (2 * k + 4 * i - 5), math.comb(m + 2 * i, 2)) for i in range(1, 33)]
        return any(math.prod(terms[:j]) / Fraction(far) ** j <= 1 - Fraction(confidence) for j in range(1, 33))

    return max([0, *(k for k in range(1, budget(far, math.comb(m + 2, 2)) + 1) if holds(k))])


def kth(values, k):
    ordered = sorted(values, reverse=True)
    return math.inf if k < 1 else ordered[k - 1] if k <= len(ordered) else -math.inf


def pac_order(far, n):
    passing = [k for k in range(n) if beta.ppf(0.95, k + 1, n - k) <= far]
    return max(passing) + 1 if passing else 0


def threshold(rule, far, scores, calibration, resamples=None):
    m = len(calibration)
    pairs = [scores[u, v] for u, v in combinations(calibration, 2)]
    n, h = len(pairs), m // 2
    matching = [scores[calibration[i], calibration[h + i]] for i in range(h)]
    exact_far = Fraction(str(far))
    if rule == "bootstrap":
        found = []
        for counts in resamples:
            repeated = np.repeat(pairs, [counts[i] * counts[j] for i, j in combinations(range(m), 2)])
            found.append(kth(repeated.tolist(), math.floor(exact_far * len(repeated)) + 1))
        return sorted(found)[math.ceil(0.95 * len(found)) - 1]
    return {
        "u_conformal": lambda: kth(pairs, budget(far, math.comb(m + 2, 2)) - 2 * m),
        "disjoint": lambda: kth(matching, math.floor(exact_far * (h + 1))),
        "disjoint_pac": lambda: kth(matching, pac_order(far, h)),
        "quantile": lambda: kth(pairs, math.floor(exact_far * n) + 1),
        "binomial": lambda: kth(pairs, pac_order(far, n)),
        "pair_conformal": lambda: kth(pairs, math.floor(exact_far * (n + 1))),
    }[rule]()


def rates(accepts, identities, rows):
    """The TAR and the FAR over every trial among `rows`, uniform over identities."""
    sizes = Counter(identities[row] for row in rows)
    genuine = impostor = Fraction(0)
    for a, b in combinations(rows, 2):
        if accepts(a, b):
            if identities[a] == identities[b]:
                genuine += Fraction(1, math.comb(sizes[identities[a]], 2))
            else:
                impostor += Fraction(1, sizes[identities[a]] * sizes[identities[b]])
    return float(genuine / sum(size > 1 for size in sizes.values())), float(impostor / math.comb(len(sizes), 2))


def oracle(scores, identities, rows, level):
    """The lowest threshold whose FAR over `rows` is within the level, which is a Fraction."""
    sizes = Counter(identities[row] for row in rows)
    mass = Counter()
    for a, b in combinations(rows, 2):
        if identities[a] != identities[b]:
            mass[scores[a, b]] += Fraction(1, sizes[identities[a]] * sizes[identities[b]] * math.comb(len(sizes), 2))
    above = Fraction(0)
    for value in sorted(mass, reverse=True):
        above += mass[value]
        if above > level:
            return value
    return -math.inf
