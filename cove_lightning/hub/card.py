"""Edits to a model card. They splice text, so that whatever is not ours stays byte for byte as it was."""

import re
import textwrap
from typing import Any

import yaml

OWNER = "cove-lightning"
INDEX = "model-index"
_FRONT_MATTER = re.compile(r"\A(\ufeff?\s*---[ \t]*\r?\n)(.*?)(^---[ \t]*\r?$)", re.DOTALL | re.MULTILINE)


def with_section(card: str, name: str, section: str) -> str:
    """The card with our section called `name` replaced, or else added at the end."""
    start, end = (f"<!-- {OWNER}:{name}:{edge} -->" for edge in ("start", "end"))
    marked = _in_style_of(card, f"{start}\n{section.strip()}\n{end}")
    # Only a marker that opens a line counts, since a name in the front matter may quote one.
    starts, ends = (list(re.finditer(f"^{re.escape(marker)}", card, re.MULTILINE)) for marker in (start, end))
    if not starts and not ends:
        gap = "" if not card else "\n" if card.endswith("\n") else "\n\n"
        return card + _in_style_of(card, gap) + marked + _in_style_of(card, "\n")
    if len(starts) != 1 or len(ends) != 1 or starts[0].start() > ends[0].start():
        raise ValueError(f"The card must have {start} and then {end}, each opening one line. Mend or delete them.")
    return card[: starts[0].start()] + marked + card[ends[0].end() :]


def with_result(card: str, model: str, name: str, result: dict[str, Any] | None, url: str) -> str:
    """The card with our `model-index` result called `name` replaced by `result`."""
    source = f"{OWNER} ({name})"
    added = [{"name": model, "results": [result | {"source": {"name": source, "url": url}}]}] if result else []
    match = _FRONT_MATTER.match(card)
    if match is None:
        front = _in_style_of(card, f"---\n{_dump({INDEX: added})}---\n\n")
        return front + card.removeprefix("\ufeff") if added else card
    try:
        edited = _edited(match[2], source, added)
    except yaml.YAMLError as error:
        raise ValueError(f"The card's front matter is not YAML that can be edited safely: {error}") from None
    return match[1] + edited + card[match.start(3) :]


def _edited(front: str, source: str, added: list[dict[str, Any]]) -> str:
    before = _load(front)
    if not isinstance(before, dict) or not isinstance(before.get(INDEX) or [], list):
        raise ValueError(f"The card's front matter must be a mapping, and its {INDEX} a list. Mend it first.")
    entries = before.get(INDEX) or []
    if INDEX not in before:
        wanted, edited = added, front + _in_style_of(front, _dump({INDEX: added})) if added else front
    else:
        ours = [[_is_ours(result, source) for result in _results(entry)] for entry in entries]
        wanted = [
            entry | {"results": [each for each, flag in zip(entry["results"], flags, strict=True) if not flag]}
            if any(flags)
            else entry
            for entry, flags in zip(entries, ours, strict=True)
            if not (flags and all(flags))
        ] + added
        edited = _spliced(front, ours, added, wanted)
    after = _load(edited)
    if _dump(after | {INDEX: after.get(INDEX) or []}) != _dump(before | {INDEX: wanted}):
        raise ValueError(f"The card's {INDEX} cannot be edited without changing other metadata. Simplify its YAML.")
    return edited


def _spliced(front: str, ours: list[list[bool]], added: list[dict[str, Any]], wanted: list[Any]) -> str:
    key, index = _field(yaml.compose(front), INDEX)
    results = [
        _field(node, "results")[1] if any(flags) else None for node, flags in zip(index.value, ours, strict=False)
    ]
    if not ours or any(node is not None and node.flow_style for node in (index, *results)):
        # An empty or bracketed list has no lines of its own to keep.
        return front[: key.start_mark.index] + _in_style_of(front, _dump({INDEX: wanted})) + front[_end(front, index) :]

    end = _end(front, index)
    addition = textwrap.indent(_dump(added), " " * index.start_mark.column) if added else ""
    edited = front[:end] + _in_style_of(front, addition) + front[end:]
    for node, flags, listed in reversed(list(zip(index.value, ours, results, strict=True))):
        if listed is not None:
            doomed = [node] if all(flags) else [each for each, flag in zip(listed.value, flags, strict=True) if flag]
            for item in reversed(doomed):
                dash = front.rindex("-", 0, item.start_mark.index)
                edited = edited[: front.rfind("\n", 0, dash) + 1] + edited[_end(front, item) :]
    return edited


def _field(mapping: Any, name: str) -> tuple[yaml.Node, Any]:
    for key, value in reversed(mapping.value):
        if key.value == name:
            return key, value
    raise yaml.YAMLError(f"{name} comes from a merge key")


def _end(front: str, node: yaml.Node) -> int:
    """Where a node's last line ends. A block's own end mark would take in the comments after it."""
    outer = set()
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        if node in outer:
            raise yaml.YAMLError(f"{INDEX} contains itself, through an alias")
        outer.add(node)
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return front.index("\n", node.end_mark.index - 1) + 1


def _results(entry: Any) -> list[Any]:
    return entry["results"] if isinstance(entry, dict) and isinstance(entry.get("results"), list) else []


def _is_ours(result: Any, source: str) -> bool:
    return (
        isinstance(result, dict) and isinstance(result.get("source"), dict) and result["source"].get("name") == source
    )


def _load(front: str) -> Any:
    try:
        return yaml.safe_load(front) or {}
    except (ValueError, LookupError, AttributeError) as error:  # PyYAML lets these out, as for the date 2024-13-01
        raise yaml.YAMLError(f"a value is not a valid date, number or boolean ({error})") from None


class _Dumper(yaml.SafeDumper):
    """Escapes line breaks in texts. Written as they are, Unicode's other line breaks would not read back."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def _dump(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


def _in_style_of(card: str, text: str) -> str:
    return text.replace("\n", "\r\n") if "\r\n" in card else text
