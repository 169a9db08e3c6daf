"""Tables that list samples, or labelled pairs of them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cove_lightning.core.chains import label_components
from cove_lightning.core.labels import factorise, tidy_label
from cove_lightning.core.rows import HEADERS
from cove_lightning.core.warning_classes import InputWarning, warn
from cove_lightning.data import schema
from cove_lightning.data.choices import Choices, Naming
from cove_lightning.data.schema import modality_of_file
from cove_lightning.data.source import Source
from cove_lightning.data.tables import file_parts, table_files, vectors
from cove_lightning.data.tables.headers import column_key
from cove_lightning.data.tables.table_files import (
    FILE_COLUMNS,
    INPUT_COLUMNS,
    Table,
    first_column,
    identity_column,
    read_table,
    tidy_path,
)

_FILE_NAMES = (*FILE_COLUMNS, "image", "audio")
_SAME = dict.fromkeys(("1", "true", "yes", "same"), True) | dict.fromkeys(("0", "false", "no", "different"), False)
_DECIMALS = re.compile(r"(?<=^[01])([.,]0*)?(e\+?0+)?$")


@dataclass(frozen=True)
class ListedInputs:
    """A table's inputs, the keys of the columns that they came from, and their paths if they are files."""

    modality: str
    inputs: Sequence[str | None]
    columns: list[str]
    paths: list[str] | None = None


@dataclass(frozen=True)
class Chains:
    """Each sample's identity, by name and by number, and how many pairs labelled different share one."""

    identities: list[str]
    numbers: np.ndarray
    contradictions: int
    cautions: list[str]


def read_rows(path: Path, choices: Choices, naming: Naming, embedded: bool | None) -> Source:
    """A table with a row for each sample: a path, a text or, unless `embedded` is False, an embedding."""
    labelled = naming is Naming.IDENTITIES
    mark = identity_column(path, choices) if labelled else _column_that_marks(path, choices)
    needed = [mark or choices.identity_column]
    keep = table_files.columns_to_keep(choices, naming)
    if embedded or (embedded is None and vectors.holds_vectors(path, choices, needed)):
        matrix, table = vectors.read_vector_table(path, choices, needed, keep, allow_empty=naming is Naming.PROBES)
        return table_files.described(Source(None, {"kind": "embeddings"}, embeddings=matrix), table, choices, naming)
    named_by = "`identity_column`, or for pairs `pair_columns`" if labelled else "`input_column`"
    names = choices.input_column or ()
    table = read_table(path, needed, named_by, choices.encoding, keep=keep and [*(names or INPUT_COLUMNS), *keep])
    # Two catalogues seldom name their columns alike, so one may lack some of those that are to be joined.
    absent = [] if labelled else [name for name in names if not table.find(name)]
    found = samples_of(table, [name for name in names if name not in absent], choices)
    if absent:
        warn(f"{path} has no column {' or '.join(absent)}, so only the others are read.", InputWarning)
    source = table_files.described(Source(), table, choices, naming, found.paths)
    labels = {HEADERS[name]: column for name, column in source.labels.items()} if labelled else {}
    dataset = schema.make_dataset(found.modality, found.inputs, labels.pop("identity", None), **labels)
    keys = {header: key for header, key in table.label_keys(choices).items() if header != "sample_id"}
    columns = {"input": schema.one_or_all(found.columns), "identity": None, "group": None} | keys
    description = {"kind": "table", "columns": columns | ({"identity": needed[0]} if labelled else {})}
    return replace(source, dataset=dataset, description=description)


def _column_that_marks(path: Path, choices: Choices) -> str:
    """A column by which the header of a table without identities is found."""
    if mark := first_column(path, choices.input_column or (*INPUT_COLUMNS, *vectors.COLUMNS), choices):
        return mark
    table = read_table(path, choices.input_column or (), "`input_column`", choices.encoding, keep=())
    raise ValueError(
        f"{path} has no column path, image, audio, text or embedding. Name one of {', '.join(table.names)} as "
        "`input_column`."
    )


