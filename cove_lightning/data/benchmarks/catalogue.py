"""The six benchmarks: where each lies on the Hub, how it splits into pools, and what it must add up to."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha1

import numpy as np

POOLS = ("calibration", "test")
OFFICIAL_SPLITS = ("train", "test")
PAPER_SEED = 20260926
_NON_COMMERCIAL = "For non-commercial research only."
_UNSTATED = "The mirror states no terms: check the original's before any use beyond research."


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """One benchmark.

    Attributes:
        splits: The mirror's splits that are read, as the starts of file names under `data/`.
        calibrates: From each row's identity and split to whether it is in the calibration pool.
        rows, identities: What the whole must add up to.
        pool_rows: What the calibration pool must add up to, where that is known.
        is_official: Whether its pools are the `train` and `test` of the metric-learning papers.
        identify: From a value of `identity_column`, and whether the paper's identities are wanted, to an identity.
    """

    repository: str
    revision: str | None
    splits: tuple[str, ...] = ("train", "test")
    identity_column: str = "label"
    group_column: str | None = None
    calibrates: Callable[[Sequence[str], Sequence[str]], list[bool]]
    rows: int
    identities: int
    pool_rows: int | None = None
    is_official: bool = False
    terms: str
    identify: Callable[[str, bool], str] = lambda value, paper: value


def _below(label: int) -> Callable[[Sequence[str], Sequence[str]], list[bool]]:
    return lambda identities, splits: [int(identity) < label for identity in identities]


def _seeded_half(identities: Sequence[str], splits: Sequence[str]) -> list[bool]:
    order = np.random.default_rng(PAPER_SEED).permutation(sorted(set(map(int, identities))))
    first = set(order[: len(order) // 2].tolist())
    return [int(identity) in first for identity in identities]


def _even_hash(identities: Sequence[str], splits: Sequence[str]) -> list[bool]:
    return [sha1(identity.encode(), usedforsecurity=False).digest()[-1] % 2 == 0 for identity in identities]


def _inshop_identity(item: str, paper: bool) -> str:
    match = re.match(r"(.*?)(id_\d+)", item)
    if match is None:
        raise ValueError(f"An In-shop item_ID looks like MEN_Denim_id_00000080_01_1_front, found {item!r}.")
    return match[0] if paper else match[2]


BENCHMARKS = {
    "cub": Benchmark(
        repository="Donghyun99/CUB-200-2011",
        revision="0e344a8256fa95fe1e5c05325d407a94a961dbab",
        calibrates=_below(100),
        rows=11_788,
        identities=200,
        pool_rows=5_864,
        is_official=True,
        terms=f"CUB-200-2011 (Wah et al., 2011). {_UNSTATED}",
    ),
    "cars": Benchmark(
        repository="tanganke/stanford_cars",
        revision="9abf6cf7d6dfa7b95152a0d6e791ea9435b47a40",
        calibrates=_below(98),
        rows=16_185,
        identities=196,
        pool_rows=8_054,
        is_official=True,
        terms=f"Stanford Cars (Krause et al., 2013). {_NON_COMMERCIAL}",
    ),
    "sop": Benchmark(
        repository="nyris/stanford-online-products-v1",
        revision="24a1b9b8ec6c0b1fc4dd324f24b2d829413a6c69",
        identity_column="item_id",
        group_column="category",
        calibrates=lambda identities, splits: [split == "train" for split in splits],
        rows=120_053,
        identities=22_634,
        pool_rows=59_551,
        is_official=True,
        terms="Stanford Online Products. The mirror is said to be under the MIT licence: check before relying on it.",
    ),
    "inshop": Benchmark(
        repository="Marqo/deepfashion-inshop",
        revision="e7027f613efeb00d9839cbe3809235e732123ea9",
        splits=("data",),
        identity_column="item_ID",
        group_column="category2",
        calibrates=_even_hash,
        rows=52_591,
        identities=7_980,
        terms=f"DeepFashion In-shop. {_NON_COMMERCIAL}",
        identify=_inshop_identity,
    ),
    "landmarks": Benchmark(
        repository="zguo0525/google-landmarks-v2-mini",
        revision=None,
        calibrates=_seeded_half,
        rows=26_397,
        identities=3_103,
        terms=f"A subset of Google Landmarks v2. {_UNSTATED}",
    ),
    "imagenet": Benchmark(
        repository="ILSVRC/imagenet-1k",
        revision="49e2ee26f3810fb5a7536bbf732a7b07389a47b5",
        splits=("validation",),
        calibrates=_seeded_half,
        rows=50_000,
        identities=1_000,
        pool_rows=25_000,
        terms=f"The ImageNet-1k validation set. {_NON_COMMERCIAL}",
    ),
}
INSHOP_PAPER_IDENTITIES = 8_079
INSHOP_ARCHIVE_ROWS = 52_712
INSHOP_OFFICIAL_TRAIN_ROWS = 25_882
