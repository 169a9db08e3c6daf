"""The commands and their options. Nothing here may import torch, so that `--help` answers at once."""

import shlex
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

from cove_lightning.cli.flags import Parser
from cove_lightning.cli.requests import (
    DEFAULT_DATA,
    Auditing,
    Calibrating,
    Embedding,
    Enrolling,
    Exporting,
    MatchJob,
    Model,
    Pushing,
    Run,
    Searching,
    Verifying,
)
from cove_lightning.core.options import Options, option, section, switch
from cove_lightning.evaluation.planning import Planning


@dataclass(frozen=True, kw_only=True)
class Runs(Options):
    """What `evaluate` and `compare` share. `planned` is `run` with the changes of each of a config's `runs`."""

    output: str = option("cove-output", "the folder to write to")
    runs: list[dict[str, Any]] | None = option(None, "in a config: several runs, each changing some options")
    run: Run = section(Run)
    planned: tuple[Run, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Evaluating(Runs):
    """The options of `cove evaluate`."""

    details: bool = switch("also print the compared rules and the notes on the method, which the saved report has")
    only: tuple[str, ...] | None = option(None, "of a config's runs, do only those of these names", metavar="NAME")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], **changes: Any) -> Self:
        planned = tuple(_planned({**values, **changes}))
        return cls(output=values["output"], details=values["details"], only=values["only"], planned=planned)


@dataclass(frozen=True, kw_only=True)
class Comparing(Runs):
    """The options of `cove compare`, where each source or encoder is a run, and each run meets every score."""

    baseline: str | None = option(
        None, "exit with 1 if any other contender may be worse than this one by more than --max-drop"
    )
    max_drop: float | None = option(None, "the TAR that a contender may lose, judged by its interval (default: 0)")
    reports: tuple[str, ...] | None = option(None, "rank these folders, checkpoints or Hub repositories instead")
    report_name: str = option("default", "the name that those reports were pushed under", aliases=("--name",))
    json: bool = switch("print the TARs, their differences and the gate as one JSON object")
    scores: tuple[str, ...] = ()
    top_k: int | None = None

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], **changes: Any) -> Self:
        sources, encoders = values["data"] or [DEFAULT_DATA], values["encoder"] or [None]
        if sum(len(each) > 1 for each in (sources, encoders, values["runs"] or ())) > 1:
            raise ValueError("Vary one thing: the encoders, the files of embeddings, or a config's runs.")
        planned = []
        for source, contender in product(sources, encoders):
            encoder, flags = _split_flags(contender)
            changed = {**values, "data": source, "encoder": encoder, "score": "cosine", "cohort_top_k": None}
            for run in _planned(changed | _own_options(encoder, flags)):
                name = run.data if sources[1:] else contender if flags else _encoder_name(run, values) or run.data
                planned.append(replace(run, name=run.name or name))
        own = {name: values[name] for name in ("output", "baseline", "max_drop", "reports", "report_name", "json")}
        return cls(**own, planned=tuple(planned), scores=tuple(values["score"]), top_k=values["cohort_top_k"])


def _split_flags(contender: str | None) -> tuple[str | None, str]:
    """Split "ENCODER --flag VALUE" into the encoder and its own flags. A path that exists is not split."""
    if not contender or Path(contender).expanduser().exists():
        return contender, ""
    encoder, dashes, flags = contender.partition(" --")
    return encoder.strip(), dashes.lstrip() + flags


def _own_options(encoder: str | None, flags: str) -> dict[str, Any]:
    """Return the options that a contender's own flags set, which are those of an encoder."""
    parser = Parser(prog="cove compare")
    parser.add_options(Model)
    try:
        return parser.values(parser.parse_args(shlex.split(flags), defaults=False))
    except ValueError as error:
        raise ValueError(f"Among the flags of {encoder}, which may only be an encoder's: {error}") from None


def _encoder_name(run: Run, shared: Mapping[str, Any]) -> str | None:
    """A run's encoder, and after @ its checkpoint unless every run has that one."""
    model = run.preparation.model
    return model.encoder if model.checkpoint == shared["checkpoint"] else f"{model.encoder}@{model.checkpoint}"


@dataclass(frozen=True)
class Command:
    """A command. Its module in `cli` has a function `run`, which takes its options and returns the exit code.

    Attributes:
        several: The options that take a list in this command alone.
        once: The options that name what is enrolled or judged. Were one overridden, success would seem to cover both.
    """

    options: type[Options]
    description: str
    usage: str | None = None
    takes_config: bool = False
    several: tuple[str, ...] = ()
    once: tuple[str, ...] = ()


