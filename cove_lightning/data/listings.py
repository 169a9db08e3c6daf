"""Tables that list samples, or labelled pairs of them."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cove_lightning.core.labels import factorise
from cove_lightning.data import schema
from cove_lightning.data.choices import Choices
from cove_lightning.data.tables import FILE_COLUMNS, Table, read_table, tidy_label

_SAME = dict.fromkeys(("1", "true", "yes", "same"), True) | dict.fromkeys(("0", "false", "no", "different"), False)
_DECIMALS = re.compile(r"(?<=^[01])([.,]0*)?(e\+?0+)?$")


def read_samples(path: Path, choices: Choices) -> schema.Source:
    """A row for each sample: a path or a text, and its identity."""
    table = read_table(
        path, [choices.identity_column], "`identity_column`, or for pairs `pair_columns`", choices.encoding
    )
    usual = [*([choices.modality] if choices.modality else []), *FILE_COLUMNS, "image", "audio", "text"]
    name = table.require(choices.input_column) if choices.input_column else table.find(*usual)
    if name is None:
        raise ValueError(
            f"{path} has no column path, image, audio or text. Name one of {', '.join(table.columns)} as "
            "`input_column`."
        )
    modality, inputs, paths = table.inputs(table.texts(name, required=False), name, choices.modality)
    group = table.require(choices.group_column) if choices.group_column else table.find("group")
    ids = table.labels("sample_id") if table.find("sample_id") else paths
    dataset = schema.make_dataset(
        modality,
        inputs,
        table.labels(choices.identity_column),
        group=table.labels(group) if group else None,
        sample_id=ids,
    )
    columns = {"input": name, "identity": choices.identity_column, "group": group}
    return schema.Source(dataset, {"kind": "table", "columns": columns})


def read_pairs(path: Path, choices: Choices) -> schema.Source:
    """A row for each labelled pair. Samples joined by a chain of matches are one identity."""
    names: Sequence[str] = choices.pair_columns or ()
    if len(names) != 3:
        raise ValueError(
            f"pair_columns names three columns: one sample, the other, and their label. Found {len(names)}."
        )
    table = read_table(path, names, "`pair_columns`", choices.encoding)
    modality, inputs, paths = table.inputs(table.texts(names[0]) + table.texts(names[1]), names[0], choices.modality)
    keys = paths or [tidy_label(str(text)) for text in inputs]
    samples, codes = factorise(keys)
    (left, right), same = codes.reshape(2, -1), _matches(table, names[2])
    graph = coo_array((np.ones(same.sum()), (left[same], right[same])), shape=(len(samples),) * 2)
    component = connected_components(graph, directed=False)[1]

    # Naming each identity by its first sample in sorted order keeps row order out of it.
    label: dict[int, str] = {}
    for sample, joined in sorted(zip(samples, component.tolist(), strict=True)):
        label.setdefault(joined, sample)
    contradictions = np.flatnonzero(~same & (component[left] == component[right]))
    if len(contradictions):
        warnings.warn(
            f"Pairs labelled different but joined by a chain of matches: {len(contradictions):,}, the first on "
            f"{table.places[contradictions[0]]}. Each counts as one identity.",
            stacklevel=2,
        )
    input_of = dict(sorted(zip(keys, inputs, strict=True), key=str))
    identities = [label[joined] for joined in component.tolist()]
    dataset = schema.make_dataset(modality, [input_of[key] for key in samples], identities, sample_id=samples)
    return schema.Source(dataset, {"kind": "pairs", "pairs": len(same), "contradictions": len(contradictions)})


def _matches(table: Table, name: str) -> np.ndarray:
    words = [_DECIMALS.sub("", str(value).strip().casefold()) for value in table.columns[table.require(name)]]
    for word, place in zip(words, table.places, strict=True):
        if word not in _SAME:
            raise ValueError(f"{table.path}, {place}: {name} is {word!r}. Use 1 or 0, true or false, or yes or no.")
    return np.array([_SAME[word] for word in words])
