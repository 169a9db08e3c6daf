"""`Comparison`: the outcome of `compare`, or a ranking of reports that were made separately."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

from cove_lightning.core.options import as_list
from cove_lightning.hub import remote
from cove_lightning.hub.drafts import Draft
from cove_lightning.report import gaps, sharing
from cove_lightning.report.figures import COVERAGE, leading_row
from cove_lightning.report.gaps import Difference, Gate, SearchDifference
from cove_lightning.report.in_checkpoints import is_checkpoint
from cove_lightning.report.records import Code
from cove_lightning.report.render import headline, metric_section, mistakes, pages, search_section, terminal
from cove_lightning.report.render.elements import MISSING, Block, Links, Picture, TableBlock, Text, odds_text
from cove_lightning.report.render.mistakes import DET
from cove_lightning.report.report import FORMAT_VERSION, Report, migrated, of_checkpoint
from cove_lightning.storage import files, folders, locks
from cove_lightning.storage.reports import COMPARISON, COMPARISON_PLOT, Layout, with_list

FILE = "comparison.json"
FEW_IDENTITIES = 100
_BEST = "best"
_TAR_CAPTION = (
    "Each TAR with its own 95% interval for new identities. All were tested on the same identities, so a gap can be "
    "clear even where these overlap: the table says which gaps are."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(terminal.Printable):
    """The reports of several contenders, such as encoders or scores, and the differences between them.

    `compare` returns one, `Comparison.of_reports` builds one from saved reports, and `Comparison.load` reads one.

    Attributes:
        format_version: The version of the stored format.
        coverage: The confidence level of each interval, taken alone.
        differences: The difference in TAR between every two contenders at each FAR, with its interval.
        search_differences: The difference in DIR between every two contenders at each FPIR, with its interval.
        gate: Whether every contender keeps up with the baseline, or None if no `baseline` was given.
        paired: Whether the contenders were run on the same draws. Otherwise the intervals are usually wider.
        left_out: The reason why each report that `of_reports` left out could not be compared, by name.
        reports: Each contender's report, by name.
    """

    format_version: int = 1
    coverage: float
    differences: list[Difference]
    search_differences: list[SearchDifference] = field(default_factory=list)
    gate: Gate | None = None
    paired: bool = True
    left_out: dict[str, str] = field(default_factory=dict)
    reports: dict[str, Report]

    @classmethod
    def of_reports(
        cls, reports: Mapping[str, Any] | Sequence[Any], *, name: str = sharing.DEFAULT_NAME
    ) -> "Comparison":
        """Rank reports that were made separately.

        Args:
            reports: Folders, checkpoints or Hub repositories; or a mapping from names to those or to `Report`s.
            name: The name that the reports were pushed under. A saved report needs none. A checkpoint with no report
                of that name gives the report by which it was picked.

        Returns:
            A comparison of the largest set of reports with the same data and protocol. `left_out` names the others.

        Raises:
            ValueError: If no two of the reports can be compared.
        """
        sources = reports if isinstance(reports, Mapping) else {os.fspath(each): each for each in as_list(reports)}
        loaded, left_out = {}, {}
        for key, source in sources.items():
            try:
                loaded[key] = _report_of(source, name)
            except (OSError, ValueError) as error:
                left_out[key] = f"its report cannot be read. {error}".removesuffix(".")
        left_out |= gaps.reasons_to_leave_out(loaded)
        kept = {key: report for key, report in loaded.items() if key not in left_out}
        if len(kept) < 2:
            reasons = "".join(f" {_left_out(key, reason)}" for key, reason in left_out.items())
            raise ValueError(f"A ranking needs two reports of the same labels and protocol.{reasons}")
        return cls(
            format_version=max(report.format_version for report in kept.values()),
            coverage=COVERAGE,
            differences=list(gaps.unpaired_differences(kept)),
            paired=False,
            left_out=left_out,
            reports=kept,
        )

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Comparison":
        """Read a saved comparison.

        Args:
            folder: The folder that `save` wrote.

        Raises:
            ValueError: If the comparison is damaged, or its format is too new.
        """
        path = Path(folder).expanduser() / FILE
        with locks.reading(path.parent):
            stored = files.from_json(path.read_bytes(), cls, FORMAT_VERSION, path)
        return replace(stored, reports={name: migrated(report) for name, report in stored.reports.items()})

    def ranking(self, far: float) -> list[str]:
        """Return the contenders' names, from the highest TAR down.

        Args:
            far: The FAR at which to rank them.

        Raises:
            ValueError: If that FAR was not compared.
        """
        return sorted(self.reports, key=lambda name: -(self.reports[name].result(far).tar or 0))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the comparison as JSON, which holds every report, and as Markdown, HTML, CSV and a plot.

        Args:
            folder: The folder to write to. It is created if it does not exist.

        Returns:
            The folder.
        """
        layout = Layout(COMPARISON)
        return folders.save(
            folder, with_list(COMPARISON.listing, files_of_comparison(self)), layout.earlier, layout.unsure
        )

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
        """Put the ranking on a repository's card as a leaderboard, with the comparison's files, in one commit.

        No embeddings, previews, identity or group names, or local paths are sent. A contender that is named by a
        local path is shown by the path's last part.

        Args:
            repo_id: `owner/name`. The repository is created if it does not exist.
            name: What the card calls data that has no public name. A push replaces the leaderboard of the same name,
                with a warning if that came from other data.
            private: Whether a new repository is private. An existing one stays as it is.
            create_pr: Open a pull request instead of committing.
            dry_run: Read the repository and return the files, sending nothing.
            token: The Hub token. By default, that of `hf auth login` or `HF_TOKEN`.

        Returns:
            The `files` that were sent, and the `url` of the commit or pull request.

        Raises:
            OSError: If the Hub refuses or cannot be reached.
        """
        from cove_lightning.hub import card, client

        public, place = self._public(), sharing.folder(name).replace("/", "/comparisons/", 1)
        contents = {
            place + file: each for file, each in files_of_comparison(public).items() if file != "comparison.html"
        }
        first = next(iter(public.reports.values()))
        heading = Text(f"COVE leaderboard on {sharing.data_name(first, name)}", "heading")
        section = pages.to_markdown([heading, *public._answer(), *public._tables()])

        def add(draft: Draft) -> None:
            if replaced := draft.read(place + FILE):
                sharing.warn_of_other_data(first, name, repo_id, replaced)
            draft.replace([place + file for file in COMPARISON.names], contents)
            link = f"[The full comparison]({draft.url}/blob/main/{place}comparison.md)"
            draft.card = card.with_section(draft.card, f"comparison:{name}", f"{section}\n{link}")

        message = f"Rank {len(self.reports)} contenders by TAR at a guaranteed FAR ({name})"
        return client.push(repo_id, [add], message, private=private, create_pr=create_pr, dry_run=dry_run, token=token)

    def _public(self) -> "Comparison":
        """Return a copy with nothing that names the user's identities or files."""
        names = {name: sharing.without_folders(name) for name in self.reports}
        if len(set(names.values())) < len(names):
            names = {name: f"{number}. {short}" for number, (name, short) in enumerate(names.items(), 1)}

        def renamed(gaps: Sequence[Any]) -> list[Any]:
            return [replace(each, better=names[each.better], worse=names[each.worse]) for each in gaps]

        return replace(
            self,
            differences=renamed(self.differences),
            search_differences=renamed(self.search_differences),
            gate=None,
            left_out={},
            reports={names[name]: sharing.public(report) for name, report in self.reports.items()},
        )

    def _tables(self) -> list[Block]:
        reports = self.reports.items()
        tars = {each.far: {name: own.result(each.far).tar for name, own in reports} for each in self.differences}
        dirs = {
            each.fpir: {name: own.search(each.fpir).dir for name, own in reports} for each in self.search_differences
        }
        tables: list[Block] = [self._table("FAR", "TAR", tars, self.differences)] if tars else []
        if dirs:
            tables.append(self._table("FPIR", "DIR", dirs, self.search_differences))
        return tables

    def _blocks(self, of_the_page: Sequence[Block] = ()) -> list[Block]:
        tables, first = self._tables(), next(iter(self.reports.values()))
        size, data = f"{first.settings.num_calibration:,} identities", (first.data or {}).get("name")
        how = (
            f"All share the same {first.settings.draws:,} draws, each a calibration set of {size}. Each interval "
            "counts the draws and the sampling of identities, and is not widened for the other comparisons."
            if self.paired
            else f"The reports were made separately, on the same labels and with calibration sets of {size}. Each "
            "interval treats their errors as independent, so it is usually wider than in one comparison of them all."
        )
        method = (
            f"The TAR is the share of true matches that COVE accepts, and the FAR that of impostor pairs. {how} A gap "
            "is in percentage points, and is clear if its interval excludes zero. Identities that choose an encoder "
            "must not calibrate its verifier."
        )
        if first.counts.trial_identities < FEW_IDENTITIES:
            method += f" With fewer than {FEW_IDENTITIES} identities the intervals are rough, and may be too narrow."
        notes = dict.fromkeys(note for report in self.reports.values() for note in report.notes)
        return [
            Text("COVE comparison" + (f" on {data}" if data else ""), "title"),
            *self._answer(),
            *(Text(text, "warning") for text in first.data_warnings),
            *(Text(_left_out(name, reason), "warning") for name, reason in self.left_out.items()),
            *tables,
            *([Text(method, "note")] if tables else []),
            *([] if self.gate is None else _gate_blocks(self.gate, self.coverage)),
            *of_the_page,
            *metric_section.metric_blocks(self.reports),
            *(Text(note, "note") for note in notes),
        ]

    def _answer(self) -> list[Block]:
        """Return the opening blocks: who leads, and for which contenders these identities are not a fair test."""
        picked = [
            Text(f"These identities picked the checkpoint of {name}, so its figures may be optimistic.")
            for name, report in self.reports.items()
            if report.picked_checkpoint
        ]
        warnings = [
            Text(f"For {name}: {text}", "warning") for name, report in self.reports.items() for text in report.warnings
        ]
        unchecked = [] if self.paired else gaps.without_inputs(self.reports)
        note = f"Only the labels were checked for {', '.join(unchecked)}: their reports have no hash of the inputs."
        notes = [Text(note, "note")] if unchecked else []
        return [Text(self._lead(next(iter(self.reports.values()))), "lead"), *warnings, *picked, *notes]

    def _lead(self, first: Report) -> str:
        row = leading_row(first.results)
        gaps = [each for each in self.differences if row and each.far == row.far] or self.differences
        if not gaps:
            return "No false-accept rate can be promised on this data, so no guaranteed TAR is compared."
        far = gaps[0].far
        best, second, *_ = self.ranking(far)
        gap = next(each for each in gaps if {each.better, each.worse} == {best, second})
        high, low = (headline.share_text(self.reports[name].result(far).tar) for name in (best, second))
        verdict = "is clear" if gap.low is not None and gap.low > 0 else "may be chance"
        ending = f"That gap {verdict}." if gap.difference else "They are tied."
        asked = f"Asked for a false-accept rate of {odds_text(far)}"
        accepts = f"{asked}, COVE accepts {high} of true matches with {best}, and {low} with {second}."
        measured = [
            f"{headline.measured_text(report.result(far).measured_far or 0)} with {name}"
            for name, report in self.reports.items()
            if headline.ran_over(report, report.result(far))
        ]
        over = f" On the test identities it exceeded that rate, at {' and '.join(measured)}." if measured else ""
        if self._mark("FAR", far, best) != _BEST:
            ending = "No winner is named: the leader exceeded that rate, or these identities trained or chose it."
        return f"{accepts}{over} {ending}"

    def _mark(self, asked: str, rate: float, name: str) -> str:
        """Return the table's label for the leader at a FAR or an FPIR: "best", or why it is not called that."""
        report = self.reports[name]
        if asked == "FAR":
            ran_over = headline.ran_over(report, report.result(rate))
        else:
            ran_over = search_section.ran_over(report, report.search(rate))
        if ran_over:
            return f"over the {asked}"
        return "trained on these" if Code.OVERLAP in report.warning_codes else _BEST

    def _table(
        self,
        asked: str,
        figure: str,
        rates: Mapping[float, Mapping[str, float | None]],
        differences: Sequence[Difference | SearchDifference],
    ) -> TableBlock:
        """Return the table of the contenders at each FAR or FPIR, from the best down."""
        gaps = {astuple(each)[:3]: each for each in differences}  # by the rate, the better and the worse
        rows = []
        for at, own in rates.items():
            best, *_ = ranking = sorted(own, key=lambda name: -(own[name] or 0))
            for name in ranking:
                behind = (self._mark(asked, at, best), "", "") if name == best else _gap(gaps[at, best, name])
                rows.append([odds_text(at), name, headline.share_text(own[name]), *behind])
        return TableBlock(
            [asked, "name", figure, "points behind", f"{self.coverage:.0%} interval", "clear"], rows, labels=2
        )


