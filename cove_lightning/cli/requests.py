"""The options of each command. Free of torch, so that the parser can build its flags from them at once."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from cove_lightning.core import options
from cove_lightning.core.options import Options, copy_of, integer_check, list_check, option, section, switch
from cove_lightning.core.rules import RANKING_RULES
from cove_lightning.data.choices import Choices
from cove_lightning.encoders.machine import Machine
from cove_lightning.evaluation.planning import Planning
from cove_lightning.evaluation.settings import Settings

DEFAULT_DATA = "glyphs"
_SOURCES = (
    "a folder of identities, a table, saved embeddings, a Hub data set, hub-model, glyphs, or one of cub, cars, sop, "
    "inshop, landmarks, imagenet"
)


def _share_or_source(name: str, value: Any) -> float | str:
    try:
        share = float(value)
    except ValueError:
        return str(value)
    return options.check_share("A cohort share", share)


def with_own_checkpoint(encoder: str | None, checkpoint: str | None) -> tuple[str | None, str | None]:
    """An encoder and its checkpoint, which may be written as `encoder@checkpoint`. A path that exists is not split."""
    if not encoder or "@" not in encoder or Path(encoder).expanduser().exists():
        return encoder, checkpoint
    if checkpoint is not None:
        raise ValueError(f"{encoder} names its own checkpoint, so leave `checkpoint` out.")
    splits = [(encoder[:place], encoder[place + 1 :]) for place, letter in enumerate(encoder) if letter == "@"]
    for name, file in splits:
        if name and Path(file).expanduser().is_file():
            return name, file
    raise ValueError(
        f"In {encoder}, what follows @ must be the file of a checkpoint, and {splits[-1][1]!r} is not one. For a "
        "branch or a commit, give `revision`."
    )


@dataclass(frozen=True, kw_only=True)
class Model(Options):
    """Which encoder to load, and the options of `load_encoder`, which checks them."""

    encoder: str | None = option(
        None, "a Hub or timm name, folder, ONNX file, module:function or trigrams (default: a small model for the data)"
    )
    transform: str | None = option(None, "for your own module, the function that prepares one input, as module:name")
    pooling: str | None = option(None, "another output than the model's usual one, such as cls or mean")
    image_size: tuple[int, ...] | None = option(
        None, "pixels a side; or a height and a width, to resize the whole image with no crop", metavar="PIXELS"
    )
    crop: float | None = option(None, "the share that a timm model's centre crop keeps")
    prompt: str | None = option(None, "text to put before each text, or the name of one of the model's prompts")
    probe_prompt: str | None = option(None, "the prompt of probes, where it differs from that of references")
    reference_prompt: str | None = option(None, "the prompt of references")
    preprocessing: str | None = option(None, "of an ONNX file's inputs, such as mean=127.5,std=127.5,channels=rgb")
    checkpoint: str | None = option(
        None, "trained weights: a Lightning checkpoint or a state dict; or write ENCODER@CHECKPOINT"
    )
    prefix: str | None = option(None, "the model's name within the checkpoint, such as net.; other weights are left")
    revision: str | None = option(None, "the model's branch, tag or commit")
    precision: int | str = option("32-true", ", ".join(options.PRECISIONS))
    trust_remote_code: bool = switch("let the model's repository run its own code")

    def __post_init__(self) -> None:
        super().__post_init__()
        encoder, checkpoint = with_own_checkpoint(self.encoder, self.checkpoint)
        object.__setattr__(self, "encoder", encoder)
        object.__setattr__(self, "checkpoint", checkpoint)


@dataclass(frozen=True, kw_only=True)
class Preparation(Options):
    """How a source of data is read and embedded."""

    reading: Choices = section(Choices)
    skip_unreadable: bool = switch("leave unreadable samples out, and count them in the report")
    model: Model = section(Model, "encoder")
    machine: Machine = section(Machine, "embedding with Lightning")


@dataclass(frozen=True, kw_only=True)
class Run(Options):
    """One source of data under one encoder, evaluated at one calibration size or several.

    Attributes:
        name: What tells it from other runs.
        published: Figures to print beside its own.
    """

    data: str | None = option(None, f"{_SOURCES} (default: {DEFAULT_DATA})")
    trials: str | None = option(None, "a trial list of VoxCeleb, Kaldi or LFW, to compute its published figures")
    calibration: str | None = option(None, "the data to calibrate on under the fixed split, unless it is a benchmark's")
    cohort: float | str | None = option(
        None,
        "a share of the identities to hold out (0.2 for a score that needs a cohort), or other data",
        _share_or_source,
        metavar="COHORT",
    )
    num_calibration: tuple[int, ...] | None = option(
        None,
        "calibration identities; several make a sweep (default: half, 2000 at most)",
        list_check(integer_check(1, options.MAX_CALIBRATION)),
    )
    check_overlap: bool = switch("allow labels that are recorded as having trained the encoder", default=True)
    settings: Settings = section(Settings, "evaluation", without=("cohort", "num_calibration"))
    preparation: Preparation = section(Preparation, "reading the data")
    name: str | None = None
    published: dict[str, float] | None = None

    @property
    def sweep(self) -> list[Settings]:
        """The settings at each calibration size."""
        share = self.cohort if isinstance(self.cohort, float) else None
        return [replace(self.settings, num_calibration=size, cohort=share) for size in self.num_calibration or [None]]


@dataclass(frozen=True, kw_only=True)
class Calibrating(Options):
    """The options of `cove calibrate`."""

    data: str | None = copy_of(Run, "data", _SOURCES)
    output: str = option("cove-verifier", "the folder to write to")
    hold_back: float | None = option(
        None, "a share of the identities to leave out, which may then be enrolled or tried", options.check_share
    )
    identity_per_row: bool = switch("the data has no labels, and no two of its rows or files are of one identity")
    far: tuple[float, ...] | None = copy_of(
        Settings, "far", "one FAR for the verifier to remember, or several to print its figures for"
    )
    confidence: float | None = copy_of(Settings, "confidence")
    rule: str | None = option(
        None, "the rule that decides (default: cove_capped under a confidence)", choices=tuple(RANKING_RULES)
    )
    template_size: int | None = copy_of(Settings, "template_size")
    per_group: bool = copy_of(Settings, "per_group")
    gallery_size: int | None = copy_of(Planning, "gallery_size")
    score: str = copy_of(Settings, "score")
    cohort: float | str | None = copy_of(Run, "cohort")
    cohort_top_k: int | None = copy_of(Settings, "cohort_top_k")
    seed: int = copy_of(Settings, "seed")
    check_overlap: bool = copy_of(Run, "check_overlap")
    preparation: Preparation = section(Preparation, "reading the data")


@dataclass(frozen=True, kw_only=True)
class Verifying(Options):
    """The options of `cove verify`."""

    samples: tuple[str, ...] | None = option(
        None,
        "two files or texts; for a template, all its samples",
        positional=True,
        nargs="*",
        metavar="PROBE REFERENCE",
    )
    verifier: str = option(None, "a folder or Hub repository", required=True)
    far: float | None = option(None, "the FAR to keep (default: the verifier's own promise)", options.check_share)
    confidence: float | None = copy_of(Settings, "confidence", "keep it with this probability (default: as remembered)")
    rule: str | None = copy_of(
        Calibrating, "rule", "(default: the remembered one, or else cove_capped under a confidence)"
    )
    groups: tuple[str, ...] | None = option(
        None, "the probe's group and the reference's, if the verifier has groups", nargs=2, metavar="GROUP"
    )
    probe_in_calibration: bool = copy_of(Settings, "probe_in_calibration")
    text_files: bool = switch("read each text from the file that is named")
    pairs: str | None = option(None, "a table of pairs")
    pair_columns: tuple[str, ...] = option(
        ("probe", "reference"), "the probe and reference columns of --pairs", nargs=2, metavar="NAME"
    )
    encoding: str = copy_of(Choices, "encoding", "the text encoding of --pairs")
    encoder: str | None = copy_of(Model, "encoder", "where the verifier's encoder is now, or your own module:function")
    checkpoint: str | None = copy_of(Model, "checkpoint", "where the encoder's trained weights are, if they have moved")
    prefix: str | None = copy_of(Model, "prefix")
    transform: str | None = copy_of(Model, "transform")
    trust_remote_code: bool = copy_of(Model, "trust_remote_code")
    batch_size: int = option(32, "samples embedded at once", integer_check(1))
    output: str | None = option(None, "write the decisions to this CSV file")
    json: bool = switch("print one JSON object for each pair")
    threshold: bool = switch("print a valid fixed cosine threshold instead")
    gallery_size: int | None = copy_of(
        Planning, "gallery_size", "with --threshold, for the false accepts of each query"
    )


# What is saved records its encoder. All that is left to say is where that is now, and whether its code may run.
_LOCATING = ("encoder", "transform", "checkpoint", "prefix", "trust_remote_code")
RECORDED = tuple(each.name for each in fields(Model) if each.name not in _LOCATING)


@dataclass(frozen=True, kw_only=True)
class Auditing(Options):
    """The options of `cove audit`."""

    verifier: str = copy_of(Verifying, "verifier")
    data: str = copy_of(Calibrating, "data", required=True)
    far: float | None = copy_of(Verifying, "far")
    confidence: float | None = copy_of(Verifying, "confidence")
    rule: str | None = copy_of(Verifying, "rule")
    seed: int = copy_of(Settings, "seed")
    json: bool = switch("print the figures as one JSON object")
    preparation: Preparation = section(Preparation, "reading the data", without=RECORDED)


# These make trials out of the data, or keep a part of it, and a gallery takes its rows as they are.
_OF_TRIALS = (
    *("references", "matches", "match_columns", "reference_encoding", "pair_columns"),
    *("side_column", "session_column", "session_depth", "group_column", "max_identities", "max_per_identity"),
)
_OF_IDENTITIES = ("identity_column", "identity_depth", "ignore_identities", "paper_identities", "seed")


@dataclass(frozen=True, kw_only=True)
class Enrolling(Options):
    """The options of `cove enroll`, which makes a gallery or changes a saved one."""

    data: str | None = option(None, "what to enrol: a folder, a table with identities or ids, or saved embeddings")
    output: str = option("cove-gallery", "the gallery's folder")
    replace: bool = switch("with --data, replace the gallery that the folder holds")
    add: str | None = option(None, "more data to enrol in the saved gallery")
    unsearched: bool = switch("declare that no search of the gallery decided who is added, which lifts the limit")
    remove: tuple[str, ...] | None = option(None, "identities to remove, before any are added", metavar="NAME")
    merge: tuple[str, ...] | None = option(None, "enrolled names that are one identity", metavar="NAME")
    into: str | None = option(None, "the name that --merge keeps (default: the first)", metavar="NAME")
    fpir: float | None = option(
        None, "the share of strangers that may get a match (default: 0.01)", options.check_share
    )
    confidence: float | None = copy_of(Settings, "confidence", "keep the FPIR with this probability; needs strangers")
    calibration: str | None = option(None, "samples captured like future probes (default: the gallery's own)")
    matches: str | None = copy_of(Choices, "matches", "a table of the ids of calibration and enrolled rows that match")
    match_columns: tuple[str, ...] | None = copy_of(
        Choices, "match_columns", "the columns of --matches: the calibration ids, the enrolled ids, and perhaps a label"
    )
    identity_per_row: bool = copy_of(Calibrating, "identity_per_row")
    unmatched_are_strangers: bool = switch("calibration rows with no match or identity are known not to be enrolled")
    reference_encoding: str | None = copy_of(
        Choices, "reference_encoding", "the text encoding of the table to enrol, if it differs"
    )
    score: str = copy_of(Settings, "score")
    cohort: str | None = option(None, "data of other identities, for the scores whitened, csls and snorm")
    cohort_top_k: int | None = copy_of(Settings, "cohort_top_k")
    seed: int = copy_of(Settings, "seed")
    check_overlap: bool = copy_of(Run, "check_overlap")
    preparation: Preparation = section(Preparation, "reading the data", without=_OF_TRIALS)


@dataclass(frozen=True, kw_only=True)
class Searching(Options):
    """The options of `cove search`."""

    gallery: str = copy_of(Verifying, "verifier")
    data: str = option(None, "the probes: a folder, a table or saved embeddings", required=True)
    output: str = option("cove-matches.csv", "the CSV file to write")
    top_k: int = option(3, "the nearest identities to list for each probe", integer_check(1, options.MAX_CANDIDATES))
    preparation: Preparation = section(
        Preparation, "reading the data", without=(*RECORDED, *_OF_TRIALS, *_OF_IDENTITIES[1:], "skip_unreadable")
    )


@dataclass(frozen=True, kw_only=True)
class MatchJob(Options):
    """One step of a matching. What is None is left to `Matching`, and must stay None once there are answers."""

    data: str | None = option(None, "the rows to match: a table, a folder or saved embeddings")
    references: str | None = option(None, "what to match them with (default: each other, to find duplicates)")
    output: str = option("cove-matching", "the job's folder")
    fdr: float | None = option(None, "the share of listed pairs that may be wrong (default: 0.05)", options.check_share)
    confidence: float | None = copy_of(Settings, "confidence", "keep the FDR of this one list with this probability")
    score: str | None = option(None, "how rows are compared (default: whitened)", choices=("whitened", "cosine"))
    min_score: float | None = option(None, "the least score of a proposal (default: 0.4)", options.check_cosine)
    review_size: int | None = option(
        None, "the pairs that a person will answer for (default: 200)", integer_check(1, options.MAX_REVIEWED)
    )
    seed: int | None = option(None, "picks the pairs to review (default: 0)", integer_check(0))
    answers: str | None = option(None, "the table of answers, from which the matches are listed")
    matches: str | None = copy_of(Choices, "matches", "a complete table of the true matches, in place of a review")
    match_columns: tuple[str, ...] | None = copy_of(Choices, "match_columns")
    reference_encoding: str | None = copy_of(Choices, "reference_encoding")
    preparation: Preparation = section(
        Preparation, "reading the data", without=(*_OF_TRIALS, *_OF_IDENTITIES[1:], "skip_unreadable")
    )


@dataclass(frozen=True, kw_only=True)
class Embedding(Options):
    """The options of `cove embed`."""

    data: str = copy_of(Calibrating, "data", required=True)
    output: str = option("cove-embeddings.npz", "the npz file to write")
    side: str | None = option(None, "embed all samples as probes, or all as references", choices=("probe", "reference"))
    preparation: Preparation = section(Preparation, "reading the data")


@dataclass(frozen=True, kw_only=True)
class Pushing(Options):
    """The options of `cove push`."""

    places: tuple[str, ...] = option(
        (),
        "owner/name, perhaps after the folder of a report or a comparison, or a checkpoint with a report",
        positional=True,
        nargs="+",
        metavar="[FOLDER] REPOSITORY",
    )
    report: str | None = option(None, "the folder of a report to send, or a checkpoint with one")
    verifier: str | None = option(
        None, "send this verifier, which holds embeddings (default: FOLDER)", nargs="?", const="", metavar="FOLDER"
    )
    gallery: str | None = option(
        None,
        "send this gallery, which holds embeddings and names (default: FOLDER)",
        nargs="?",
        const="",
        metavar="FOLDER",
    )
    base_model: str | None = option(None, "the repository that the encoder was trained from (default: read from it)")
    samples: tuple[str, ...] | None = option(
        None, "real inputs on which to check your own module's export", metavar="INPUT"
    )
    modality: str | None = option(None, "what the encoder embeds, if it could be several", choices=options.MODALITIES)
    name: str = option("default", "what the data is called on the card; a push replaces the one of the same name")
    public: bool = switch("make a new repository public, and let a verifier or a gallery go to a public one")
    create_pr: bool = switch("open a pull request")
    dry_run: bool = switch("show what would be sent, and send nothing")
    model: Model = section(Model, "the encoder to send")


@dataclass(frozen=True, kw_only=True)
class Exporting(Options):
    """The options of `cove export`."""

    verifier: str | None = option(None, "a verifier's folder or Hub repository")
    gallery: str | None = option(None, "a gallery's folder or Hub repository")
    output: str = option("cove-decision.onnx", "the ONNX file to write")
    far: float | None = copy_of(Verifying, "far")
    confidence: float | None = copy_of(Verifying, "confidence")
    rule: str | None = copy_of(Verifying, "rule")
