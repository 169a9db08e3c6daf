"""`cove push`."""

from pathlib import Path
from typing import Any

from cove_lightning.cli import console
from cove_lightning.cli.requests import Pushing
from cove_lightning.hub.remote import CARD
from cove_lightning.report import comparison
from cove_lightning.report.in_checkpoints import is_checkpoint
from cove_lightning.report.render.elements import printable
from cove_lightning.report.report import FILE, Report, of_checkpoint


def run(options: Pushing) -> int:
    """Push a report or a comparison or, only when told to, a verifier or a gallery."""
    folder = Path(options.folder).expanduser()
    how: dict[str, Any] = {"private": not options.public, "create_pr": options.create_pr, "dry_run": options.dry_run}
    if options.verifier and options.gallery:
        raise ValueError("Set `verifier=True` or `gallery=True`, and push the other to its own repository.")
    if options.gallery:
        from cove_lightning.deploy.gallery.gallery import Gallery

        console.warn_of_idle(options, ["name"], "with `gallery=True`, since a repository holds one gallery")
        push = Gallery.from_pretrained(folder).push_to_hub(options.repository, **how)
    elif options.verifier:
        from cove_lightning.deploy.verifier.verifier import Verifier

        console.warn_of_idle(options, ["name"], "with `verifier=True`, since a repository holds one verifier")
        push = Verifier.from_pretrained(folder).push_to_hub(options.repository, **how)
    elif (folder / "verifier.json").exists() and not (folder / FILE).exists():
        raise ValueError(f"{folder} is a verifier, which holds embeddings. To push those, set `verifier=True`.")
    elif (folder / "gallery.json").exists() and not (folder / FILE).exists():
        raise ValueError(f"{folder} is a gallery, which holds embeddings and names. To push those, set `gallery=True`.")
    elif (folder / comparison.FILE).exists() and not (folder / FILE).exists():
        push = comparison.Comparison.load(folder).push_to_hub(options.repository, name=options.name, **how)
    elif is_checkpoint(folder):
        report = of_checkpoint(folder, options.name, or_default=True)
        push = report.push_to_hub(options.repository, name=options.name, **how)
    else:
        push = Report.load(folder).push_to_hub(options.repository, name=options.name, **how)
    if push.url:
        print(push.url)
        return 0
    console.say(f"Nothing was sent. A push would write these files, and this card, to {options.repository}:")
    print(*(f"{path} ({len(content):,} bytes)" for path, content in push.files.items()), "", sep="\n")
    print(*map(printable, push.files[CARD].decode().splitlines()), sep="\n")
    return 0
