"""Telling of all the rows that cannot be used, however many there are."""

import tempfile
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

MOST_SHOWN = 10


def summary(what: str, lines: Sequence[str], folder: Path | None = None) -> str:
    """The first few lines about some rows, and their number. Several are also written to a file, which it names.

    Args:
        what: What to call the rows, such as "Unreadable samples".
        lines: One for each row.
        folder: Where the file goes. By default that is a new temporary folder.
    """
    if len(lines) == 1:
        return lines[0]
    content = "".join(" ".join(line.splitlines()) + "\n" for line in lines).encode(errors="backslashreplace")
    try:
        folder = folder or Path(tempfile.mkdtemp(prefix="cove-"))
        folder.mkdir(parents=True, exist_ok=True)
        path = folder.absolute() / f"unusable-{sha256(content).hexdigest()[:12]}.txt"
        path.write_bytes(content)
        where = f"All are listed in {path}"
    except OSError as error:  # this must not hide the fault that is being told of
        where = f"Their list could not be written: {error}"
    return "\n".join([*lines[:MOST_SHOWN], f"{what}: {len(lines):,}. {where}"])
