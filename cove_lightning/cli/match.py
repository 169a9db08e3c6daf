"""`cove match`: first propose pairs and write a sample to review, and then list the matches from the answers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cove_lightning.cli import console, match_files, preparing
from cove_lightning.cli.match_files import JOB_FILES, RESULT_FILES, KeptRows, KeptTable
from cove_lightning.cli.requests import MatchJob, Model, Preparation
from cove_lightning.core import feedback
from cove_lightning.core.launch import is_first_rank
from cove_lightning.core.rows import PROBE, REFERENCE
from cove_lightning.core.warning_classes import warn
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.loaded import Embeddings
from cove_lightning.data.reading import open_source
from cove_lightning.data.source import Source
from cove_lightning.data.tables import table_files, vectors
from cove_lightning.data.tables.answers import Answer, holds_answers, read_answers, true_groups
from cove_lightning.data.tables.match_tables import Catalogue
from cove_lightning.deploy.matching import wording
from cove_lightning.deploy.matching.matching import Matching, commitment_of
from cove_lightning.deploy.matching.tables import require_row_count
from cove_lightning.storage import folders
from cove_lightning.storage.reports import listed, with_list

JOB_LISTING, RESULT_LISTING = ".matching.files", ".matches.files"
TEXT_ENCODER = "trigrams"
NAME_COLUMNS = ("name", "title")
_OF_THE_PROMISE = ("fdr", "confidence", "score", "min_score", "review_size", "seed")


def run(options: MatchJob) -> int:
    """Take the first step if there is data, and the second if there are answers."""
    output = Path(options.output).expanduser()
    if options.answers and options.matches:
        raise ValueError("`matches` replaces the `answers` of a review. Leave one of them out.")
    if options.matches:
        table_files.existing("matches", options.matches)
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
    sources = _sources(options)
    id_columns = options.preparation.reading.id_column
    tables = list(map(KeptTable.of, sources.values(), (id_columns[0], id_columns[-1])))
    if options.matches:
        _true_groups(options, tables)  # so that its faults are found before embedding
    inputs = _inputs(sources, tables, options.preparation)
    if not is_first_rank():
        return False
    promise = {name: value for name in _OF_THE_PROMISE if (value := getattr(options, name)) is not None}
    fixed = commitment_of(Matching(**inputs, **promise))
    if not fixed.proposals:
        raise ValueError(wording.nothing_proposed(fixed))
    if not all(source.columns or source.dataset for source in sources.values()):
        warn("Saved embeddings hold no texts or pictures, so the review shows only their ids and labels.")
    contents = with_list(JOB_LISTING, match_files.job_files(fixed, list(sources.values()), tables))
    _require_no_answers(output)  # embedding may have taken hours
    folders.save(output, contents, lambda place: listed(place, JOB_LISTING))
    console.say("\n".join(wording.summary_of(fixed)))
    if not options.matches:
        console.say(
            f"Open {output / 'review.html'} in a browser, or fill in the column answer of {output / 'review.csv'}. "
            "Both files hold every column of the sampled rows, also the columns that were not compared, so look "
            "before you send them on. Then run cove match again, with the same --output and with the file of answers "
            "as --answers."
        )
    return True


def _sources(options: MatchJob) -> dict[str, Source]:
    reading = options.preparation.reading
    sources = {"probes": _read(str(options.data), replace(reading, id_column=reading.id_column[:1]))}
    if options.references is not None:
        if Path(options.references).expanduser().resolve() == Path(str(options.data)).expanduser().resolve():
            raise ValueError(
                "Every row would match itself. To find the duplicates in one table, leave `references` out."
            )
        encoding = options.reference_encoding or reading.encoding
        own = replace(reading, id_column=reading.id_column[-1:], encoding=encoding, labels=None)
        sources["references"] = _read(options.references, own)
    for source in sources.values():
        require_row_count(f"rows in {source.name}", len(source))
    return sources


def _inputs(sources: dict[str, Source], tables: list[KeptTable], preparation: Preparation) -> dict[str, Any]:
    """The arguments that give `Matching` its tables. Other ranks than the first only help to embed."""
    model = preparation.model
    if model.encoder in (None, TEXT_ENCODER) and all(map(_is_table_of_texts, sources.values())):
        # These embeddings are wide and never cached, so `Matching` makes them a slice at a time.
        encoder = preparing.named_encoder(sources["probes"], replace(model, encoder=TEXT_ENCODER))
        return {role: table.texts for role, table in zip(sources, tables, strict=True)} | {"encoder": encoder}
    preparation = replace(preparation, skip_unreadable=True)
    loaders = preparing.fill_caches(sources, preparation, probes=PROBE, references=REFERENCE)
    return {role: Embeddings(sources[role].embedded_as(load())) for role, load in loaders.items() if is_first_rank()}


def _require_no_answers(output: Path) -> None:
    """Refuse to replace a job that somebody may have begun to answer."""
    if not (output / JOB_LISTING).is_file():
        return
    untouched = listed(output, JOB_LISTING)
    changed = sorted(path for path in output.iterdir() if path.name not in untouched)
    if found := next((path for path in changed if path.name in RESULT_FILES or holds_answers(path)), None):
        raise FileExistsError(
            f"{output} holds a job with answers or results, such as {found.name}, which a new job would make useless. "
            "Give them as `answers`, saved as CSV or xlsx, or move that file, or choose another `output`."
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
    matching = Matching.from_pretrained(output)
    fixed = commitment_of(matching)
    kept = KeptRows.load(output, fixed)
    truth = _true_groups(options, kept.tables) if options.matches else None
    if truth:
        answers = [
            Answer.SAME if each else Answer.DIFFERENT for each in match_files.are_true(truth, matching.to_review)
        ]
    else:
        given = Path(str(options.answers))
        if (output / given).is_file() and not given.expanduser().exists():
            given = output / given
        path = table_files.existing("answers", str(given))
        answers = read_answers(path, kept.labels(len(fixed.sample)), options.preparation.reading.encoding)
    right = np.array([each == Answer.SAME for each in answers])
    found = matching.decide(right)
    summary = match_files.summary(fixed, kept, found, right, truth)
    contents = match_files.result_tables(fixed, kept, found, answers)
    contents |= match_files.page_files(summary, fixed, kept, found, right)
    folders.save(output, with_list(RESULT_LISTING, contents), lambda place: listed(place, RESULT_LISTING))
    console.show(summary)
    console.say(f"Saved {', '.join(name for name in RESULT_FILES if name in contents)} in {output}.")


def _true_groups(options: MatchJob, tables: list[KeptTable]) -> list[np.ndarray]:
    """For each table, a number for each row that its true matches share, from the table of `matches`."""
    catalogues = [Catalogue(Path(each.path), {name: row for row, name in enumerate(each.ids)}) for each in tables]
    choices = replace(options.preparation.reading, match_columns=options.match_columns)
    groups = true_groups(table_files.existing("matches", options.matches), catalogues, choices)
    return np.split(groups, [len(tables[0].ids)])[: len(tables)]
