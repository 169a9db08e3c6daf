"""`cove verify`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cove_lightning.cli import console
from cove_lightning.core import options
from cove_lightning.core.budgets import Guarantee
from cove_lightning.hub import files
from cove_lightning.render import pages
from cove_lightning.render.blocks import Table, rate_text
from cove_lightning.verifier import threshold
from cove_lightning.verifier.verifier import Verifier

ACCEPTED, REJECTED, CALIBRATION_UNIT = 0, 1, 3


def run(chosen: Mapping[str, Any]) -> int:
    """Decide the pairs, or print a threshold."""
    promised = Guarantee(chosen["far"], chosen["confidence"], chosen["probe_in_calibration"])
    samples = chosen["samples"] or []
    if [bool(samples), chosen["pairs"] is not None, chosen["threshold"]].count(True) != 1 or len(samples) not in (0, 2):
        raise ValueError("Give one of these: a probe and a reference, a table as `pairs`, or `threshold=True`.")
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

    names, sources = _pairs(chosen, str(verifier.encoder["modality"]))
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
    _print_decisions(columns, output, as_json=chosen["json"])
    if evidence.identical.any():
        console.say(
            f"Warning: pairs with a sample identical to a calibration unit: {int(evidence.identical.sum()):,}. The "
            "guarantee does not cover them, and they are nearly always rejected. Do not enrol calibration identities."
        )
        return CALIBRATION_UNIT
    return ACCEPTED if accepted.all() else REJECTED


def _print_threshold(verifier: Verifier, promised: Guarantee, gallery: int | None) -> int:
    if promised.probe_in_calibration:
        raise ValueError("No fixed threshold covers a probe in calibration. Leave `probe_in_calibration` out.")
    expected = (
        ""
        if gallery is None
        else (
            f" A query against {gallery:,} references expects up to "
            f"{options.whole('gallery_size', gallery, 1) * promised.far:,.3g} false accepts."
        )
    )
    print(threshold.rounded_up(verifier.cosine_threshold(far=promised.far, confidence=promised.confidence)))
    console.say(f"Accept a pair whose cosine is above this.{expected}")
    return 0


def _pairs(chosen: Mapping[str, Any], modality: str) -> tuple[list[str], list[Any]]:
    """All the probes and then all the references: as the user wrote them, and as the encoder takes them."""
    names, folder = chosen["samples"], Path()
    if chosen["pairs"]:
        from cove_lightning.data.tables import read_table, tidy_path

        table = read_table(Path(chosen["pairs"]).expanduser(), chosen["pair_columns"], chosen["encoding"])
        names, folder = [text for column in chosen["pair_columns"] for text in table.texts(column)], table.path.parent
    if modality == "text" and not chosen["text_files"]:
        if not chosen["pairs"] and all(len(name) < 256 and Path(name).is_file() for name in names):
            console.say(
                "Warning: these name files, but are compared as texts. To read the files, set `text_files=True`."
            )
        return names, [name.strip() for name in names]
    paths = [folder / (tidy_path(name) if chosen["pairs"] else name) for name in names]
    return names, [path.read_text(encoding="utf-8-sig").strip() for path in paths] if modality == "text" else paths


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
        print(*(json.dumps(dict(zip(columns, row, strict=True))) for row in rows), sep="\n")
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
            for probe, reference, decision, p_value, load, score, unit in rows
        ]
        console.show([Table(["probe", "reference", "decision", "p-value", "hub load", "score"], cells, labels=3)])
