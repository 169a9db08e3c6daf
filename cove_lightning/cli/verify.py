"""`cove verify`."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cove_lightning.cli import console, preparing
from cove_lightning.cli.requests import Verifying
from cove_lightning.core.feedback import counted
from cove_lightning.data.schema import modality_of_file
from cove_lightning.data.tables import table_files
from cove_lightning.deploy import threshold
from cove_lightning.deploy.verifier.promise import VERIFIER
from cove_lightning.deploy.verifier.verifier import Verifier
from cove_lightning.report.render import guarantee, pages
from cove_lightning.report.render.elements import TableBlock, count_text, rate_text
from cove_lightning.storage import files, reports

ACCEPTED, REJECTED, CALIBRATION_UNIT = 0, 1, 3
PAGE_ROWS = 2000


def run(request: Verifying) -> int:
    """Decide the pairs, or print a threshold."""
    samples = list(request.samples or ())
    if [bool(samples), request.pairs is not None, request.threshold].count(True) != 1 or len(samples) == 1:
        raise ValueError(
            "Give one of these: a probe and a reference, each quoted; a table as `pairs`, with two `pair_columns` at "
            f"most; or `threshold=True`. Found the samples {samples!r:.200}."
        )
    if request.threshold and (request.json or request.output):
        raise ValueError("`threshold=True` prints one number, and takes neither `json=True` nor `output`.")
    verifier = Verifier.from_pretrained(request.verifier)
    _warn_of_idle_options(request, verifier)
    if request.threshold:
        return _print_threshold(verifier, request)
    output = None if request.output is None else Path(request.output).expanduser()
    if output:
        folder = Path(request.verifier).expanduser()
        files.require_file(output, [request.pairs, *(folder / name for name in VERIFIER.files_in(folder))])

    columns = _decide(verifier, request, output)
    _print_decisions(columns, output, as_json=request.json)
    if units := sum(columns["calibration_unit"]):
        console.say(
            f"Warning: pairs with a sample identical to a calibration sample: {units:,}. The "
            "guarantee does not cover them, and at strict FARs even genuine ones are rejected. Do not enrol "
            "calibration identities."
        )
        return CALIBRATION_UNIT
    return REJECTED if "reject" in columns["decision"] else ACCEPTED


def _warn_of_idle_options(request: Verifying, verifier: Verifier) -> None:
    of_table = ["pair_columns", "encoding"]
    if request.threshold:
        embedding = ["text_files", "encoder", "checkpoint", "trust_remote_code", "batch_size", "rule"]
        console.warn_of_idle(request, [*of_table, *embedding], "with `threshold=True`")
        return
    console.warn_of_idle(request, ["gallery_size"], "without `threshold=True`")
    if not verifier.groups:
        console.warn_of_idle(request, ["groups"], "unless the verifier was calibrated for each group")
    if request.pairs is None:
        console.warn_of_idle(request, of_table, "without `pairs`")
    elif request.pairs.lower().endswith((".parquet", ".xlsx")):
        console.warn_of_idle(request, ["encoding"], "on this kind of table")
    if verifier.encoder and verifier.encoder.get("modality") != "text":
        console.warn_of_idle(request, ["text_files"], "unless the verifier compares texts")


def _decide(verifier: Verifier, request: Verifying, output: Path | None) -> dict[str, list[Any]]:
    """The columns of a table of decisions, followed by the other columns of the user's own table."""
    promise = {name: getattr(request, name) for name in ("far", "confidence", "rule", "probe_in_calibration")}
    asked = _read_table(verifier, request) if request.pairs else _read_samples(verifier, request)
    cells: Iterable[Any] = dict.fromkeys(zip(*asked.groups, strict=True)) or [None]
    with preparing.silently():
        shortfalls = [verifier.reach(**promise, groups=cell).shortfall for cell in cells]
    if all(shortfalls):
        raise ValueError(shortfalls[0])
    inputs = inputs_of(asked, request, str((verifier.encoder or {}).get("modality")), output)
    if output:
        reports.require_replaceable(output)
    count = len(asked.samples[0])
    references = [inputs[row::count] for row in range(count, 2 * count)] if verifier.template_size else inputs[count:]
    encoder = preparing.recorded_encoder(verifier.encoder, request)
    from cove_lightning.encoders.preprocessor import UnreadableError

    try:
        found: Any = verifier.explain(
            inputs[:count],
            references,
            **promise,
            groups=asked.groups or None,
            encoder=encoder,
            batch_size=request.batch_size,
        )
    except UnreadableError as error:
        raise ValueError(table_files.summary("Unreadable samples", error.lines)) from error
    columns = {
        "probe": asked.samples[0],
        "reference": [" + ".join(each) for each in zip(*asked.samples[1:], strict=True)],
        "decision": ["accept" if each else "reject" for each in found.accepted.tolist()],
        **{name: getattr(found, name).tolist() for name in ("p_value", "hub_load", "score")},
        "calibration_unit": found.identical.tolist(),
        "reason": found.reasons,
    }
    return pages.with_columns(columns, asked.other_columns)


