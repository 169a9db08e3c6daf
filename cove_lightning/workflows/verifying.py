"""Deciding pairs of files or texts with a saved verifier and the encoder that it records."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch

from cove_lightning.core.rules import Cove
from cove_lightning.verifier.evidence import IDENTICAL_COSINE
from cove_lightning.verifier.verifier import Verifier
from cove_lightning.workflows.requests import Verifying


def decide(verifier: Verifier, request: Verifying) -> dict[str, list[Any]]:
    """The columns of a table of decisions, followed by the other columns of the user's own table."""
    if unreachable := verifier._cells.unreachable(Cove(request.guarantee), None):
        raise ValueError(unreachable)
    if verifier.encoder is None:
        raise ValueError("This verifier was calibrated on saved embeddings, so it has no encoder. Use it from Python.")
    names, sources, other_columns = _pairs(request, str(verifier.encoder["modality"]))
    distinct = {source: row for row, source in enumerate(dict.fromkeys(sources))}
    embedded = _encoder(verifier, request).embed(list(distinct), batch_size=request.batch_size)
    probes, references = embedded[[distinct[source] for source in sources]].chunk(2)
    accepted = verifier.verify(probes, references, **vars(request.guarantee))
    evidence = verifier.explain(probes, references)
    columns = {
        "probe": names[: len(probes)],
        "reference": names[len(probes) :],
        "decision": ["accept" if each else "reject" for each in accepted.tolist()],
        **{name: getattr(evidence, name).tolist() for name in ("p_value", "hub_load", "score")},
        "calibration_unit": evidence.identical.tolist(),
    }
    _warn_of_unread_texts(sources, torch.cosine_similarity(probes, references).tolist())
    return columns | {f"input_{name}" if name in columns else name: values for name, values in other_columns.items()}


def _pairs(request: Verifying, modality: str) -> tuple[list[str], list[Any], dict[str, list[Any]]]:
    """The probes and then the references, as written and as the encoder takes them; and a table's other columns."""
    names, folder, others = list(request.samples or ()), Path(), {}
    if request.pairs:
        from cove_lightning.data.tables import read_table, tidy_path

        table = read_table(Path(request.pairs).expanduser(), request.pair_columns, "`pair_columns`", request.encoding)
        own = list(map(table.require, request.pair_columns))
        names, folder = [text for column in own for text in table.texts(column)], table.path.parent
        others = {name: values for name, values in table.columns.items() if name not in own}
    elif not all(name.strip() for name in names):
        raise ValueError("The probe or the reference is empty.")
    if modality == "text" and not request.text_files:
        if all(os.path.isfile(folder / name) for name in names):  # noqa: PTH113 (Path raises on a long text)
            raise ValueError("These name files, but would be compared as texts. To read them, set `text_files=True`.")
        return names, [name.strip() for name in names], others
    paths = [folder / (tidy_path(name) if request.pairs else name) for name in names]
    sources = [path.read_text(encoding="utf-8-sig").strip() for path in paths] if modality == "text" else paths
    return names, sources, others


def _warn_of_unread_texts(sources: list[Any], cosines: list[float]) -> None:
    words = [source.casefold().split() if isinstance(source, str) else None for source in sources]
    pairs = zip(words, words[len(cosines) :], cosines, strict=False)
    if count := sum(probe != reference and cosine > IDENTICAL_COSINE for probe, reference, cosine in pairs):
        warnings.warn(
            f"Pairs of different texts with one embedding: {count:,}. The encoder may not know their script, or may "
            "have cut them short.",
            stacklevel=2,
        )


def _encoder(verifier: Verifier, request: Verifying) -> Any:
    from cove_lightning.encoders.encoder import SAVED_OPTIONS
    from cove_lightning.encoders.loading import load_encoder
    from cove_lightning.workflows.inputs import quieten_libraries

    quieten_libraries()
    recorded = verifier.encoder or {}
    name = request.encoder or recorded.get("name")
    if name is None or (request.encoder is None and recorded.get("local") and not Path(name).is_dir()):
        raise ValueError("The verifier's encoder was a folder that is not here. Say where it is now with `encoder`.")
    settings = {key: recorded[key] for key in (*SAVED_OPTIONS, "precision") if key in recorded}
    revision = recorded.get("commit") if name == recorded.get("name") else None
    try:
        encoder = load_encoder(name, revision=revision, trust_remote_code=request.trust_remote_code, **settings)
    except ValueError as error:
        raise ValueError(
            f"This verifier was calibrated with {recorded.get('name') or 'a local encoder'}. {error}"
        ) from error
    verifier.check_encoder(encoder)
    return encoder