def samples_of(table: Table, names: Sequence[str] | None, choices: Choices) -> ListedInputs:
    """The inputs in the named columns, or else in the one that is called so."""
    keys = list(dict.fromkeys(map(table.require, names))) if names else [_input_column(table, choices)]
    columns = [_cells(table, key, required=False) for key in keys]
    if keys[1:]:
        for key, cells in zip(keys, columns, strict=True):
            listed = sum(modality_of_file(cell) is not None for cell in cells)
            if choices.modality not in (None, "text") or key in _FILE_NAMES or 2 * listed > len(cells):
                raise schema.not_joinable(table.path, key)
        return ListedInputs("text", schema.joined_texts(columns), keys)
    modality, are_files = _meaning(table, keys[0], columns[0], choices.modality)
    paths = list(map(tidy_path, columns[0])) if are_files else None
    if paths:
        file_parts.require_whole_files(table.path, table.columns, [paths], choices)
    return ListedInputs(modality, columns[0] if paths is None else _from_files(table, modality, paths), keys, paths)


def _input_column(table: Table, choices: Choices) -> str:
    name = table.find(*([choices.modality] if choices.modality else []), *INPUT_COLUMNS)
    embedded = [key for key in vectors.COLUMNS if key in table.names]
    if name is None and embedded:
        raise vectors.not_samples(table.path, embedded[0])
    if name is None:
        raise ValueError(
            f"{table.path} has no column path, image, audio or text. Name one of {', '.join(table.names)} as "
            "`input_column`."
        )
    taken = {name, *map(column_key, choices.label_column_names)}
    others = [key for key in (*INPUT_COLUMNS, *embedded) if key in table.names and key not in taken]
    # A modality that is given settles the choice, unless it leaves several columns of paths.
    if others := [key for key in others if choices.modality is None or {name, key} <= set(FILE_COLUMNS)]:
        warn(
            f"{table.path} has the columns {name} and {' and '.join(others)}, and only {name} is read. Choose one as "
            "`input_column`.",
            InputWarning,
        )
    return name


def _cells(table: Table, name: str, *, required: bool) -> list[str]:
    if vectors.are_vectors(table.columns[table.require(name)]):
        raise vectors.not_samples(table.path, name)
    return table.texts(name, required=required)


def _meaning(table: Table, name: str, cells: Sequence[str], modality: str | None) -> tuple[str, bool]:
    """The modality of some cells, and whether they are files: so if their column is called so, or most end so."""
    kinds = Counter(map(modality_of_file, cells))
    commonest = max(("image", "audio", "text"), key=lambda kind: kinds[kind])
    mostly_files = 2 * kinds[commonest] > len(cells)
    key = column_key(name)
    if key in ("image", "audio", "text"):
        modality = modality or key
    elif mostly_files or (key in FILE_COLUMNS and kinds[commonest]):
        modality = modality or commonest
    if modality is None and key in FILE_COLUMNS:
        raise ValueError(f"The suffixes in {name} of {table.path} do not say what the files hold. Give `modality`.")
    if modality == "text" != commonest and mostly_files and key != "text":
        raise ValueError(f"{name} of {table.path} lists {commonest} files, but text is wanted here.")
    if modality in (None, "text") and key not in FILE_COLUMNS and not (mostly_files and commonest == "text"):
        if all(cell.isdigit() for cell in cells):
            warn(f"{name} of {table.path} holds only numbers, which are embedded as texts.", InputWarning)
        return "text", False
    return str(modality), True


def _from_files(table: Table, modality: str, paths: Sequence[str]) -> list[str | None]:
    folder = table.path.parent.resolve()
    return schema.from_files(modality, (folder / path for path in paths))


