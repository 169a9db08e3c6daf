"""The pairs that `cove verify` is asked about, from its arguments or from a table."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cove_lightning.cli.requests import Verifying
from cove_lightning.data.suffixes import modality_of_file
from cove_lightning.data.tables import table_files
from cove_lightning.deploy.verifier.verifier import Verifier
from cove_lightning.storage import files


@dataclass(frozen=True)
class AskedPairs:
    """Some pairs as they were written.

    Attributes:
        samples: A column of probes, and then one of references or one for each sample of a template.
        groups: The groups of the probes and of the references, if the verifier needs them.
        folder: What paths are relative to.
    """

    samples: list[list[str]]
    groups: list[list[str]]
    other_columns: dict[str, list[Any]]
    folder: Path


def read_asked(verifier: Verifier, request: Verifying) -> AskedPairs:
    """The pairs of the table, or the one pair of the arguments."""
    return _read_table(verifier, request) if request.pairs else _read_samples(verifier, request)


def _read_samples(verifier: Verifier, request: Verifying) -> AskedPairs:
    samples, size = request.samples or (), verifier.template_size or 1
    if len(samples) != 1 + size:
        wanted = f"the {size} samples of a template" if size > 1 else "a reference"
        raise ValueError(f"Give a probe and {wanted}, each quoted. Found the samples {list(samples)!r:.200}.")
    if not all(name.strip() for name in samples):
        raise ValueError("The probe or the reference is empty.")
    if verifier.groups and not request.groups:
        raise ValueError(
            "This verifier was calibrated for each group. Give the probe's and the reference's as `groups`."
        )
    groups = request.groups if verifier.groups else None
    return AskedPairs([[name] for name in samples], [[name] for name in groups or ()], {}, Path())


def _read_table(verifier: Verifier, request: Verifying) -> AskedPairs:
    from cove_lightning.data.tables.table_files import read_table

    path, (probe, reference) = Path(str(request.pairs)).expanduser(), request.pair_columns
    table = read_table(path, request.pair_columns, "`pair_columns`", request.encoding)
    more = (f"{reference}_{index}" for index in range(2, (verifier.template_size or 1) + 1))
    own = list(map(table.require, (probe, reference, *more)))
    if len(set(own)) < len(own):
        raise ValueError(f"`pair_columns` names {own[0]} twice, so each sample would meet itself. Name two columns.")
    groups = []
    if verifier.groups and request.groups:
        groups = [[name] * len(table.places) for name in request.groups]
    elif verifier.groups:
        groups = [table.texts(f"{name}_group") for name in request.pair_columns]
    others = {name: values for name, values in table.columns.items() if name not in own}
    # An empty text rejects only its own pair, but an empty cell names no file.
    has_texts = (verifier.encoder or {}).get("modality") == "text" and not request.text_files
    return AskedPairs([table.texts(name, required=not has_texts) for name in own], groups, others, table.path.parent)


def inputs_of(asked: AskedPairs, request: Verifying, modality: str, output: Path | None) -> list[Any]:
    """The samples as the encoder takes them, column after column. `output` must be none of their files."""
    from cove_lightning.data.tables.table_files import tidy_path

    names, folder = [name for column in asked.samples for name in column], asked.folder
    if modality == "text" and not request.text_files:
        texts = [name.strip() for name in names]
        for pair in (texts[row :: len(asked.samples[0])] for row in range(len(asked.samples[0]))):
            _refuse_file_names(pair, folder)
        return texts
    paths = {name: folder / (tidy_path(name) if request.pairs else name) for name in dict.fromkeys(names)}
    if output:
        files.require_file(output, paths.values())
    if modality != "text":
        return [paths[name] for name in names]
    contents, faults = {}, []
    for name, path in paths.items():
        try:
            contents[name] = _read_text(path)
        except ValueError as error:
            faults.append(str(error))
    if faults:
        raise ValueError(table_files.summary("Unreadable samples", faults))
    return [contents[name] for name in names]


def _refuse_file_names(pair: list[str], folder: Path) -> None:
    """File names in one folder differ by a few letters, so a verifier of texts would accept them."""
    paths = [text.strip("\"'").replace("\\", "/") for text in pair]
    for text, path in zip(pair, paths, strict=True):
        # A sentence may end with a file's name, so one with spaces counts only if its partners do too.
        has_suffix = all(map(modality_of_file, paths if " " in path else [path]))
        if has_suffix or os.path.isfile(folder / path) or os.path.isfile(path):  # noqa: PTH113 (Path raises on long texts)
            raise ValueError(
                f"{text!r:.200} names a file, but this verifier compares texts and would compare the name itself. To "
                "compare what the files hold, set `text_files=True`. If the name is the text, put it in a file too."
            )


def _read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check its name.") from None
    if "\0" in text:  # UTF-16 without a byte-order mark decodes, with a zero beside each letter
        raise ValueError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8.")
    if not text:
        raise ValueError(f"Cannot read {path}: it is empty. Fill it in, or leave its pairs out.")
    return text
