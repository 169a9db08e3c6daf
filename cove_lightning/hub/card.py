"""Edits to a model card. They splice text, so that whatever is not ours stays byte for byte as it was."""

import re
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import compress
from typing import Any

import yaml

OWNER = "cove-lightning"
INDEX = "model-index"
_FRONT_MATTER = re.compile(r"\A(\ufeff?\s*---[ \t]*\r?\n)(.*?)(^---[ \t]*\r?$)", re.DOTALL | re.MULTILINE)
_TITLE = re.compile(r"\s*?^# .*\n|\r?\n?", re.MULTILINE)
_SOURCE = re.compile(rf"{OWNER} \((.+)\)")
_OUR_ARGUMENT = "cove_report"


def python_block(code: str) -> str:
    """Return code as a card shows it."""
    return f"```python\n{code}\n```"


def with_section(card: str, name: str, section: str | None, *, at_top: bool = False) -> str:
    """Return the card with our section called `name` replaced, or with None removed.

    A new one goes at the end or, with `at_top`, under the front matter and any title.
    """
    start, end = (f"<!-- {OWNER}:{name}:{edge} -->" for edge in ("start", "end"))
    marked = "" if section is None else _in_style_of(card, f"{start}\n{section.strip()}\n{end}")
    # Only a marker that opens a line counts, since a name in the front matter may quote one.
    starts, ends = (list(re.finditer(f"^{re.escape(marker)}", card, re.MULTILINE)) for marker in (start, end))
    if not starts and not ends:
        front = _FRONT_MATTER.match(card)
        top = _TITLE.match(card, front.end() if front else card.startswith("\ufeff"))
        above = card[: top.end()] if at_top and top else card
        gap = "" if not above.strip("\ufeff") else "\n" if above.endswith("\n") else "\n\n"
        ending = "\n\n" if card[len(above) :].strip() else "\n"
        return (
            above + _in_style_of(card, gap) + marked + _in_style_of(card, ending) + card[len(above) :]
            if marked
            else card
        )
    if len(starts) != 1 or len(ends) != 1 or starts[0].start() > ends[0].start():
        raise ValueError(f"The card must have {start} and then {end}, each opening one line. Mend or delete them.")
    return card[: starts[0].start()] + marked + card[ends[0].end() :]


def metadata_of(card: str) -> dict[Any, Any]:
    """Return the content of a card's front matter."""
    found: dict[Any, Any] = {}

    def read(front: str) -> str:
        found.update(_load(front))
        return front

    _with_front_matter(card, read)
    return found


def with_metadata(card: str, values: Mapping[str, Any]) -> str:
    """Return the card with these keys of its front matter set. A list is added to, and None removes a key."""

    def edit(front: str) -> str:
        for key, value in values.items():
            before = _load(front)
            if isinstance(value, list):
                present = before.get(key) or []
                present = present if isinstance(present, list) else [present]
                value = [*present, *(each for each in value if each not in present)]
            if before.get(key) != value:
                front = _checked(_with_key(front, key, value), before | {key: value}, key)
        return front

    return _with_front_matter(card, edit)


def with_result(card: str, model: str, name: str, result: dict[str, Any] | None, url_of: Callable[[str], str]) -> str:
    """Return the card with our result called `name` replaced by `result`, in the first entry of its `model-index`.

    Args:
        model: The name of that entry, if the card has none yet.
        url_of: From the name of a result to the address of its report.
    """

    def signed(own: dict[str, Any], own_name: str, metrics: list[Any]) -> dict[str, Any]:
        # huggingface_hub merges results of one data set under the first one's source, and keeps each metric's `args`.
        marked = [each | {"args": {_OUR_ARGUMENT: own_name}} for each in metrics if isinstance(each, dict)]
        return deepcopy(own) | {"metrics": marked, "source": {"name": f"{OWNER} ({own_name})", "url": url_of(own_name)}}

    def edit(front: str) -> str:
        before = _load(front)
        entries = before.get(INDEX) or []
        if not isinstance(entries, list) or (entries and not isinstance(entries[0], dict)):
            raise ValueError(f"The card's {INDEX} must be a list of models. Mend it first.")
        doomed = [[name in _metrics_by_name(each) for each in _results(entry)] for entry in entries]
        added = [
            signed(each, other, metrics)
            for entry in entries
            for each in _results(entry)
            for other, metrics in _metrics_by_name(each).items()
            if name in _metrics_by_name(each) and other != name
        ]
        added += [signed(result, name, result.get("metrics", []))] if result else []
        if not added and not any(map(any, doomed)):
            return front
        wanted = _wanted_entries(entries, doomed, added) if entries else [{"name": model, "results": added}]
        after = before | {INDEX: wanted or None}
        with suppress(ValueError, yaml.YAMLError):
            return _checked(_spliced(front, doomed, added), after, INDEX)
        return _checked(_with_key(front, INDEX, wanted or None), after, INDEX)

    return _with_front_matter(card, edit)