def read_pairs(path: Path, choices: Choices) -> Source:
    """A row for each labelled pair. Samples joined by a chain of matches are one identity."""
    names: Sequence[str] = choices.pair_columns or ()
    if len(names) != 3 or len(set(map(column_key, names))) != 3:
        raise ValueError(
            f"`pair_columns` names three columns: one sample, the other, and their label. Found {list(names)}."
        )
    table = read_table(path, names, "`pair_columns`", choices.encoding, keep=())
    cells = _cells(table, names[0], required=True) + _cells(table, names[1], required=True)
    modality, are_files = _meaning(table, names[0], cells, choices.modality)
    # Each sample is tidied and read once, however many pairs it stands in.
    spellings, spelling_of_cell = factorise(cells)
    keys = list(map(tidy_path if are_files else tidy_label, spellings))
    samples, sample_of_spelling = factorise(keys)
    (left, right), same = sample_of_spelling[spelling_of_cell].reshape(2, -1), match_labels(table, names[2])
    if are_files:
        file_parts.require_whole_files(path, table.columns, [left, right], choices)
    chains = chain_matches(table, samples, left, right, same, named_by=min)
    count, one, other = int(chains.numbers.max()) + 1, chains.numbers[left], chains.numbers[right]
    told_apart = len(np.unique((np.minimum(one, other) * count + np.maximum(one, other))[one != other]))
    cautions = list(chains.cautions)
    if assumed := count * (count - 1) // 2 - told_apart:
        cautions.append(
            f"The matches in {path} chain its samples into {count:,} identities, which may not be distinct: no row "
            f"tells {assumed:,} of their {assumed + told_apart:,} pairs apart. The guarantee holds only if they are. "
            "If you know who each sample is, give a table with an identity column."
        )
    spelling_of = dict(sorted(zip(keys, spellings, strict=True), key=str))
    inputs = _from_files(table, modality, samples) if are_files else [spelling_of[key] for key in samples]
    dataset = schema.make_dataset(modality, inputs, chains.identities, sample_id=samples)
    counts = {"pairs": len(same), "contradictions": chains.contradictions, "assumed_distinct": int(assumed)}
    return Source(dataset, {"kind": "pairs", **counts}, cautions=cautions)


def chain_matches(
    table: Table,
    samples: Sequence[str],
    left: np.ndarray,
    right: np.ndarray,
    same: np.ndarray,
    named_by: Callable[[str, str], str],
) -> Chains:
    """The connected components of the matches. Naming each by its least or greatest sample keeps row order out."""
    numbers = label_components(left[same], right[same], len(samples))
    names: dict[int, str] = {}
    for sample, number in zip(samples, numbers.tolist(), strict=True):
        names[number] = named_by(names.get(number, sample), sample)
    contradictions = np.flatnonzero(~same & (numbers[left] == numbers[right]))
    cautions = []
    if len(contradictions):
        cautions.append(
            f"Pairs labelled different but joined by a chain of matches: {len(contradictions):,}, the first on "
            f"{table.places[contradictions[0]]}. Each counts as one identity."
        )
    return Chains([names[number] for number in numbers.tolist()], numbers, len(contradictions), cautions)


def plain_word(cell: str) -> str:
    """A cell in lower case, with 1.0 and 0.0 as 1 and 0."""
    return _DECIMALS.sub("", tidy_label(cell).casefold())


def are_match_labels(table: Table, name: str) -> bool:
    """Whether every cell of a column says yes or no."""
    return all(plain_word(cell) in _SAME for cell in set(map(str, table.columns[name])))


def match_labels(table: Table, name: str) -> np.ndarray:
    """Whether each row is a match."""
    written, codes = factorise(map(str, table.columns[table.require(name)]))
    words = list(map(plain_word, written))
    for code, word in enumerate(words):
        if word not in _SAME:
            raise table.fault(
                int(np.argmax(codes == code)), name, f"{word!r}. Use 1 or 0, true or false, or yes or no."
            )
    return np.array([_SAME[word] for word in words])[codes]
