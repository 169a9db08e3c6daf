"""`cove push`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cove_lightning.cli import console
from cove_lightning.hub.remote import CARD
from cove_lightning.render.blocks import printable
from cove_lightning.report.report import FILE, Report


def run(chosen: Mapping[str, Any]) -> int:
    """Push a report or, only when told to, a verifier."""
    folder = Path(chosen["folder"]).expanduser()
    how = {"private": not chosen["public"], "create_pr": chosen["create_pr"], "dry_run": chosen["dry_run"]}
    if chosen["verifier"]:
        from cove_lightning.verifier.verifier import Verifier

        push = Verifier.from_pretrained(folder).push_to_hub(chosen["repository"], **how)
    elif (folder / "verifier.json").exists() and not (folder / FILE).exists():
        raise ValueError(f"{folder} is a verifier, which holds embeddings. To push those, set `verifier=True`.")
    else:
        push = Report.load(folder).push_to_hub(chosen["repository"], name=chosen["name"], **how)
    if push.url:
        print(push.url)
        return 0
    console.say(f"Nothing was sent. A push would write these files, and this card, to {chosen['repository']}:")
    print(*(f"{path} ({len(content):,} bytes)" for path, content in push.files.items()), "", sep="\n")
    print(*map(printable, push.files[CARD].decode().splitlines()), sep="\n")
    return 0
