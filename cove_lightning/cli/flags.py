"""Flags made from declared options, and options made from parsed flags."""

import argparse
import re
from collections.abc import Collection, Sequence
from dataclasses import Field
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Any, NoReturn, get_args, get_origin

from jsonargparse import ArgumentParser, DefaultHelpFormatter

from cove_lightning.core import options
from cove_lightning.core.declarations import Declaration, Options

_KINDS = {"float": "a number, such as 0.01 or 1e-3", "int": "a whole number", "str": "text"}


class _Help(DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        shown = action.default not in (None, False, [], argparse.SUPPRESS) or (
            action.default == 0 and action.nargs != 0
        )
        default = " ".join(map(str, options.listed(action.default)))
        return f"{action.help or ''} (default: {default})" if shown else action.help or ""


class Parser(ArgumentParser):
    """One command's parser. A mistake raises a ValueError."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=_Help, print_config=None, allow_abbrev=False, **settings)
        self._negated: set[str] = set()

    def add_options(self, kind: type[Options], *, several: Collection[str] = ()) -> None:
        """Add a flag for each declared option. Those named in `several` take a list here."""
        headings: dict[str | None, Any] = {None: self}
        named: set[str] = set()
        for title, option in kind.declared():
            if option.name in named:  # two sections may read one flag
                continue
            named.add(option.name)
            if title not in headings:
                headings[title] = self.add_argument_group(title)
            self._add(headings[title], option, option.name in several)

    def values(self, parsed: Any) -> dict[str, Any]:
        """What was parsed, by the names of the options."""
        values: dict[str, Any] = parsed.as_dict()
        return values | {name: not values.pop(f"no_{name}") for name in self._negated if f"no_{name}" in values}

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        message = re.sub(r'Parser key "(\w+)"( element \d+)?:\s*', r"`\1`: ", message)
        message = re.sub(r"a <class '(\w+)'>", lambda match: _KINDS.get(match[1], match[1]), message)
        raise ValueError(f"{message.strip().rstrip('.')}. See {self.prog} --help.")

    def require_single_lists(self, arguments: Sequence[str]) -> None:
        """Refuse a repeated flag that takes several values, whose first ones would be dropped."""
        flags = [argument.partition("=")[0] for argument in arguments]
        for action in self._actions:
            if action.nargs == "+" and flags.count(flag := action.option_strings[0]) > 1:
                self.error(f"Give {flag} once, with all its values: {flag} A B")

    def _add(self, heading: Any, option: Field[Any], several: bool) -> None:
        declared: Declaration = option.metadata[Declaration]
        flag, name = dict(declared.flag), option.name.replace("_", "-")
        if isinstance(option.default, bool):
            self._negated |= {option.name} if option.default else set()
            heading.add_argument(f"--{'no-' * option.default}{name}", action="store_true", help=declared.help)
            return
        kind, listed = _value_type(option.type)
        if flag.pop("positional", False):
            heading.add_argument(option.name, help=declared.help, **flag)
            return
        if "choices" not in flag:
            flag["type"] = kind
        if listed or several:
            flag.setdefault("nargs", "+")
        if option.default is not None:
            flag["default"] = options.listed(option.default) if listed or several else option.default
        heading.add_argument(f"--{name}", *flag.pop("aliases", ()), help=declared.help, **flag)

    def _check_value_key(self, action: argparse.Action, value: Any, *arguments: Any, **keywords: Any) -> Any:
        # A config may give one value where the flag takes several.
        several = action.nargs == "+" and isinstance(value, str | int | float)
        return super()._check_value_key(action, [value] if several else value, *arguments, **keywords)


def _value_type(annotation: Any) -> tuple[Any, bool]:
    """The type of one value, and whether the option holds several."""
    if isinstance(annotation, UnionType):
        annotation = reduce(or_, (each for each in get_args(annotation) if each is not NoneType))
    return (get_args(annotation)[0], True) if get_origin(annotation) in (tuple, Sequence) else (annotation, False)
