"""The options of `load_data`, which docs/data.md describes."""

from collections.abc import Sequence
from dataclasses import dataclass

_READERS_OF = {
    **dict.fromkeys(("pool", "archive", "paper_identities"), ("benchmark",)),
    **dict.fromkeys(("data_config", "data_split"), ("hub",)),
    "input_column": ("table", "hub"),
    "group_column": ("table", "hub", "embeddings"),
    "data_revision": ("benchmark", "hub"),
    "identity_depth": ("folder",),
    "pair_columns": ("pairs",),
}


@dataclass(frozen=True, kw_only=True)
class Choices:
    """How to read a source. Free of heavy imports, so that the command line can build it at once."""

    modality: str | None = None
    identity_depth: int = 1
    identity_column: str = "identity"
    input_column: str | None = None
    group_column: str | None = None
    pair_columns: Sequence[str] | None = None
    encoding: str = "utf-8-sig"
    data_config: str | None = None
    data_split: str | None = None
    data_revision: str | None = None
    pool: str | None = None
    archive: str | None = None
    paper_identities: bool = False
    check_counts: bool = True
    max_identities: int | None = None
    max_per_identity: int | None = None
    seed: int = 0

    @property
    def limits(self) -> dict[str, int]:
        """Those limits for a quick look that are set."""
        limits = {"max_identities": self.max_identities, "max_per_identity": self.max_per_identity}
        return {name: value for name, value in limits.items() if value is not None}

    def require_applicable(self, source: object, kind: str) -> None:
        """Refuse options that this kind of source would ignore."""
        for option, kinds in _READERS_OF.items():
            if getattr(self, option) != getattr(Choices, option) and kind not in kinds:
                raise ValueError(f"`{option}` does not apply to {source}, which is read as {kind} data. Leave it out.")
