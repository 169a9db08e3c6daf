"""`cove push`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cove_lightning.cli import console
from cove_lightning.cli.requests import Model, Pushing
from cove_lightning.core import versions
from cove_lightning.core.encoder_match import OPTIONS
from cove_lightning.hub.remote import CARD, Push
from cove_lightning.report import comparison
from cove_lightning.report.in_checkpoints import is_checkpoint
from cove_lightning.report.render.elements import printable
from cove_lightning.report.report import FILE, Report, of_checkpoint


def run(options: Pushing) -> int:
    """Push the parts that are named, in one commit. A verifier or a gallery goes only when its flag says so."""
    if len(options.places) not in (1, 2):
        raise ValueError("Give the repository, and before it at most one folder or checkpoint.")
    *sources, repository = options.places
    push = _push(_with_source(options, Path(sources[0]).expanduser()) if sources else options, repository)
    if push.url:
        print(push.url)
        return 0
    console.say(f"Nothing was sent. A push would write these files, and this card, to {repository}:")
    written = [f"{path} ({size:,} bytes)" for path, size in push.sizes.items()]
    print(*map(printable, [*written, *(f"{path} (deleted)" for path in push.deleted)]), "", sep="\n")
    print(*map(printable, push.files[CARD].decode().splitlines()), sep="\n")
    return 0


def _with_source(options: Pushing, source: Path) -> Pushing:
    """Return the options with the folder that stands before the repository as the part that it is."""
    if options.verifier == options.gallery == "":
        raise ValueError(f"{source} is one thing. Give the other's folder after its flag.")
    for part in ("verifier", "gallery"):
        if getattr(options, part) == "":
            return replace(options, **{part: str(source)})  # type: ignore[arg-type]
    for part, holds in (("verifier", "embeddings"), ("gallery", "embeddings and names")):
        if (source / f"{part}.json").exists() and not (source / FILE).exists():
            raise ValueError(f"{source} is a {part}, which holds {holds}. To push those, set `{part}=True`.")
    if options.report is not None:
        raise ValueError(f"{source} and `report` both name a report. Give one of them.")
    model = options.model
    if is_checkpoint(source) and model.encoder and not model.checkpoint:
        model = replace(model, checkpoint=str(source))
    return replace(options, report=str(source), model=model)


def _push(options: Pushing, repository: str) -> Push:
    how: dict[str, Any] = {"private": not options.public, "create_pr": options.create_pr, "dry_run": options.dry_run}
    if "" in (options.verifier, options.gallery):
        raise ValueError("Give the folder of the verifier or the gallery after its flag.")
    if options.report is None:
        console.warn_of_idle(options, ["name"], "without a report")
    if options.model.encoder is None and (options.model != Model() or options.base_model or options.samples):
        raise ValueError("The options of an encoder need `encoder`, which names the model to send.")
    report = None if options.report is None else _report(Path(options.report).expanduser(), options.name)
    if not (options.model.encoder or options.verifier or options.gallery) and report is not None:
        if is_checkpoint(options.report or ""):
            console.say("This sends the checkpoint's report, and not its weights. To send those, give `encoder`.")
        return report.push_to_hub(repository, name=options.name, **how)
    if isinstance(report, comparison.Comparison):
        raise ValueError(
            f"{options.report} is a comparison. Give the folder of one contender's report, which is in it."
        )
    from cove_lightning.deploy.gallery.gallery import Gallery
    from cove_lightning.deploy.verifier.verifier import Verifier
    from cove_lightning.publishing import publish

    verifier = Verifier.from_pretrained(Path(options.verifier)) if options.verifier else None
    gallery = Gallery.from_pretrained(Path(options.gallery)) if options.gallery else None
    deployed = [each for each in (verifier, gallery) if each is not None]
    if len(deployed) == 1 and report is None and not options.model.encoder:
        return deployed[0].push_to_hub(repository, **how)
    extras: dict[str, Any] = {"name": options.name, "base_model": options.base_model, "samples": options.samples or ()}
    encoder = _encoder(options, next((each.encoder for each in deployed), report and report.encoder))
    return publish(repository, encoder=encoder, report=report, verifier=verifier, gallery=gallery, **extras, **how)


def _report(source: Path, name: str) -> Report | comparison.Comparison:
    if (source / comparison.FILE).exists() and not (source / FILE).exists():
        return comparison.Comparison.load(source)
    return of_checkpoint(source, name, or_default=True) if is_checkpoint(source) else Report.load(source)


def _encoder(options: Pushing, recorded: Any) -> Any:
    """Load the named encoder. Unless flags choose its options, they are those that the other parts recorded."""
    if options.model.encoder is None:
        return None
    from cove_lightning.cli import preparing
    from cove_lightning.encoders.loading import load_encoder

    if recorded and recorded.get("weights") and not preparing.chosen_options(options.model):
        return preparing.recorded_encoder(recorded, options.model)
    versions.hide_loading_bars()
    settings: dict[str, Any] = asdict(options.model) | {"modality": options.modality}
    if recorded and not recorded.get("weights") and not preparing.chosen_options(options.model):  # as in training
        settings |= {key: recorded[key] for key in OPTIONS if key in recorded}
    return load_encoder(settings.pop("encoder"), **settings)