COMMANDS = {
    "evaluate": Command(Evaluating, "Measure an encoder's TAR at guaranteed FARs.", "[options]", takes_config=True),
    "compare": Command(
        Comparing,
        "Rank several encoders or scores on the same draws, or reports that were made apart. An encoder may have flags "
        'of its own, in quotes: --encoder "A --image-size 224" B. With --baseline, it exits with 0 if the gate is '
        "passed, 1 if it is failed, and 2 if it cannot be judged.",
        "[options]",
        takes_config=True,
        several=("data", "encoder", "score"),
    ),
    "plan": Command(Planning, "Say how many identities a FAR takes, or which FARs some identities reach."),
    "calibrate": Command(
        Calibrating, "Save a verifier: one sample of each identity.", "--data DATA [options]", takes_config=True
    ),
    "verify": Command(
        Verifying,
        "Decide one pair, or a table of pairs. Exits with 0 if all are accepted, 1 if any is rejected, 2 on an error, "
        "and 3 if a sample is one of the calibration samples.",
        "--verifier VERIFIER [--far FAR] (PROBE REFERENCE | --pairs TABLE | --threshold) [options]",
        once=("pairs",),
    ),
    "audit": Command(
        Auditing,
        "Measure a verifier's FAR and TAR on new identities. Exits with 1 if the FAR is clearly over its promise.",
        "--verifier VERIFIER --data DATA [options]",
        takes_config=True,
        once=("data",),
    ),
    "enroll": Command(
        Enrolling,
        "Save a gallery to search, or change a saved one.",
        "(--data DATA | --add DATA | --remove NAME ...) [--output GALLERY] [options]",
        takes_config=True,
        once=("data", "add"),
    ),
    "search": Command(
        Searching,
        "Find each probe's identity in a gallery, or that it has none.",
        "--gallery GALLERY --data DATA [options]",
        takes_config=True,
        once=("data",),
    ),
    "match": Command(
        MatchJob,
        "List the matches between two tables, or the duplicates in one, with few wrong ones. Tables of texts are "
        "embedded as trigrams unless you name an encoder.",
        "(--data DATA [--references DATA] | --answers TABLE) [--output JOB] [options]",
        takes_config=True,
        once=("data", "references", "answers"),
    ),
    "embed": Command(
        Embedding, "Save embeddings that every other command reads.", "--data DATA [options]", takes_config=True
    ),
    "export": Command(
        Exporting,
        "Write a verifier's or a gallery's decision as one ONNX file, which runs without torch.",
        "(--verifier VERIFIER | --gallery GALLERY) [--output FILE] [options]",
    ),
    "push": Command(
        Pushing,
        "Send an encoder, its report and its verifier or gallery to the Hub in one commit, or a comparison.",
        "[FOLDER] REPOSITORY [--encoder ENCODER] [--report FOLDER] [--verifier [FOLDER]] [options]",
    ),
}


def parser_of(name: str) -> Parser:
    """A command's parser."""
    command = COMMANDS[name]
    parser = Parser(
        prog=f"cove {name}", description=command.description, usage=command.usage and f"%(prog)s {command.usage}"
    )
    if command.takes_config:
        parser.add_argument("--config", action="config", help="a YAML file of these options; later ones win")
    parser.add_options(command.options, several=command.several)
    return parser


def command_parsers() -> dict[str, Parser]:
    """Each command's parser, by its name."""
    return {name: parser_of(name) for name in COMMANDS}


def parse(name: str, arguments: list[str], warn: Callable[[str], None] = warnings.warn) -> Any:
    """A command's checked options. `warn` is told of each flag that a later one overrides."""
    if name not in COMMANDS:
        raise ValueError(f"{name} is not a command. The commands are {', '.join(COMMANDS)}.")
    parser = parser_of(name)
    for overridden in parser.check_repeats(arguments, COMMANDS[name].once):
        warn(overridden)
    return COMMANDS[name].options.from_mapping(parser.values(parser.parse_args(arguments)))


def _planned(values: Mapping[str, Any]) -> Iterator[Run]:
    parser = parser_of("evaluate")
    for index, changes in enumerate(values["runs"] or [{}], 1):
        changes = {key.replace("-", "_"): value for key, value in changes.items()}
        labels = {key: changes.pop(key, None) for key in ("name", "published")}
        try:
            checked = parser.values(parser.parse_object(changes, defaults=False))
        except ValueError as error:
            raise ValueError(f"In run {index}: {error}") from None
        yield Run.from_mapping(values, **checked, **labels)
