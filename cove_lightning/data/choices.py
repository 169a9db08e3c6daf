"""The options of `load_data`, which docs/data.md describes."""

from collections.abc import Sequence
from dataclasses import dataclass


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