def _report_of(source: Any, name: str) -> Report:
    if isinstance(source, Report):
        return source
    if is_checkpoint(source):
        return of_checkpoint(source, name, or_default=True)
    path = Path(source).expanduser()
    is_one_report = path.is_file() or (path.is_dir() and not (path / "cove").is_dir())
    return Report.load(source) if is_one_report else Report.load(source, name=name)


def _left_out(name: str, reason: str) -> str:
    return f"{name} cannot be compared: {reason}."


def _gate_blocks(gate: Gate, coverage: float) -> list[Block]:
    bar = f"a gain in TAR of {-100 * gate.max_drop:zg} points over {gate.baseline}"
    verdict = {
        True: f"The gate is passed: no contender's interval reaches below {bar}.",
        False: f"The gate is failed: some contender's interval reaches below {bar}.",
        None: "The gate cannot be judged: every FAR must be reachable and not exceeded, with at least two draws.",
    }[gate.passed]
    rows = [
        [
            odds_text(check.far),
            check.name,
            MISSING if check.difference is None else f"{100 * check.difference:+z.2f}",
            MISSING if check.low is None else _in_points(check.low, check.high, "+"),
            {True: "yes", False: "no", None: MISSING}[check.passed],
        ]
        for check in gate.checks
    ]
    return [
        Text(verdict, "lead"),
        TableBlock(["FAR", "name", "points gained", f"{coverage:.0%} interval", "passes"], rows, labels=2),
        Text("The gate chooses the encoder by these identities, so they must not calibrate its verifier.", "note"),
    ]


