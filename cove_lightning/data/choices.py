"""The options of `load_data`, which docs/data.md describes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self

from cove_lightning.core import options
from cove_lightning.core.options import Options, integer_check, option, switch

# The labels that a table may give, and the columns that are read unless a `_column` option names another. A column
# "side" or "session" often means something else, such as left or right, so those two are found only in the plural.
_FOUND_BY_NAME = {
    "identity": ("identity", "identities"),
    "group": ("group", "groups"),
    "sample_id": ("sample_id", "sample_ids"),
    "side": ("sides",),
    "session": ("sessions",),
}
_OF_TWO_TABLES = ("references", "matches", "match_columns", "id_column", "reference_encoding")
_READERS_OF = {
    **dict.fromkeys(("pool", "protocol", "archive", "paper_identities"), ("benchmark",)),
    "data_config": ("hub",),
    "data_split": ("hub", "dataset"),
    **dict.fromkeys(
        ("input_column", *(f"{header}_column" for header in _FOUND_BY_NAME if header != "identity")),
        ("table", "matched", "hub", "dataset", "torch", "embeddings", "npy"),
    ),
    "labels": ("npy", "Kaldi"),
    "data_revision": ("benchmark", "hub"),
    **dict.fromkeys(("identity_depth", "session_depth"), ("folder",)),
    "pair_columns": ("pairs",),
    **dict.fromkeys(_OF_TWO_TABLES, ("matched",)),
}
PROTOCOLS = ("cove", "official")


class Naming(Enum):
    """What the rows of a source must say about whose they are."""

    IDENTITIES = auto()  # each has an identity
    ANY = auto()  # they are read with their identities if they have any, and otherwise as a catalogue
    CATALOGUE = auto()  # their ids are read too, and identities are optional
    PROBES = auto()  # nothing is asked of their labels, and all their columns and files are kept


def _names(name: str, value: Any) -> tuple[str, ...]:
    return tuple(str(each) for each in options.as_list(value) if each != "")


def _path(name: str, value: Any) -> str:
    return str(os.fspath(value))


@dataclass(frozen=True, kw_only=True)
class Choices(Options):
    """How to read a source. Free of heavy imports, so that the command line can build it at once."""

    modality: str | None = option(None, "what to embed, if the data holds several kinds", choices=options.MODALITIES)
    identity_depth: int = option(1, "how many levels of folders make an identity", integer_check(1))
    session_depth: int | None = option(None, "how many levels of folders make a session", integer_check(1))
    identity_column: str = option("identity", "the column of identities in a table or Hub data set")
    input_column: Sequence[str] | None = option(
        None, "the column of paths, texts, images or clips, or several of texts to join", _names, metavar="NAME"
    )
    group_column: str | None = option(None, "the column of groups, if it is not called group")
    side_column: str | None = option(None, "the column that says probe or reference, if it is not called sides")
    session_column: str | None = option(None, "the column of cameras or videos, if it is not called sessions")
    labels: str | None = option(None, "for an npy file, a label for each row; for an ark or scp, its utt2spk", _path)
    references: str | None = option(None, "a table of references; the data is then a table of probes", _path)
    matches: str | None = option(None, "a table of the ids of probes and references that match", _path)
    match_columns: Sequence[str] | None = option(
        None,
        "the columns of --matches: the probes' ids, the references' ids, and perhaps a label",
        _names,
        metavar="NAME",
    )
    id_column: Sequence[str] = option(
        ("id",), "the ids that matches refer to: one name, or the probes' and the references'", _names, metavar="NAME"
    )
    pair_columns: Sequence[str] | None = option(
        None, "read labelled pairs: one sample, the other, the label", nargs=3, metavar="NAME"
    )
    encoding: str = option("utf-8-sig", "the text encoding of a CSV, TSV or JSON Lines file")
    reference_encoding: str | None = option(None, "the text encoding of the table of references, if it differs")
    data_config: str | None = option(None, "the configuration of a Hub data set")
    data_split: str | None = option(None, "the split of a Hub data set, a save_to_disk folder or Parquet shards")
    data_revision: str | None = option(None, "the branch, tag or commit of a Hub data set or benchmark")
    pool: str | None = option(None, "use one pool of a benchmark, not both", choices=("calibration", "train", "test"))
    protocol: str | None = option(
        None, "official: a benchmark's splits as in metric-learning papers, by default test", choices=PROTOCOLS
    )
    archive: str | None = option(None, "a folder with a benchmark's official archive unpacked")
    paper_identities: bool = switch("use the paper's In-shop identities")
    check_counts: bool = switch("only warn if a benchmark's counts are off", default=True)
    ignore_identities: Sequence[str] | None = option(None, "labels to leave out, such as -1", metavar="LABEL")
    max_identities: int | None = option(None, "keep this many identities, for a quick look", integer_check(1))
    max_per_identity: int | None = option(None, "keep this many samples of each, on each side", integer_check(1))
    seed: int = option(0, "the seed of every random choice")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.references is None) != (self.matches is None):
            raise ValueError("`references` and `matches` go together. Give both, or neither.")
        if len(self.id_column) not in (1, 2):
            raise ValueError(f"`id_column` is one name, or the probes' and the references'; found {self.id_column}.")
        names = self.match_columns
        if names is not None and (len(names) not in (2, 3) or len(set(names)) < len(names)):
            raise ValueError(
                f"`match_columns` names the probes' ids, the references' ids and perhaps a label; found {list(names)}."
            )

    @property
    def for_other_sources(self) -> Self:
        """How to read a calibration pool or a cohort beside the data: matches and labels speak of the data alone."""
        return replace(self, **{name: getattr(Choices, name) for name in (*_OF_TWO_TABLES, "labels")})

    @property
    def label_columns(self) -> dict[str, tuple[str, ...]]:
        """For each kind of label, the columns to look for, in order. One that `column_of` gives must be there."""
        return {
            header: (named,) if (named := self.column_of(header)) else usual for header, usual in _FOUND_BY_NAME.items()
        }

    @property
    def label_column_names(self) -> list[str]:
        """All the columns that may give labels."""
        return [name for names in self.label_columns.values() for name in names]

    def column_of(self, header: str) -> str | None:
        """The column that was named for a kind of label, such as `group`, if any was."""
        named: str | None = getattr(self, f"{header}_column", None)
        return None if named == getattr(Choices, f"{header}_column", None) else named

    @property
    def limits(self) -> dict[str, int]:
        """The values of `max_identities` and `max_per_identity`, where they are set."""
        limits = {"max_identities": self.max_identities, "max_per_identity": self.max_per_identity}
        return {name: value for name, value in limits.items() if value is not None}

    def require_applicable(self, source: object, kind: str) -> None:
        """Refuse options that this kind of source would ignore."""
        for name, kinds in _READERS_OF.items():
            if getattr(self, name, None) not in (getattr(Choices, name, None), ()) and kind not in kinds:
                raise ValueError(f"`{name}` does not apply to {source}, which is read as {kind} data. Leave it out.")
