"""The options of `load_data`, which docs/data.md describes."""

from collections.abc import Sequence
from dataclasses import dataclass

from cove_lightning.core import options
from cove_lightning.core.declarations import Options, option, switch, whole

_READERS_OF = {
    **dict.fromkeys(("pool", "archive", "paper_identities"), ("benchmark",)),
    **dict.fromkeys(("data_config", "data_split"), ("hub",)),
    "input_column": ("table", "hub", "embeddings"),
    "group_column": ("table", "hub", "embeddings"),
    "data_revision": ("benchmark", "hub"),
    "identity_depth": ("folder",),
    "pair_columns": ("pairs",),
}


@dataclass(frozen=True, kw_only=True)
class Choices(Options):
    """How to read a source. Free of heavy imports, so that the command line can build it at once."""

    modality: str | None = option(None, "what to embed, where the data leaves doubt", choices=options.MODALITIES)
    identity_depth: int = option(1, "how many levels of folders make an identity", whole(1))
    identity_column: str = option("identity", "of a table or Hub data set")
    input_column: str | None = option(None, "the column of paths, texts, images or clips")
    group_column: str | None = option(None, "the column of groups, if it is not called group")
    pair_columns: Sequence[str] | None = option(
        None, "read labelled pairs: one sample, the other, the label", nargs=3, metavar="NAME"
    )
    encoding: str = option("utf-8-sig", "of a CSV, TSV or JSON Lines file")
    data_config: str | None = option(None, "of a Hub data set")
    data_split: str | None = option(None, "of a Hub data set")
    data_revision: str | None = option(None, "of a Hub data set or benchmark")
    pool: str | None = option(None, "use one pool of a benchmark, not both", choices=("calibration", "test"))
    archive: str | None = option(None, "a folder with a benchmark's official archive unpacked")
    paper_identities: bool = switch("use the paper's In-shop identities")
    check_counts: bool = switch("only warn if a benchmark's counts are off", default=True)
    ignore_identities: Sequence[str] | None = option(None, "labels to leave out, such as -1", metavar="LABEL")
    max_identities: int | None = option(None, "keep this many identities, for a quick look", whole(1))
    max_per_identity: int | None = option(None, "keep this many samples of each", whole(1))
    seed: int = option(0, "of every random choice")

    def column_of(self, header: str) -> str | None:
        """The column that was named for a kind of label, such as `group`, if any was."""
        named: str | None = getattr(self, f"{header}_column", None)
        return None if named == getattr(Choices, f"{header}_column", None) else named

    @property
    def limits(self) -> dict[str, int]:
        """Those limits for a quick look that are set."""
        limits = {"max_identities": self.max_identities, "max_per_identity": self.max_per_identity}
        return {name: value for name, value in limits.items() if value is not None}

    def require_applicable(self, source: object, kind: str) -> None:
        """Refuse options that this kind of source would ignore."""
        for name, kinds in _READERS_OF.items():
            if getattr(self, name) != getattr(Choices, name) and kind not in kinds:
                raise ValueError(f"`{name}` does not apply to {source}, which is read as {kind} data. Leave it out.")
