"""One run of `evaluate` or `compare`: its options, its data, and what its report records."""

import io
import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cove_lightning.cli import console, devices, inputs
from cove_lightning.cli.parser import command_parsers
from cove_lightning.core import options
from cove_lightning.core.batch import Batch
from cove_lightning.data import splitting
from cove_lightning.data.catalogue import BENCHMARKS
from cove_lightning.data.embeddings import Embedded
from cove_lightning.evaluation.protocol import Pools
from cove_lightning.evaluation.settings import Settings
from cove_lightning.report.report import Report

THUMBNAIL_SIDE = 96
PREVIEW_CHARACTERS = 200
_SETTINGS = (
    "far",
    "draws",
    "score",
    "cohort_top_k",
    "rules",
    "confidence",
    "probe_in_calibration",
    "split",
    "diagnostics",
    "seed",
)


def expand(chosen: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The options of each of a config's `runs`, checked, with its `name` and `published` values."""
    runs, parser = [], command_parsers()["evaluate"]
    for index, changes in enumerate(chosen["runs"] or [{}], 1):
        changes = {key.replace("-", "_"): value for key, value in changes.items()}
        labels = {"name": changes.pop("name", None), "published": changes.pop("published", None)}
        try:
            checked = parser.parse_object(changes, defaults=False).as_dict()
        except ValueError as error:
            raise ValueError(f"In run {index}: {error}") from None
        runs.append({**chosen, **checked, **labels})
    return runs


def folder_name(name: str) -> str:
    """A name that is safe as one folder."""
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "run"


def cohort_share(chosen: Mapping[str, Any]) -> float | None:
    """`--cohort` if it is a number. Otherwise it names data."""
    try:
        share = float(chosen["cohort"])
    except (TypeError, ValueError):
        return None
    return options.share("A cohort share", share)


def settings_of(chosen: Mapping[str, Any]) -> list[Settings]:
    """The checked settings for each calibration size."""
    given = {key: chosen[key] for key in _SETTINGS}
    sizes = dict.fromkeys(options.listed(chosen["num_calibration"]))
    checked = [Settings.of(**given, num_calibration=size, cohort=cohort_share(chosen)) for size in sizes]
    own_pools = chosen["split"] == "fixed" and chosen["data"] in BENCHMARKS and chosen["pool"] is None
    checked[0].check_calibration_pool(chosen["calibration"] is not None or own_pools)
    return checked


@dataclass(frozen=True)
class Run:
    """A run whose data is embedded, by role: `embeddings`, and perhaps `calibration` and `cohort`."""

    chosen: Mapping[str, Any]
    prepared: dict[str, inputs.Prepared]

    @classmethod
    def prepare(cls, chosen: Mapping[str, Any]) -> "Run":
        """Embed all that the run needs."""
        sources = {
            "embeddings": chosen["data"] or inputs.DEFAULT_DATA,
            "calibration": chosen["calibration"],
            "cohort": chosen["cohort"] if cohort_share(chosen) is None else None,
        }
        return cls(chosen, {role: inputs.prepare(source, chosen) for role, source in sources.items() if source})

    def load(self) -> tuple[Pools, dict[str, Any]]:
        """The pools, and the `encoder` and `data` fields of their reports."""
        parts = {role: each.load() for role, each in self.prepared.items()}
        main = parts["embeddings"]
        data = main.data | {role: part.data for role, part in parts.items() if role != "embeddings"}
        if main.pools and len(set(main.pools)) > 1:
            parts = self._by_pool(parts)
            data["cohort_pool"] = "calibration" if "cohort" in parts and "cohort" not in data else None
        device = "cuda" if devices.uses_cuda(self.chosen) else "cpu"
        batches = {
            role: Batch.of(part.embeddings, part.identities, part.sample_ids, part.groups).to(device)
            for role, part in parts.items()
        }
        return Pools(**batches), {"encoder": main.encoder, "data": data}

    def _by_pool(self, parts: dict[str, Embedded]) -> dict[str, Embedded]:
        """A benchmark's calibration pool supplies a cohort share, as in the paper, and the fixed split's units."""
        main, share = parts["embeddings"], cohort_share(self.chosen)
        first, second = (
            [row for row, pool in enumerate(main.pools or ()) if pool == name] for name in ("calibration", "test")
        )
        if share is not None:
            identities = [main.identities[row] for row in first]
            cut = splitting.rows_by_part(identities, {"cohort": share, "rest": 1 - share}, self.chosen["seed"])
            parts, first = (
                parts | {"cohort": main[[first[row] for row in cut["cohort"]]]},
                [first[row] for row in cut["rest"]],
            )
        if self.chosen["split"] == "fixed" and "calibration" not in parts:
            return parts | {"embeddings": main[second], "calibration": main[first]}
        return parts | {"embeddings": main[first + second]}

    def finish(self, report: Report, provenance: dict[str, Any]) -> Report:
        """The report with where it came from, and with its remarks in the command line's terms."""
        remarks: dict[str, Any] = {
            key: list(map(console.as_flags, getattr(report, key))) for key in ("notes", "warnings")
        }
        return replace(report, **provenance, **remarks, previews=self._previews(report))

    def _previews(self, report: Report) -> dict[str, dict[str, str]]:
        dataset, found = self.prepared["embeddings"].dataset, report.diagnostics
        if dataset is None or found is None:
            return {}
        from cove_lightning.data import schema
        from cove_lightning.encoders.inputs import read_image

        named = {(hub.identity, hub.sample) for tail in found.tails for hub in tail.hubs}
        named |= {
            each
            for pair in (*found.worst_pairs, *found.near_identical)
            for each in zip(pair.identities, pair.samples, strict=True)
        }
        labels = zip(schema.column(dataset, "identity"), schema.column(dataset, "sample_id"), strict=True)
        previews = {}
        for row in schema.undecoded(dataset).select([index for index, label in enumerate(labels) if label in named]):
            key = f"{row['identity']}\n{row['sample_id']}"
            if "text" in row:
                previews[key] = {"text": row["text"][:PREVIEW_CHARACTERS]}
            elif "image" in row:
                image, stream = read_image(row["image"]), io.BytesIO()
                image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
                image.save(stream, "png")
                previews[key] = {"thumbnail": b64encode(stream.getvalue()).decode()}
        return previews
