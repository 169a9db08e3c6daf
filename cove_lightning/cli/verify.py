"""`cove verify`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from cove_lightning.cli import console
from cove_lightning.core import options
from cove_lightning.core.budgets import Guarantee
from cove_lightning.hub import files
from cove_lightning.render import guarantee, pages
from cove_lightning.render.blocks import Table, count_text, rate_text
from cove_lightning.verifier import threshold
from cove_lightning.verifier.verifier import IDENTICAL_COSINE, Verifier

ACCEPTED, REJECTED, CALIBRATION_UNIT = 0, 1, 3


def run(chosen: Mapping[str, Any]) -> int:
    """Decide the pairs, or print a threshold."""
    promised = Guarantee(chosen["far"], chosen["confidence"], chosen["probe_in_calibration"])
    samples = chosen["samples"] or []
    if [bool(samples), chosen["pairs"] is not None, chosen["threshold"]].count(True) != 1 or len(samples) not in (0, 2):
        raise ValueError(
            "Give one of these: a probe and a reference, each quoted; a table as `pairs`, with two `pair_columns` at "
            f"most; or `threshold=True`. Found the samples {samples!r:.200}."
        )
    if chosen["threshold"] and (chosen["json"] or chosen["output"]):
        raise ValueError("`threshold=True` prints one number, and takes neither `json=True` nor `output`.")
    verifier = Verifier.from_pretrained(chosen["verifier"])
    if chosen["threshold"]:
        return _print_threshold(verifier, promised, chosen["gallery_size"])
    if not promised.budget(verifier.num_calibration):
        raise ValueError(
            f"FAR {promised.far:g} is unreachable: it needs {promised.identities_needed():,} calibration identities "
            f"with these settings, and this verifier has {verifier.num_calibration:,}."
        )
    if verifier.encoder is None:
        raise ValueError("This verifier was calibrated on saved embeddings, so it has no encoder. Use it from Python.")
    output = None if chosen["output"] is None else Path(chosen["output"]).expanduser()
    if output and chosen["pairs"] and output.resolve() == Path(chosen["pairs"]).expanduser().resolve():
        raise ValueError("`output` would overwrite the table of pairs. Choose another file.")

    names, sources, other_columns = _pairs(chosen, str(verifier.encoder["modality"]))
    distinct = {source: row for row, source in enumerate(dict.fromkeys(sources))}
    embedded = _encoder(verifier, chosen).embed(
        list(distinct), batch_size=options.whole("batch_size", chosen["batch_size"], 1)
    )
    probes, references = embedded[[distinct[source] for source in sources]].chunk(2)
    accepted = verifier.verify(probes, references, **vars(promised))
    evidence = verifier.explain(probes, references)
    columns = {
        "probe": names[: len(probes)],
        "reference": names[len(probes) :],
        "decision": ["accept" if each else "reject" for each in accepted.tolist()],
        **{name: getattr(evidence, name).tolist() for name in ("p_value", "hub_load", "score")},
        "calibration_unit": evidence.identical.tolist(),
    }
    columns |= {f"input_{name}" if name in columns else name: values for name, values in other_columns.items()}
    _warn_of_unread_texts(sources, torch.cosine_similarity(probes, references).tolist())
    _print_decisions(columns, output, as_json=chosen["json"])
    if evidence.identical.any():
        console.say(
            f"Warning: pairs with a sample identical to a calibration unit: {int(evidence.identical.sum()):,}. The "
            "guarantee does not cover them, and at strict FARs even genuine ones are rejected. Do not enrol "
            "calibration identities."
        )
        return CALIBRATION_UNIT
    return ACCEPTED if accepted.all() else REJECTED


def _print_threshold(verifier: Verifier, promised: Guarantee, gallery: int | None) -> int:
    if promised.probe_in_calibration:
        raise ValueError("No fixed threshold covers a probe in calibration. Leave `probe_in_calibration` out.")
    lines = [
        "Accept a pair whose cosine is above this.",
        guarantee.promise(verifier.num_calibration, promised.confidence).text,
    ]
    if gallery is not None:
        expected = count_text(options.whole("gallery_size", gallery, 1) * promised.far)
        lines.append(f"A query against {gallery:,} references expects up to {expected} false accepts.")
    print(threshold.rounded_up(verifier.cosine_threshold(far=promised.far, confidence=promised.confidence)))
    console.say("\n".join(lines))
    return 0


def _pairs(chosen: Mapping[str, Any], modality: str) -> tuple[list[str], list[Any], dict[str, list[Any]]]:
    """The probes and then the references, as written and as the encoder takes them; and a table's other columns."""
    names, folder, others = chosen["samples"], Path(), {}
    if chosen["pairs"]:
        from cove_lightning.data.tables import read_table, tidy_path

        table = read_table(
            Path(chosen["pairs"]).expanduser(), chosen["pair_columns"], "`pair_columns`", chosen["encoding"]
        )
        own = list(map(table.require, chosen["pair_columns"]))
        names, folder = [text for column in own for text in table.texts(column)], table.path.parent
        others = {name: values for name, values in table.columns.items() if name not in own}
    elif not all(name.strip() for name in names):
        raise ValueError("The probe or the reference is empty.")
    if modality == "text" and not chosen["text_files"]:
        if all(os.path.isfile(folder / name) for name in names):  # noqa: PTH113 (Path raises on a long text)
            raise ValueError("These name files, but would be compared as texts. To read them, set `text_files=True`.")
        return names, [name.strip() for name in names], others
    paths = [folder / (tidy_path(name) if chosen["pairs"] else name) for name in names]
    sources = [path.read_text(encoding="utf-8-sig").strip() for path in paths] if modality == "text" else paths
    return names, sources, others


