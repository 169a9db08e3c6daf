"""The options of enrolling, searching and saving embeddings. Free of torch, like those in `requests`."""

from dataclasses import dataclass

from cove_lightning.core import options
from cove_lightning.core.declarations import Options, like, option, section, switch, whole
from cove_lightning.data.choices import Choices
from cove_lightning.evaluation.settings import Settings
from cove_lightning.workflows.requests import RECORDED, Calibrating, Embedding, Verifying

# These make trials out of the data, or keep a part of it, and a gallery takes its rows as they are.
_OF_TRIALS = (
    *("references", "matches", "match_columns", "reference_encoding", "pair_columns"),
    *("side_column", "session_column", "session_depth", "group_column", "max_identities", "max_per_identity"),
)
_OF_IDENTITIES = ("identity_column", "identity_depth", "ignore_identities", "paper_identities", "seed")


@dataclass(frozen=True, kw_only=True)
class Enrolling(Options):
    """The making of a gallery, or a change to a saved one."""

    data: str | None = option(None, "what to enrol: a folder, a table with identities or ids, or saved embeddings")
    output: str = option("cove-gallery", "the gallery's folder")
    add: str | None = option(None, "more data to enrol in the saved gallery")
    remove: tuple[str, ...] | None = option(None, "identities for it to forget, before any are added", metavar="NAME")
    merge: tuple[str, ...] | None = option(None, "names in it that are one identity", metavar="NAME")
    into: str | None = option(None, "the name that they keep (default: the first)", metavar="NAME")
    fpir: float | None = option(None, "the share of strangers that may get a match (default: 0.01)", options.share)
    confidence: float | None = like(Settings, "confidence", "keep the FPIR with this probability; needs strangers")
    calibration: str | None = option(None, "samples captured like future probes (default: the gallery's own)")
    matches: str | None = like(Choices, "matches", "a table of the ids of calibration and enrolled rows that match")
    match_columns: tuple[str, ...] | None = like(
        Choices, "match_columns", "of that table: the calibration ids, the enrolled ids, and perhaps a label"
    )
    identity_per_row: bool = like(Calibrating, "identity_per_row")
    unmatched_are_strangers: bool = switch("calibration rows with no match or identity are known not to be enrolled")
    reference_encoding: str | None = like(Choices, "reference_encoding", "of the table to enrol, if it differs")
    score: str = like(Settings, "score")
    cohort: str | None = option(None, "data of other identities, for csls and snorm")
    cohort_top_k: int | None = like(Settings, "cohort_top_k")
    seed: int = like(Settings, "seed")
    embedding: Embedding = section(Embedding, "reading the data", without=_OF_TRIALS)


@dataclass(frozen=True, kw_only=True)
class Searching(Options):
    """Some probes to look up in a saved gallery."""

    gallery: str = like(Verifying, "verifier")
    data: str = option(None, "the probes: a folder, a table or saved embeddings", required=True)
    output: str = option("cove-matches.csv", "the CSV file to write")
    top_k: int = option(3, "the nearest identities to list for each probe", whole(1, options.MAX_CANDIDATES))
    embedding: Embedding = section(
        Embedding, "reading the data", without=(*RECORDED, *_OF_TRIALS, *_OF_IDENTITIES[1:], "skip_unreadable")
    )


@dataclass(frozen=True, kw_only=True)
class Exporting(Options):
    """Some data to save as embeddings."""

    data: str = like(Calibrating, "data", required=True)
    output: str = option("cove-embeddings.npz", "the npz file to write")
    side: str | None = option(None, "embed all samples as probes, or all as references", choices=("probe", "reference"))
    embedding: Embedding = section(Embedding, "reading the data")
