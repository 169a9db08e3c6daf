"""The report of one evaluation."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import msgspec

from cove_lightning.core import options
from cove_lightning.core.labels import as_labels
from cove_lightning.hub import fetching, remote
from cove_lightning.hub.drafts import OUR_FOLDER
from cove_lightning.report import in_checkpoints, sharing
from cove_lightning.report.figures import PLAIN, dir_key, far_key
from cove_lightning.report.records import Code, Findings, Result, SearchResult
from cove_lightning.report.render import pages, terminal
from cove_lightning.report.render.elements import Block
from cove_lightning.report.render.outline import page_blocks, summary_blocks
from cove_lightning.storage import files, folders, locks
from cove_lightning.storage.reports import REPORT, Layout, with_list

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 2
FILE = "report.json"
# Releases up to 0.2 stored no codes. These are their words, and stay as they are whatever the remarks now say.
_CODES_OF_RELEASED_WORDS = {
    "The guarantee does not carry over": Code.OVER_LEVEL,
    "These strangers are unlike": Code.OVER_FPIR,
    "heavier impostor tails": Code.SHIFT,
    "rows repeat an identity": Code.REPEATS,
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Findings, terminal.Printable):
    """What an evaluation found, for one score, split, calibration size and confidence. `evaluate` makes it.

    Attributes:
        format_version: The oldest format of report.json that can hold this report.
        settings: The options that the evaluation ran with.
        counts: The numbers of samples and identities.
        encoder: The encoder's description, if it is known.
        data: The data's description, if it is known.
        checkpoint: The name of the weights, if it is known.
        versions: The versions of Python and of the libraries.
        layer_hashes: In a report from a trainer, a hash of each layer, by which `publish` knows the weights.
        picked_checkpoint: Whether these identities were validated on in training, or None if that is not known.
        fingerprint: Hashes of its labels and its protocol. Reports can be compared where both agree.
        warnings: Signs that the guarantee may not carry over.
        warning_codes: The kind of each of those, in their order: `over_level`, `over_fpir`, `shift`, `repeats` or
            `overlap`.
        data_warnings: Doubts about labels or inputs. They quote those, and so are never pushed.
        notes: Why a figure is missing, approximate or surprising.
        shift_p_value: Under the fixed and group splits, the p-value of the test that both pools are alike.
        results: A row for each FAR and rule.
        cells: Under `per_group`, a row for each group, FAR and rule.
        searches: A row for each FPIR.
        search_curve: The DIR at a range of FPIRs, for the plot.
        metrics: The standard metrics over all pairs, such as `eer` and `tar_far_1e_3`. They carry no guarantee.
        copy_share: The share of the true matches whose two embeddings are equal, weighted as in the TAR.
        metric_counts: How many pairs and queries the metrics rest on.
        cmc: With any ranking metric, the share of queries with a true match among their first k, for a range of k.
        trials: The figures of a trial list, which carry no guarantee.
        score_trial: The TARs of the cosine and the whitened score in a small separate run, on which advice rests.
        separation: Histograms of the scores, and the DET curve.
        mistakes: The worst false accepts and missed matches, and likely label errors. They are never pushed.
        groups: With `groups` and one calibration for all, the TAR and the measured FAR of each group.
        diagnostics: With `diagnostics=True`, the look-alikes and suspect pairs.
        previews: A `thumbnail` or the `text` of each sample named, by its identity and id on two lines.
    """

    def result(self, far: float, rule: str = "cove", *, group: int | str | None = None) -> Result:
        """Return the `Result` of one rule at one FAR.

        Args:
            far: One of the FARs that were evaluated.
            rule: One of the rules that were run.
            group: Under `per_group`, the group whose result to give. By default the result is of all the data.

        Raises:
            ValueError: If the report has no such result. The message lists those that it has.
        """
        rows: Sequence[Result] = self.results
        if not rows:
            raise ValueError("The report has only a trial list's figures, in `report.trials`. COVE needs identities.")
        if group is not None:
            (name,) = as_labels([group], "group")
            if not (rows := [row for row in self.cells if row.group == name]):
                names = ", ".join(dict.fromkeys(row.group for row in self.cells))
                known = f"Its groups are {names:.300}" if names else "Evaluate with `per_group=True` to get them"
                raise ValueError(f"The report has no results for the group {name!r}. {known}.")
        for row in rows:
            if row.rule == rule and math.isclose(row.far, options.check_share("far", far), rel_tol=1e-12):
                return row
        fars = ", ".join(dict.fromkeys(f"{row.far:g}" for row in self.results))
        rules = ", ".join(dict.fromkeys(row.rule for row in self.results))
        raise ValueError(f"No result for {rule} at FAR {far}. The report has the FARs {fars} and the rules {rules}.")

    def search(self, fpir: float) -> SearchResult:
        """Return the `SearchResult` at one FPIR.

        Args:
            fpir: One of the FPIRs that were evaluated.

        Raises:
            ValueError: If the report has no search at that FPIR.
        """
        for row in self.searches:
            if math.isclose(row.fpir, options.check_share("fpir", fpir), rel_tol=1e-12):
                return row
        present = ", ".join(f"{row.fpir:g}" for row in self.searches)
        known = f"The report has the FPIRs {present}" if present else "Evaluate with `fpir` to get one"
        raise ValueError(f"No search at FPIR {fpir}. {known}.")

    def scalars(self, rule: str = "cove") -> dict[str, float]:
        """Return the figures as the callback logs them, under its keys without the stage, for any logger.

        Args:
            rule: Whose TARs to give.

        Returns:
            A key such as `tar_far_1e_3` for each FAR and `dir_fpir_1e_2` for each FPIR, which is 0 if that rate is out
            of reach. The standard metrics follow, such as `eer`, `rank1` and `plain_tar_far_1e_3`.

        Raises:
            ValueError: If the report has results, but none of this rule.
        """
        tars = {far_key(row.far): self.result(row.far, rule).tar or 0.0 for row in self.results}
        dirs = {dir_key(row.fpir): row.dir or 0.0 for row in self.searches}
        standard = {PLAIN + key if key.startswith("tar_") else key: value for key, value in self.metrics.items()}
        return tars | dirs | standard

    def to_dict(self) -> dict[str, Any]:
        """Return the report in the built-in types of report.json."""
        # By itself msgspec would leave out the fields that an older file lacked.
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(asdict(self)))
        return plain

    def save(self, folder: str | os.PathLike[str]) -> Any:
        """Write report.json, report.md, report.html and the plots into a folder.

        Args:
            folder: A path, or an fsspec URL such as `s3://logs/run`.

        Returns:
            The folder as a `Path`, or the URL as it was given.

        Raises:
            FileExistsError: If the folder holds a file of one of these names that is not a report's, or was changed.
        """
        layout = Layout(REPORT)
        if folders.is_url(folder):
            folders.save_at_url(str(folder), files_of_report(self), layout.earlier, layout.unsure, layout.names)
            return folder
        return folders.save(folder, files_of_report(self), layout.earlier, layout.unsure)

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        name: str = sharing.DEFAULT_NAME,
        revision: str | None = None,
        token: str | None = None,
    ) -> "Report":
        """Read a report that was saved or pushed.

        Args:
            source: Its folder, JSON file or fsspec URL, or the `owner/name` of a Hub repository. Or a Lightning
                checkpoint, for the report that it was picked by.
            name: The name that it was pushed under, or that the callback saved it under.
            revision: A branch, tag or commit of the repository.
            token: By default, that of `hf auth login` or `HF_TOKEN`.

        Raises:
            OSError: If there is no such report, or the Hub cannot be reached.
            ValueError: If the file is damaged or has a newer format, or a checkpoint has no report of its own weights.
        """
        path = Path(source).expanduser()
        prefix = sharing.folder(name)
        if in_checkpoints.is_checkpoint(source):
            return of_checkpoint(source, name)
        if folders.is_url(source):
            file = str(source) if path.suffix == ".json" else f"{str(source).rstrip('/')}/{FILE}"
            content = folders.read_url(file)
        elif path.is_dir() or not (path.is_file() or path.suffix == ".json"):
            with locks.reading(path), locks.reading(path / prefix):
                if path.is_dir() and not (path / prefix / FILE).exists():
                    prefix = ""
                    if not (path / FILE).exists():
                        names = ", ".join(sorted(each.parent.name for each in path.glob(f"cove/*/{FILE}")))
                        found = f"Its reports are named {names}." if names else "Give the folder of a saved report."
                        raise FileNotFoundError(f"{source} holds no {FILE}, and no report named {name}. {found}")
                file, content = f"{FILE} in {source}", _read_pushed(source, prefix, revision, token)
            if prefix:
                return parse_report(content, file)
        else:
            with locks.reading(path.parent):
                file, content = str(source), path.read_bytes()
        if name != sharing.DEFAULT_NAME:
            raise ValueError(f"{source} holds no report named {name}. To read {file}, leave `name` out.")
        return parse_report(content, file)

    def plot(self) -> "Figure":
        """Return a pyplot figure of the TAR, the measured FAR and their spread; without a TAR, of the scores."""
        from matplotlib import pyplot

        from cove_lightning.report.render import plots

        return plots.overview(self, pyplot.figure(figsize=plots.WIDE, layout="constrained"))

    def push_to_hub(
        self,
        repo_id: str,
        *,
        name: str = sharing.DEFAULT_NAME,
        private: bool = True,
        create_pr: bool = False,
        dry_run: bool = False,
        token: str | None = None,
    ) -> remote.Push:
        """Put the report, its plots and its card entries in a model repository, in one commit.

        No embeddings, previews, identity or group names, or local paths are sent.

        Args:
            repo_id: `owner/name`. It is created if it does not exist.
            name: What the card calls data that has no public name. A push replaces the one of the same name, with a
                warning if that was of other data. Give each data set its own to keep several.
            private: Applies to a new repository only.
            create_pr: Open a pull request instead of committing.
            dry_run: Read the repository and return the files, sending nothing.
            token: By default, that of `hf auth login` or `HF_TOKEN`.

        Returns:
            The `files` that were sent, and the `url` of the commit or pull request.

        Raises:
            OSError: If the Hub refuses or cannot be reached.
        """
        return sharing.push({name: self}, repo_id, private=private, create_pr=create_pr, dry_run=dry_run, token=token)

    def _blocks(self) -> list[Block]:
        return summary_blocks(self)


def _read_pushed(source: str | os.PathLike[str], prefix: str, revision: str | None, token: str | None) -> bytes:
    """Read report.json from a folder or a repository. If a repository lacks it, the error lists its reports."""
    reader = fetching.reader(source, revision, token)
    try:
        content: bytes = reader.read(prefix + FILE)
    except OSError as error:
        listed = [] if isinstance(error, ConnectionError) or reader.place["local"] else reader.names()
        names = [path.split("/")[1] for path in listed if PurePosixPath("/", path).match(f"/{OUR_FOLDER}*/{FILE}")]
        if not names or prefix + FILE in listed:
            raise
        raise FileNotFoundError(
            f"{source} holds no report named {prefix.split('/')[1]}. Its reports are named {', '.join(sorted(names))}: "
            "give one as `name`."
        ) from error
    return content


def parse_report(content: bytes, source: object) -> Report:
    """Read a report from JSON. `source` names it in messages."""
    return migrated(files.from_json(content, Report, FORMAT_VERSION, source))


def migrated(report: Report) -> Report:
    """Return a stored report with what its release did not store. Every reader of reports must call this."""
    if report.warning_codes:
        return report
    return replace(report, warning_codes=[_code_of_released(text) for text in report.warnings])


def of_checkpoint(source: str | os.PathLike[str], name: str, *, or_default: bool = False) -> Report:
    """Read the report of a given name from a checkpoint. With `or_default`, fall back on the one that picked it."""
    from cove_lightning.storage.checkpoint_files import read_checkpoint  # it brings torch

    path, asked = Path(source).expanduser(), None if name == sharing.DEFAULT_NAME else name
    checkpoint = read_checkpoint(path)
    kept = in_checkpoints.report_in(checkpoint, path, asked, or_default=or_default)
    report = parse_report(kept.content, f"The report in {path}")
    if not in_checkpoints.is_of_its_weights(checkpoint, kept, report.checkpoint):
        raise ValueError(
            f"The report in {path} is of other weights than the file holds, as when a checkpoint is saved between two "
            "validations. Run `trainer.validate` on it with COVECallback(save_report=True), and use that report."
        )
    if report.picked_checkpoint is None and kept.prefix.startswith("val"):  # releases up to 0.2 did not record it
        report = replace(report, picked_checkpoint=True)
    return replace(report, checkpoint=path.name)


def _code_of_released(warning: str) -> str:
    return next((code.value for words, code in _CODES_OF_RELEASED_WORDS.items() if words in warning), "unknown")


def files_of_report(report: Report, inside: str = "") -> dict[str, bytes]:
    """Return the content of each of a report's files, by its path under `inside`. report.json and the list are last."""
    from cove_lightning.report.render import plots

    pictures = plots.pictures(report)
    blocks = page_blocks(report)
    texts = {
        "report.md": pages.to_markdown(blocks).encode(),
        "report.html": pages.to_html(blocks, pictures).encode(),
    }
    contents = with_list(REPORT.listing, pictures | texts | {FILE: files.to_json(report)})
    return {Path(inside, name).as_posix(): content for name, content in contents.items()}
