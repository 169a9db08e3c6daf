"""Deciding pairs of files or texts with a saved verifier and the encoder that it records."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cove_lightning.core.rules import Cove
from cove_lightning.data import row_lists
from cove_lightning.report.render.pages import with_columns
from cove_lightning.verifier import evidence
from cove_lightning.verifier.verifier import Verifier
from cove_lightning.workflows import file_names
from cove_lightning.workflows.pair_inputs import PairInputs
from cove_lightning.workflows.recorded import recorded_encoder
from cove_lightning.workflows.requests import Verifying

CHUNK_VALUES = 1 << 21
OVER_CAP = "the two resemble too many calibration identities"


@dataclass(frozen=True)
class _Asked:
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


def rule_of(verifier: Verifier, request: Verifying) -> Cove:
    """The rule that is asked for, or else the stored one."""
    return verifier._rule(request.far, request.confidence, request.rule, request.probe_in_calibration)


def decide(verifier: Verifier, request: Verifying, output: Path | None = None) -> dict[str, list[Any]]:
    """The columns of a table of decisions, followed by the other columns of the user's own table.

    `output` is where the caller will write them, which must be none of the inputs.
    """
    rule, cells = rule_of(verifier, request), verifier._cells
    asked = _read_table(verifier, request) if request.pairs else _read_samples(verifier, request)
    pairs: list[Any] = list(dict.fromkeys(zip(*asked.groups, strict=True))) or [None]
    if all(reasons := [cells.unreachable(rule, pair) for pair in pairs]):
        raise ValueError(reasons[0])
    verifier._warn_of_unreachable(rule, pairs)
    names = [name for column in asked.samples for name in column]
    sources = _sources(request, names, asked.folder, str((verifier.encoder or {}).get("modality")), output)
    encoder, count = recorded_encoder(verifier.encoder, request), len(asked.samples[0])
    inputs = PairInputs(encoder, [sources[at : at + count] for at in range(0, len(sources), count)], request.batch_size)

    references = [" + ".join(each) for each in zip(*asked.samples[1:], strict=True)]
    columns: dict[str, list[Any]] = {"probe": asked.samples[0], "reference": references}
    # Only a chunk of the pairs has its own copy of the embeddings at any time.
    step = max(1, CHUNK_VALUES // verifier.width // len(asked.samples))
    for chunk in (slice(start, start + step) for start in range(0, count, step)):
        probes, *others = inputs.embeddings[inputs.rows[:, chunk]]
        pooled = verifier.template(torch.stack(others, dim=1)) if verifier.template_size else others[0]
        trials = verifier._trials(probes, pooled, [column[chunk] for column in asked.groups] or None)
        for name, values in _decided(evidence.gather(cells, trials, rule), inputs.objections(chunk)).items():
            columns.setdefault(name, []).extend(values)
    return with_columns(columns, asked.other_columns)


def _decided(found: Any, objections: list[str]) -> dict[str, list[Any]]:
    accepted, over_cap = (zip(each.tolist(), objections, strict=True) for each in (found.accepted, found.over_cap))
    return {
        "decision": ["accept" if each and not objection else "reject" for each, objection in accepted],
        **{name: getattr(found, name).tolist() for name in ("p_value", "hub_load", "score")},
        "calibration_unit": found.identical.tolist(),
        "reason": [objection or (OVER_CAP if each else "") for each, objection in over_cap],
    }


def _read_samples(verifier: Verifier, request: Verifying) -> _Asked:
    samples, size = request.samples or (), verifier.template_size or 1
    if len(samples) != 1 + size:
        wanted = f"the {size} samples of a template" if size > 1 else "a reference"
        raise ValueError(f"Give a probe and {wanted}, each quoted. Found the samples {list(samples)!r:.200}.")
    if not all(name.strip() for name in samples):
        raise ValueError("The probe or the reference is empty.")
    if verifier._cells.groups and not request.groups:
        raise ValueError(
            "This verifier was calibrated for each group. Give the probe's and the reference's as `groups`."
        )
    groups = request.groups if verifier._cells.groups else None
    return _Asked([[name] for name in samples], [[name] for name in groups or ()], {}, Path())


def _read_table(verifier: Verifier, request: Verifying) -> _Asked:
    from cove_lightning.data.tables import read_table

    path, (probe, reference) = Path(str(request.pairs)).expanduser(), request.pair_columns
    table = read_table(path, request.pair_columns, "`pair_columns`", request.encoding)
    more = (f"{reference}_{index}" for index in range(2, (verifier.template_size or 1) + 1))
    own = list(map(table.require, (probe, reference, *more)))
    if len(set(own)) < len(own):
        raise ValueError(f"`pair_columns` names {own[0]} twice, so each sample would meet itself. Name two columns.")
    groups = []
    if verifier._cells.groups and request.groups:
        groups = [[name] * len(table.places) for name in request.groups]
    elif verifier._cells.groups:
        groups = [table.texts(f"{name}_group") for name in request.pair_columns]
    others = {name: values for name, values in table.columns.items() if name not in own}
    return _Asked(list(map(table.texts, own)), groups, others, table.path.parent)


def _sources(request: Verifying, names: list[str], folder: Path, modality: str, output: Path | None) -> list[Any]:
    """Samples as the encoder takes them."""
    from cove_lightning.data.tables import tidy_path

    if modality == "text" and not request.text_files:
        texts = [name.strip() for name in names]
        file_names.require_texts(texts, folder)
        return texts
    paths = {name: folder / (tidy_path(name) if request.pairs else name) for name in dict.fromkeys(names)}
    if output and output.is_file() and any(path.exists() and path.samefile(output) for path in paths.values()):
        raise ValueError(f"`output` would overwrite {output}, which is one of the samples. Choose another file.")
    if modality != "text":
        return [paths[name] for name in names]
    contents, faults = {}, []
    for name, path in paths.items():
        try:
            contents[name] = _read_text(path)
        except ValueError as error:
            faults.append(str(error))
    if faults:
        raise ValueError(row_lists.summary("Unreadable samples", faults))
    return [contents[name] for name in names]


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