def _warn_of_unread_texts(sources: list[Any], cosines: list[float]) -> None:
    words = [source.casefold().split() if isinstance(source, str) else None for source in sources]
    pairs = zip(words, words[len(cosines) :], cosines, strict=False)
    if count := sum(probe != reference and cosine > IDENTICAL_COSINE for probe, reference, cosine in pairs):
        console.say(
            f"Warning: pairs of different texts with one embedding: {count:,}. The encoder may not know their script, "
            "or may have cut them short."
        )


def _encoder(verifier: Verifier, chosen: Mapping[str, Any]) -> Any:
    from cove_lightning.cli.inputs import quieten_libraries
    from cove_lightning.encoders.encoder import SAVED_OPTIONS
    from cove_lightning.encoders.loading import load_encoder

    quieten_libraries()
    recorded = verifier.encoder or {}
    name = chosen["encoder"] or recorded.get("name")
    if name is None or (chosen["encoder"] is None and recorded.get("local") and not Path(name).is_dir()):
        raise ValueError("The verifier's encoder was a folder that is not here. Say where it is now with `encoder`.")
    settings = {key: recorded[key] for key in (*SAVED_OPTIONS, "precision") if key in recorded}
    revision = recorded.get("commit") if name == recorded.get("name") else None
    try:
        encoder = load_encoder(name, revision=revision, trust_remote_code=chosen["trust_remote_code"], **settings)
    except ValueError as error:
        raise ValueError(
            f"This verifier was calibrated with {recorded.get('name') or 'a local encoder'}. {error}"
        ) from error
    verifier.check_encoder(encoder)
    return encoder


def _print_decisions(columns: Mapping[str, list[Any]], output: Path | None, *, as_json: bool) -> None:
    rows = list(zip(*columns.values(), strict=True))
    if output:
        files.write_files(output.parent, {output.name: pages.to_csv(list(columns), rows)})
        console.say(f"Accepted {columns['decision'].count('accept'):,} of {len(rows):,} pairs. Saved {output}.")
    if as_json:
        print(*(json.dumps(dict(zip(columns, row, strict=True)), default=str) for row in rows), sep="\n")
    elif not output:
        cells = [
            [
                probe,
                reference,
                decision + (" (calibration unit)" if unit else ""),
                rate_text(p_value),
                str(load),
                f"{score:.4f}",
            ]
            for probe, reference, decision, p_value, load, score, unit, *_ in rows
        ]
        console.show([Table(["probe", "reference", "decision", "p-value", "hub load", "score"], cells, labels=3)])