def _with_front_matter(card: str, edit: Callable[[str], str]) -> str:
    match = _FRONT_MATTER.match(card)
    try:
        edited = edit(match[2] if match else "")
    except yaml.YAMLError as error:
        raise ValueError(f"The card's front matter is not YAML that can be edited safely: {error}") from None
    if match:
        return (
            match[1] + _in_style_of(card, edited.replace("\r\n", "\n")) + card[match.start(3) :]
            if edited != match[2]
            else card
        )
    return _in_style_of(card, f"---\n{edited}---\n\n") + card.removeprefix("\ufeff") if edited else card


def _checked(front: str, wanted: dict[str, Any], key: str) -> str:
    """Return edited front matter, or refuse it unless it holds just what is wanted."""
    if _dump({key: None} | _load(front)) != _dump({key: None} | wanted):
        raise ValueError(f"The card's {key} cannot be edited without changing other metadata. Simplify its YAML.")
    return front


def _with_key(front: str, key: str, value: Any) -> str:
    """Return front matter with one key written afresh, or removed for None."""
    text = "" if value is None else _dump({key: value})
    if key not in _load(front):
        return front + text
    name, node = _field(yaml.compose(front), key)
    return front[: name.start_mark.index] + text + front[_end(front, node) :]


def _wanted_entries(entries: list[Any], doomed: list[list[bool]], added: list[Any]) -> list[Any]:
    """Return the entries without the doomed results, and with the added ones in the first. Emptied entries go."""
    wanted = []
    for place, (entry, flags) in enumerate(zip(entries, doomed, strict=True)):
        kept = [each for each, flag in zip(_results(entry), flags, strict=True) if not flag] + added * (place == 0)
        if not any(flags) and not (added and place == 0):
            wanted.append(entry)
        elif kept:
            wanted.append(entry | {"results": kept})
    return wanted


def _spliced(front: str, doomed: list[list[bool]], added: list[Any]) -> str:
    """Return front matter with only our own lines changed. It raises where a list has no lines of its own to keep."""
    if not doomed or not doomed[0]:
        raise ValueError("There is no list to add to.")
    index = _field(yaml.compose(front), INDEX)[1]
    lists = [_field(node, "results")[1] if flags else None for node, flags in zip(index.value, doomed, strict=True)]
    if any(node is not None and node.flow_style for node in (index, *lists)):
        raise ValueError("A list is in brackets.")
    edited = front
    for place, (node, flags, listed) in reversed(list(enumerate(zip(index.value, doomed, lists, strict=True)))):
        if listed is None:
            continue
        if added and place == 0:
            end = _end(front, listed)
            edited = edited[:end] + textwrap.indent(_dump(added), " " * listed.start_mark.column) + edited[end:]
        is_emptied = all(flags) and not (added and place == 0)
        for item in [node] if is_emptied else reversed(list(compress(listed.value, flags))):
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


def _metrics_by_name(result: Any) -> dict[str, list[Any]]:
    """Return a result's metrics by the name of the push that wrote each. It is empty unless the result is ours."""
    source = result.get("source") if isinstance(result, dict) else None
    signed = _SOURCE.fullmatch(str(source.get("name"))) if isinstance(source, dict) else None
    if signed is None:
        return {}
    found: dict[str, list[Any]] = {signed[1]: []}
    for metric in result.get("metrics") if isinstance(result.get("metrics"), list) else ():
        arguments = metric.get("args") if isinstance(metric, dict) else None
        name = arguments.get(_OUR_ARGUMENT) if isinstance(arguments, dict) else None
        found.setdefault(name if isinstance(name, str) else signed[1], []).append(metric)
    return found


def _load(front: str) -> dict[Any, Any]:
    try:
        loaded = yaml.safe_load(front) or {}
    except (ValueError, LookupError, AttributeError) as error:  # PyYAML lets these out, as for the date 2024-13-01
        raise yaml.YAMLError(f"a value is not a valid date, number or boolean ({error})") from None
    if not isinstance(loaded, dict):
        raise ValueError("The card's front matter must be a mapping. Mend it first.")
    return loaded


class _Dumper(yaml.SafeDumper):
    """Escapes line breaks in texts. Written as they are, Unicode's other line breaks would not read back."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def _dump(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


def _in_style_of(card: str, text: str) -> str:
    return text.replace("\n", "\r\n") if "\r\n" in card else text