def _print_threshold(verifier: Verifier, request: Verifying) -> int:
    if request.probe_in_calibration:
        raise ValueError("No fixed threshold covers a probe in calibration. Leave `probe_in_calibration` out.")
    asked: dict[str, Any] = {"far": request.far, "confidence": request.confidence, "groups": request.groups}
    print(threshold.rounded_up(verifier.cosine_threshold(**asked)))
    with preparing.silently():
        promised = verifier.reach(**asked)
    lines = [
        "Accept a pair whose cosine is above this.",
        guarantee.promise(verifier.num_calibration, promised.confidence, per_group=bool(verifier.groups)).text,
    ]
    if gallery := request.gallery_size:
        expected = count_text(gallery * promised.far)
        lines.append(f"A query against {gallery:,} references expects up to {expected} false accepts. See cove enroll.")
    console.say("\n".join(lines))
    return 0


def _print_decisions(columns: Mapping[str, list[Any]], output: Path | None, *, as_json: bool) -> None:
    rows = list(zip(*columns.values(), strict=True))
    if output:
        reports.write_table(output, pages.to_csv(list(columns), rows))
        console.say(
            f"Accepted {columns['decision'].count('accept'):,} of {counted(len(rows), 'pair')}. Saved {output}."
        )
    if as_json:
        sys.stdout.writelines(json.dumps(dict(zip(columns, row, strict=True)), default=str) + "\n" for row in rows)
    elif not output:
        cells = [
            [
                probe,
                reference,
                decision + (" (calibration sample)" if unit else f" ({reason})" if reason else ""),
                rate_text(p_value),
                str(load),
                f"{score:.4f}",
            ]
            for probe, reference, decision, p_value, load, score, unit, reason, *_ in rows
        ]
        header = ["probe", "reference", "decision", "p-value", "hub load", "score"]
        for start in range(0, len(cells), PAGE_ROWS):  # laying out a table takes far more memory than its text
            console.show([TableBlock(header, cells[start : start + PAGE_ROWS], labels=3)])


@dataclass(frozen=True)
class AskedPairs:
    """The pairs to decide, as the user wrote them.

    Attributes:
        samples: A column of probes, and then one of references or one for each sample of a template.
        groups: The groups of the probes and of the references, if the verifier needs them.
        folder: What paths are relative to.
    """

    samples: list[list[str]]
    groups: list[list[str]]
    other_columns: dict[str, list[Any]]
    folder: Path


def _read_samples(verifier: Verifier, request: Verifying) -> AskedPairs:
    samples, size = request.samples or (), verifier.template_size or 1
    if len(samples) != 1 + size:
        wanted = f"the {size} samples of a template" if size > 1 else "a reference"
        raise ValueError(f"Give a probe and {wanted}, each quoted. Found the samples {list(samples)!r:.200}.")
    if not all(name.strip() for name in samples):
        raise ValueError("The probe or the reference is empty.")
    if verifier.groups and not request.groups:
        raise ValueError(
            "This verifier was calibrated for each group. Give the probe's group and the reference's as `groups`."
        )
    groups = request.groups if verifier.groups else None
    return AskedPairs([[name] for name in samples], [[name] for name in groups or ()], {}, Path())


def _read_table(verifier: Verifier, request: Verifying) -> AskedPairs:

    path, (probe, reference) = Path(str(request.pairs)).expanduser(), request.pair_columns
    table = table_files.read_table(path, request.pair_columns, "`pair_columns`", request.encoding)
    more = (f"{reference}_{index}" for index in range(2, (verifier.template_size or 1) + 1))
    own = list(map(table.require, (probe, reference, *more)))
    if len(set(own)) < len(own):
        raise ValueError(
            f"`pair_columns` names {own[0]} twice, so each sample would be compared with itself. Name two columns."
        )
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

    names, folder = [name for column in asked.samples for name in column], asked.folder
    if modality == "text" and not request.text_files:
        texts = [name.strip() for name in names]
        for pair in (texts[row :: len(asked.samples[0])] for row in range(len(asked.samples[0]))):
            _refuse_file_names(pair, folder)
        return texts
    paths = {name: folder / (table_files.tidy_path(name) if request.pairs else name) for name in dict.fromkeys(names)}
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
