"""`cove calibrate`."""

from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from cove_lightning.cli import console, inputs, runs
from cove_lightning.core import options
from cove_lightning.core.batch import Batch
from cove_lightning.core.samples import Samples
from cove_lightning.core.scores import needs_cohort
from cove_lightning.data import splitting
from cove_lightning.data.embeddings import Embedded
from cove_lightning.evaluation.settings import DEFAULT_COHORT_SHARE, Settings
from cove_lightning.hub import files
from cove_lightning.render import guarantee, pages
from cove_lightning.render.blocks import MISSING, Block, Table, Text, count_text, far_text, rate_text
from cove_lightning.verifier import storage, threshold
from cove_lightning.verifier.verifier import Verifier


def run(chosen: Mapping[str, Any]) -> int:
    """Save a verifier, and say what it can promise."""
    if chosen["data"] is None:
        raise ValueError("Give the identities to calibrate on as `data`.")
    settings = Settings.of(**{key: chosen[key] for key in ("far", "confidence", "score", "cohort_top_k", "seed")})
    gallery = None if chosen["gallery_size"] is None else options.whole("gallery_size", chosen["gallery_size"], 1)
    shares, cohort_source = _shares(chosen)
    files.require_folder(Path(chosen["output"]).expanduser())
    prepared = [inputs.prepare(source, chosen) for source in (chosen["data"], cohort_source) if source]
    if not console.is_first_rank():
        return 0

    everyone, *given = (each.load() for each in prepared)
    parts = {
        role: everyone[rows]
        for role, rows in splitting.rows_by_part(everyone.identities, shares, settings.seed).items()
    }
    if given:
        parts["cohort"] = given[0]
    # This also refuses a given cohort that shares identities with the rest.
    samples = Samples(
        {role: Batch.of(part.embeddings, part.identities, part.sample_ids) for role, part in parts.items()},
        settings.seed,
    )
    rows = torch.cat([part.embeddings for part in parts.values()])
    cohort = samples.spread_over((samples.pool == "cohort").nonzero()[0], options.MAX_COHORT, options.MAX_COHORT)
    calibration = parts["calibration"]
    verifier = Verifier.from_samples(
        calibration.embeddings,
        calibration.identities,
        sample_ids=calibration.sample_ids,
        seed=settings.seed,
        score=settings.score,
        cohort=rows[samples.rows[cohort]] if len(cohort) else None,
        cohort_top_k=settings.cohort_top_k,
        encoder=everyone.encoder,
    )
    folder = verifier.save_pretrained(chosen["output"])
    roles = {
        (role, identity, sample)
        for role, part in parts.items()
        for identity, sample in zip_longest(part.identities, part.sample_ids or (), fillvalue="")
    }
    files.write_files(folder, {storage.ROLES: pages.to_csv(["role", "identity", "sample"], sorted(roles))})
    console.show(_describe(verifier, settings, gallery, parts))
    console.say(f"Saved the verifier in {folder}. {storage.ROLES} lists each identity's role, and is never pushed.")
    if settings.confidence is not None:
        console.say(
            f"Warning: a verifier stores no confidence. Give `confidence={settings.confidence}` to cove verify too."
        )
    return 0


def _shares(chosen: Mapping[str, Any]) -> tuple[dict[str, float], str | None]:
    """Each role's share of the identities, and the cohort's own data if it has any."""
    if chosen["cohort"] is not None and not needs_cohort(chosen["score"]):
        raise ValueError(f"The {chosen['score']} score takes no `cohort`. Choose csls or snorm, or leave it out.")
    share = runs.cohort_share(chosen)
    source = chosen["cohort"] if share is None else None
    shares = {"held back": options.share("hold_back", chosen["hold_back"])} if chosen["hold_back"] is not None else {}
    if needs_cohort(chosen["score"]) and source is None:
        shares["cohort"] = share or DEFAULT_COHORT_SHARE
    if sum(shares.values()) >= 1:
        raise ValueError("`hold_back` and `cohort` leave no identities to calibrate on. Lower them.")
    return shares | {"calibration": 1 - sum(shares.values())}, source


def _describe(
    verifier: Verifier, settings: Settings, gallery: int | None, parts: Mapping[str, Embedded]
) -> list[Block]:
    size, rows = verifier.num_calibration, []
    for far in settings.fars(size):
        promised = settings.guarantee(far)
        level, needed = promised.level(size), threshold.identities_needed(promised)
        fixed = (
            f"needs {needed:,} identities"
            if needed > size
            else threshold.rounded_up(verifier.cosine_threshold(far=far, confidence=settings.confidence))
        )
        row = [
            far_text(far),
            rate_text(level) if level else f"needs {promised.identities_needed():,} identities",
            fixed,
        ]
        rows.append(row + ([f"up to {count_text(gallery * far)}" if level else MISSING] if gallery else []))
    header = ["FAR", "COVE's level", "fixed cosine threshold", *(["false accepts a query"] if gallery else [])]
    counts = ", ".join(f"{len(set(part.identities)):,} {role}" for role, part in parts.items())
    return [
        Text(f"Identities: {counts}.", "title"),
        Table(header, rows),
        guarantee.promise(size, settings.confidence),
        Text(
            "Calibration and cohort identities must not be enrolled, nor be those that trained or chose the encoder. "
            + ("Those held back may be enrolled." if "held back" in parts else "Use --hold-back to keep some out."),
            "warning",
        ),
    ]
