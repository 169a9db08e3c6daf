"""The command line's options. Nothing here may import torch, so that `--help` answers at once."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, DefaultHelpFormatter

from cove_lightning.core import options
from cove_lightning.core.rules import DEFAULT_RULES, RULES

_KINDS = {"float": "a number, such as 0.01 or 1e-3", "int": "a whole number", "str": "text"}


class _Help(DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        shown = action.default not in (None, False, argparse.SUPPRESS) or (action.default == 0 and action.nargs != 0)
        default = " ".join(map(str, options.listed(action.default)))
        return f"{action.help or ''} (default: {default})" if shown else action.help or ""


class _Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=_Help, print_config=None, allow_abbrev=False, **settings)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        message = re.sub(r'Parser key "(\w+)"( element \d+)?:\s*', r"`\1`: ", message)
        message = re.sub(r"a <class '(\w+)'>", lambda match: _KINDS.get(match[1], match[1]), message)
        raise ValueError(f"{message.strip().rstrip('.')}. See {self.prog} --help.")

    def require_single_lists(self, arguments: Sequence[str]) -> None:
        """Refuse a repeated flag that takes several values, whose first ones would be dropped."""
        flags = [argument.partition("=")[0] for argument in arguments]
        for action in self._actions:
            if action.nargs == "+" and flags.count(flag := action.option_strings[0]) > 1:
                self.error(f"Give {flag} once, with all its values: {flag} A B")

    def _check_value_key(self, action: argparse.Action, value: Any, *arguments: Any, **keywords: Any) -> Any:
        # A config may give one value where the flag takes several.
        several = action.nargs == "+" and isinstance(value, str | int | float)
        return super()._check_value_key(action, [value] if several else value, *arguments, **keywords)


def _data_options(parser: Any, default: str, *, several: bool = False) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        type=str,
        nargs="+" if several else None,
        help=(
            "a folder of identities, a table, saved embeddings, a Hub data set, hub-model, glyphs, or one of "
            f"cub, cars, sop, inshop, landmarks, imagenet{default}"
        ),
    )
    add("--identity-depth", type=int, default=1, help="how many levels of folders make an identity")
    add("--identity-column", type=str, default="identity", help="of a table or Hub data set")
    add("--input-column", type=str, help="the column of paths, texts, images or clips")
    add("--group-column", type=str, help="the column of groups, if it is not called group")
    add(
        "--pair-columns",
        type=str,
        nargs=3,
        metavar="NAME",
        help="read labelled pairs: one sample, the other, the label",
    )
    add("--encoding", type=str, default="utf-8-sig", help="of a CSV, TSV or JSON Lines file")
    add("--data-config", type=str, help="of a Hub data set")
    add("--data-split", type=str, help="of a Hub data set")
    add("--data-revision", type=str, help="of a Hub data set or benchmark")
    add("--pool", choices=("calibration", "test"), help="use one pool of a benchmark, not both")
    add("--archive", type=str, help="a folder with a benchmark's official archive unpacked")
    add("--paper-identities", action="store_true", help="use the paper's In-shop identities")
    add("--no-check-counts", action="store_true", help="only warn if a benchmark's counts are off")
    add("--max-identities", type=int, help="keep this many identities, for a quick look")
    add("--max-per-identity", type=int, help="keep this many samples of each")
    add("--skip-unreadable", action="store_true", help="leave unreadable samples out, and count them in the report")


def _encoder_options(parser: Any, *, several: bool = False) -> None:
    add = parser.add_argument_group("encoder").add_argument
    add(
        "--encoder",
        type=str,
        nargs="+" if several else None,
        help="a Hub name, timm name or folder (default: a small model for the data's modality)",
    )
    add("--modality", choices=options.MODALITIES, help="what to embed, where the data leaves doubt")
    add("--pooling", type=str, help="another output than the model's usual one, such as cls or mean")
    add("--image-size", type=int, help="in pixels a side")
    add("--crop", type=float, help="the share that a timm model's centre crop keeps")
    add("--prompt", type=str, help="text to put before each text, or the name of one of the model's prompts")
    add("--revision", type=str, help="of the model")
    add("--precision", type=int | str, default="32-true", help=", ".join(options.PRECISIONS))
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    add("--batch-size", type=int, help="samples embedded at once (default: 32 on a CUDA GPU, else 16)")
    add("--accelerator", type=str, default="auto", help="Lightning's: cpu, gpu, mps or auto")


def _trainer_options(parser: Any) -> None:
    add = parser.add_argument_group("embedding with Lightning").add_argument
    add("--devices", type=int | str, default="1", help="a number of GPUs or CPU processes, a list such as 0,2, or auto")
    add("--num-nodes", type=int, default=1, help="machines that take part")
    add("--strategy", choices=("auto", "ddp"), default="auto", help="Lightning's")
    add("--num-workers", type=int, help="decoding processes for each device (default: spare cores, 8 at most)")
    add("--cache-dir", type=str, help="where embeddings are kept (default: in the Hugging Face cache)")


def _promise_options(add: Any) -> None:
    add("--confidence", type=float, help="keep the FAR of a single calibration set with this probability")
    add("--probe-in-calibration", action="store_true", help="keep the FAR even if the probe's identity calibrates")


def _score_options(add: Any, *, several: bool = False) -> None:
    add(
        "--score",
        choices=options.SCORES,
        nargs="+" if several else None,
        default=["cosine"] if several else "cosine",
        help="how a pair is scored",
    )
    add(
        "--cohort",
        type=float | str,
        metavar="COHORT",
        help="a share of the identities to hold out (0.2 for csls and snorm), or other data",
    )
    add("--cohort-top-k", type=int, help="adaptive S-norm: use each unit's k highest cohort scores")
    add("--seed", type=int, default=0, help="of every random choice")


def _evaluation(description: str, *, several: bool) -> _Parser:
    parser = _Parser(description=description, usage="%(prog)s [options]")
    parser.add_argument("--config", action="config", help="a YAML file of these options; later ones win")
    parser.add_argument("--output", type=str, default="cove-output", help="the folder to write to")
    parser.add_argument(
        "--runs", type=list[dict[str, Any]], help="in a config: several runs, each changing some options"
    )
    add = parser.add_argument_group("evaluation").add_argument
    add("--far", type=float, nargs="+", help="the FARs to guarantee (default: those of 1e-1 to 1e-6 in reach)")
    add(
        "--num-calibration",
        type=int,
        nargs="+",
        help="calibration identities; several make a sweep (default: half, 2000 at most)",
    )
    add("--draws", type=int, default=100, help="calibration sets to average over")
    add(
        "--rules",
        choices=(*RULES, "all"),
        nargs="+",
        default=list(DEFAULT_RULES),
        metavar="RULE",
        help=f"all, or some of {', '.join(RULES)}",
    )
    _promise_options(add)
    add("--split", choices=options.SPLITS, default="random", help="fixed and group measure a shift")
    add("--calibration", type=str, help="the data to calibrate on under the fixed split, unless it is a benchmark's")
    add("--diagnostics", action="store_true", help="find hubs, the worst impostor pairs and likely label errors")
    _score_options(add, several=several)
    _data_options(parser, " (default: glyphs)", several=several)
    _encoder_options(parser, several=several)
    _trainer_options(parser)
    return parser


def _plan() -> _Parser:
    parser = _Parser(description="Say how many identities a FAR takes, or which FARs some identities reach.")
    add = parser.add_argument
    add("--far", type=float, nargs="+", help="the FARs to plan for (default: 1e-1 to 1e-6)")
    add("--num-calibration", "--identities", type=int, help="the calibration identities at hand")
    _promise_options(add)
    add("--zoo-index", type=float, help="from a report's diagnostics, for the spread between calibration sets")
    add("--gallery-size", type=int, help="for the false accepts to expect of each query")
    return parser


def _calibrate() -> _Parser:
    parser = _Parser(
        description="Save a verifier: one sample of each identity.", usage="%(prog)s --data DATA [options]"
    )
    parser.add_argument("--config", action="config", help="a YAML file of these options; later ones win")
    parser.add_argument("--output", type=str, default="cove-verifier", help="the folder to write to")
    add = parser.add_argument_group("calibration").add_argument
    add("--hold-back", type=float, help="a share of the identities to leave out, which may then be enrolled or tried")
    add("--far", type=float, nargs="+", help="FARs at which to describe the verifier (default: those in reach)")
    add("--confidence", type=float, help="describe it at this confidence; give it to cove verify too")
    add("--gallery-size", type=int, help="for the false accepts to expect of each query")
    _score_options(add)
    _data_options(parser, "")
    _encoder_options(parser)
    _trainer_options(parser)
    return parser


def _verify() -> _Parser:
    parser = _Parser(
        description="Decide one pair, or a table of pairs. Exits with 0 if all are accepted, 1 if any is rejected, 2 "
        "on an error, and 3 if a sample is a calibration unit.",
        usage="%(prog)s --verifier VERIFIER --far FAR (PROBE REFERENCE | --pairs TABLE | --threshold) [options]",
    )
    add = parser.add_argument
    add("samples", nargs="*", metavar="PROBE REFERENCE", help="two files, or two texts")
    add("--verifier", type=str, required=True, help="a folder or Hub repository")
    add("--far", type=float, required=True, help="the FAR to keep")
    _promise_options(add)
    add("--text-files", action="store_true", help="the texts are in the files named")
    add("--pairs", type=str, help="a table of pairs")
    add("--pair-columns", type=str, nargs=2, default=["probe", "reference"], metavar="NAME", help="of that table")
    add("--encoding", type=str, default="utf-8-sig", help="of that table")
    add("--output", type=str, help="write the decisions to this CSV file")
    add("--json", action="store_true", help="print one JSON object for each pair")
    add("--threshold", action="store_true", help="print a valid fixed cosine threshold instead")
    add("--gallery-size", type=int, help="with --threshold, for the false accepts to expect of each query")
    add("--encoder", type=str, help="where the verifier's encoder is now, if it has moved")
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    add("--batch-size", type=int, default=32, help="samples embedded at once")
    return parser


def _push() -> _Parser:
    parser = _Parser(description="Push a saved report, or with --verifier a saved verifier, to the Hub.")
    parser.add_argument("folder", help="where it was saved")
    parser.add_argument("repository", help="owner/name")
    parser.add_argument("--verifier", action="store_true", help="push the verifier, which holds embeddings")
    parser.add_argument("--name", type=str, default="default", help="a report replaces the one of the same name")
    parser.add_argument("--public", action="store_true", help="make a new repository public")
    parser.add_argument("--create-pr", action="store_true", help="open a pull request")
    parser.add_argument("--dry-run", action="store_true", help="show what would be sent, and send nothing")
    return parser


def command_parsers() -> dict[str, _Parser]:
    """Each command's parser, by the name of its module."""
    parsers = {
        "evaluate": _evaluation("Measure an encoder's TAR at guaranteed FARs.", several=False),
        "compare": _evaluation("Rank several encoders or scores on the same draws.", several=True),
        "plan": _plan(),
        "calibrate": _calibrate(),
        "verify": _verify(),
        "push": _push(),
    }
    for name, parser in parsers.items():
        parser.prog = f"cove {name}"
    return parsers