def _gap(each: Difference | SearchDifference) -> tuple[str, str, str]:
    behind = f"{100 * each.difference:.2f}"
    if each.low is None:
        return behind, "needs two draws", ""
    return behind, _in_points(each.low, each.high), "yes" if each.low > 0 else "no"


def _in_points(low: float, high: float | None, sign: str = "") -> str:
    assert high is not None
    return f"{100 * low:{sign}z.2f} to {100 * high:{sign}z.2f}"


def files_of_comparison(comparison: Comparison, places: Mapping[str, str] | None = None) -> dict[str, bytes]:
    """Return the contents of a comparison's files by name, without the file that lists them.

    Args:
        places: The sub-folder that holds each contender's report, if those are saved too. The pages link to them.
    """
    from cove_lightning.report.render import plots

    reports = comparison.reports
    key = "; ".join(f"{index}. {name}" for index, name in enumerate(reports, 1))
    shown = []
    if comparison.differences or all(DET in mistakes.pictures_of(report) for report in reports.values()):
        shown = [Picture(COMPARISON_PLOT, f"{_TAR_CAPTION if comparison.differences else DET.caption} Shown: {key}.")]

    def blocks(page: str) -> list[Block]:
        links = (
            [Links("Each one's report", {name: f"{place}/{page}" for name, place in places.items()})] if places else []
        )
        return comparison._blocks([*links, *shown])

    pictures = {each.file: plots.contenders(reports) for each in shown}
    rows = [list(vars(difference).values()) for difference in comparison.differences]
    return pictures | {
        "comparison.md": pages.to_markdown(blocks("report.md")).encode(),
        "comparison.html": pages.to_html(blocks("report.html"), pictures).encode(),
        "comparison.csv": pages.to_csv(list(Difference.__annotations__), rows),
        FILE: files.to_json(asdict(comparison)),
    }
