"""`cove match`: first propose pairs and write a sample to review, and then list the matches from the answers."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cove_lightning.cli import console, match_files, preparing
from cove_lightning.cli.match_files import JOB_FILES, RESULT_FILES, KeptRows
from cove_lightning.cli.requests import MatchJob, Model
from cove_lightning.core import feedback
from cove_lightning.core.launch import is_first_rank
from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.core.warning_classes import warn
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.loaded import Embeddings
from cove_lightning.data.reading import open_source
from cove_lightning.data.source import Source
from cove_lightning.data.tables import table_files, vectors
from cove_lightning.data.tables.answers import Answer, read_answers, true_groups
from cove_lightning.data.tables.match_tables import Catalogue
from cove_lightning.deploy.matching.match_list import MatchList
from cove_lightning.deploy.matching.matching import Matching, commitment_of
from cove_lightning.report.render import pages
from cove_lightning.report.render.elements import Block, Picture, Text
from cove_lightning.storage import folders
from cove_lightning.storage.reports import listed, with_list

JOB_LISTING, RESULT_LISTING = ".matching.files", ".matches.files"
TEXT_ENCODER = "trigrams"
NAME_COLUMNS = ("name", "title")
_OF_THE_PROMISE = ("fdr", "confidence", "review_size", "seed")
_PLOT = Picture(
    "matches.png",
    "The reviewed pairs along the order of the proposals. The list holds the shaded part and all right answers, "
    "without the wrong ones.",
)


def run(options: MatchJob) -> int:
    """Take the first step if there is data, and the second if there are answers."""
    output = Path(options.output).expanduser()
    if options.answers and options.matches:
        raise ValueError("`matches` stands in for the person who gives `answers`. Leave one of them out.")
    if options.data is None or options.answers:
        _require_second_step_alone(options)
    elif not _propose(options, output):
        return 0
    if options.answers or options.matches:
        _decide(options, output)
    return 0


def _require_second_step_alone(options: MatchJob) -> None:
    if not (options.answers or options.matches):
        raise ValueError("Give `data` to propose pairs, or `answers` to list the matches of a job that has them.")
    given = [name for name in ("data", "references", *_OF_THE_PROMISE) if getattr(options, name) is not None]
    given += [name for name, value in vars(options.preparation.model).items() if value != getattr(Model, name)]
    given += ["input_column"] if options.preparation.reading.input_column else []
    if given:
        raise ValueError(
            f"`{given[0]}` was fixed when the pairs were proposed, and choosing it after the answers would break the "
            "promise. Leave it out, or start a new job with a new review."
        )


def _propose(options: MatchJob, output: Path) -> bool:
    """Write a job. It returns False on every rank but the first."""
    _require_no_answers(output)
    folders.require_free(output, JOB_FILES, lambda place: listed(place, JOB_LISTING))
    reading, model = options.preparation.reading, options.preparation.model
    sources = {"probes": _read(str(options.data), replace(reading, id_column=reading.id_column[:1]))}
    if options.references is not None:
        if Path(options.references).expanduser().resolve() == Path(str(options.data)).expanduser().resolve():
            raise ValueError(
                "Every row would match itself. To find the duplicates in one table, leave `references` out."
            )
        encoding = options.reference_encoding or reading.encoding
        own = replace(reading, id_column=reading.id_column[-1:], encoding=encoding, labels=None)
        sources["references"] = _read(options.references, own)
    if model.encoder is None and all(map(_is_table_of_texts, sources.values())):
        model = replace(model, encoder=TEXT_ENCODER)
    preparation = replace(options.preparation, model=model, skip_unreadable=True)
    loaders = preparing.fill_caches(sources, preparation, probes=PROBE, references=REFERENCE)
    if not is_first_rank():
        return False
    promise = {name: value for name in _OF_THE_PROMISE if (value := getattr(options, name)) is not None}
    matching = Matching(*(Embeddings(sources[role].embedded_as(load())) for role, load in loaders.items()), **promise)
    fixed = commitment_of(matching)
    if not fixed.proposals:
        raise ValueError(f"{options.data} has only one row that can be matched, so it has no duplicates.")
    if not all(source.columns or source.dataset for source in sources.values()):
        warn("Saved embeddings hold no texts or pictures, so the review shows only their ids and labels.")
    contents = with_list(JOB_LISTING, match_files.job_files(fixed, list(sources.values())))
    _require_no_answers(output)  # embedding may have taken hours
    folders.save(output, contents, lambda place: listed(place, JOB_LISTING))
    rule = fixed.rule
    console.say(f"Proposed {rule.proposals:,} pairs, and picked {rule.reviewed:,} of them to review.")
    if rule.is_in_reach and rule.reviewed < rule.proposals:
        console.say(
            f"That is enough for an FDR of {rule.fdr:g}, which takes at least {rule.answers_needed():,} answers."
        )
    if not options.matches:
        console.say(
            f"Open {output / 'review.html'} in a browser, or fill in the column answer of {output / 'review.csv'}. "
            "Then run cove match again, with the same --output and with that file of answers as --answers."
        )
    return True


def _require_no_answers(output: Path) -> None:
    """Refuse to replace a job that somebody may have begun to answer."""
    if not (output / JOB_LISTING).is_file():
        return
    untouched = listed(output, JOB_LISTING)
    if others := sorted(
        path.name for path in output.iterdir() if table_files.is_table(path) and path.name not in untouched
    ):
        raise FileExistsError(
            f"{output} holds a job with answers or results, such as {others[0]}, which a new job would make useless. "
            "Give them as `answers`, or choose another `output`."
        )


def _read(name: str, choices: Choices) -> Source:
    path = Path(name).expanduser()
    if choices.input_column is None and table_files.is_table(path):
        known = table_files.first_column(path, (*table_files.INPUT_COLUMNS, *vectors.COLUMNS), choices)
        if not known and (column := table_files.first_column(path, NAME_COLUMNS, choices)):
            feedback.say(f"Matching {name} by its column {column}. To choose others, give `input_column`.")
            choices = replace(choices, input_column=column)
    return open_source(name, choices, Naming.PROBES)


def _is_table_of_texts(source: Source) -> bool:
    return source.description["kind"] == "table" and "text" in source.dataset.column_names


def _decide(options: MatchJob, output: Path) -> None:
    from cove_lightning.report.render import plots

    matching = Matching.from_pretrained(output)
    fixed, reading = commitment_of(matching), options.preparation.reading
    kept, truth = KeptRows.load(output, fixed), None
    if options.answers:
        in_job = output / options.answers
        given = str(in_job) if in_job.is_file() and not Path(options.answers).expanduser().exists() else options.answers
        answers = read_answers(table_files.existing("answers", given), fixed.labels, reading.encoding)
    else:
        catalogues = [
            Catalogue(Path(each.path), {name: row for row, name in enumerate(each.ids)}) for each in kept.tables
        ]
        choices = replace(reading, match_columns=options.match_columns)
        truth = np.split(
            true_groups(table_files.existing("matches", options.matches), catalogues, choices), [fixed.rows[0]]
        )
        truth = truth[: len(fixed.rows)]
        answers = [Answer.SAME if each else Answer.DIFFERENT for each in _are_right(truth, matching.to_review)]
    right = np.array([each == Answer.SAME for each in answers])
    found = matching.decide(right)
    blocks: list[Block] = [Text("Matches", "title"), Text(found.promise, "lead")]
    blocks += [Text(console.as_flags(found.advice), "warning")] if found.advice else []
    blocks += [_against(truth, found)] if truth else []
    plot = {_PLOT.file: plots.review(np.array(fixed.sample), right, found.cut, len(fixed.proposals))}
    contents = match_files.result_tables(fixed, kept, found, answers) | plot
    contents["matches.html"] = pages.to_html([*blocks, _PLOT], plot).encode()
    folders.save(output, with_list(RESULT_LISTING, contents), lambda place: listed(place, RESULT_LISTING))
    console.show(blocks)
    console.say(f"Saved {', '.join(name for name in RESULT_FILES if name in contents)} in {output}.")


def _are_right(truth: list[np.ndarray], pairs: np.ndarray) -> np.ndarray:
    """Whether each pair is a true match, from each table's true groups."""
    return np.asarray(truth[0][pairs[:, 0]] == truth[-1][pairs[:, 1]])


def _against(truth: list[np.ndarray], found: MatchList) -> Text:
    """How the list does against a table that knows every match."""
    right = _are_right(truth, found.pairs)
    links = sum(map(len, truth)) - len(np.unique(np.concatenate(truth)))
    return Text(
        f"The table of matches stood in for the review. By it, the list has {right.sum():,} of the {links:,} pairs "
        f"that would join all true matches, and {(~right).sum():,} wrong ones."
    )
