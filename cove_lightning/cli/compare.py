"""`cove compare`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cove_lightning.cli import console, inputs, runs
from cove_lightning.core import options
from cove_lightning.evaluation.comparison import compare_pools, contender_name
from cove_lightning.evaluation.protocol import Pools
from cove_lightning.hub import files


def run(chosen: Mapping[str, Any]) -> int:
    """Compare the encoders, files of embeddings or `runs` given, each with every score."""
    scores = list(dict.fromkeys(chosen["score"]))
    contenders = _contenders({**chosen, "score": "cosine", "cohort_top_k": None})
    if len(contenders) * len(scores) < 2:
        raise ValueError("Give at least two of `encoder`, of `score`, or of `data` files that hold embeddings.")
    settings = {each for contender in contenders.values() for each in runs.settings_of(contender)}
    if len(settings) > 1:
        raise ValueError(
            "A comparison shares its draws, so it takes one `num_calibration`, and runs may differ only in "
            "their encoder."
        )
    options.cohort_top_k("snorm" if "snorm" in scores else scores[0], chosen["cohort_top_k"])
    files.require_folder(Path(chosen["output"]).expanduser())
    prepared = {name: runs.Run.prepare(contender) for name, contender in contenders.items()}
    if not console.is_first_rank():
        return 0

    loaded = {name: each.load() for name, each in prepared.items()}
    pools = {name: own for name, (own, _) in loaded.items()}
    _require_same_samples(pools)
    if chosen["max_per_identity"] and any(not own.embeddings.sample_ids for own in list(pools.values())[1:]):
        raise ValueError("Without sample ids, `max_per_identity` would keep other samples of each file. Leave it out.")
    comparison = compare_pools(
        pools, scores, replace(settings.pop(), cohort_top_k=chosen["cohort_top_k"]), console.track_draws
    )
    reports = {
        label: prepared[name].finish(comparison.reports[label], provenance)
        for name, (_, provenance) in loaded.items()
        for label in (contender_name(name, score, len(pools), len(scores)) for score in scores)
    }
    comparison = replace(comparison, reports=reports)
    folder = comparison.save(chosen["output"])
    for index, (label, report) in enumerate(reports.items(), 1):
        report.save(folder / f"{index}-{runs.folder_name(label)}")
    console.show(comparison)
    console.say(f"Saved {folder / 'comparison.html'}, and each report in a folder beside it.")
    return 0


def _contenders(chosen: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    sources, encoders = chosen["data"] or [inputs.DEFAULT_DATA], chosen["encoder"] or [None]
    if sum(len(each) > 1 for each in (sources, encoders, chosen["runs"] or ())) > 1:
        raise ValueError("Vary one thing: the encoders, the files of embeddings, or a config's runs.")
    contenders = [
        each
        for source in sources
        for encoder in encoders
        for each in runs.expand({**chosen, "data": source, "encoder": encoder})
    ]
    named = {
        str(each["name"] or (each["data"] if sources[1:] else each["encoder"] or each["data"])): each
        for each in contenders
    }
    if len(named) < len(contenders):
        raise ValueError("Two contenders have the same name. In a config, give each run its own.")
    return named


def _require_same_samples(pools: Mapping[str, Pools]) -> None:
    def samples(own: Pools) -> list[Any]:
        parts = [batch for batch in vars(own).values() if batch is not None]
        return [
            sorted(zip(each.identities, each.sample_ids, strict=True)) if each.sample_ids else each.identities
            for each in parts
        ]

    (first, expected), *others = ((name, samples(own)) for name, own in pools.items())
    for name, found in others:
        if found != expected:
            raise ValueError(f"{first} and {name} must hold the same samples, with the same ids or in the same order.")
