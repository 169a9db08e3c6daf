"""Flags made from declared options, and options made from parsed flags."""

import argparse
import re
from collections.abc import Collection, Sequence
from dataclasses import Field
from functools import reduce
from itertools import takewhile
from operator import or_
from types import NoneType, UnionType
from typing import Any, NoReturn, get_args, get_origin

from jsonargparse import ArgumentParser, DefaultHelpFormatter

from cove_lightning.core import options
from cove_lightning.core.options import Declaration, Options

_KINDS = {"float": "a number, such as 0.01 or 1e-3", "int": "a whole number", "str": "text"}


class _Help(DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        shown = action.default not in (None, False, [], argparse.SUPPRESS) or (
            action.default == 0 and action.nargs != 0
        )
        default = " ".join(map(str, options.as_list(action.default)))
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

    @property
    def flags(self) -> dict[str, argparse.Action]:
        """What each flag does, under each of its names."""
        return {flag: action for action in self._actions for flag in action.option_strings}

    def values(self, parsed: Any) -> dict[str, Any]:
        """What was parsed, by the names of the options."""
        values: dict[str, Any] = parsed.as_dict()
        return values | {name: not values.pop(f"no_{name}") for name in self._negated if f"no_{name}" in values}

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        message = re.sub(r'Parser key "(\w+)"( element \d+)?:\s*', r"`\1`: ", message)
        message = re.sub(r"a <class '(\w+)'>", lambda match: _KINDS.get(match[1], match[1]), message)
        raise ValueError(f"{message.strip().rstrip('.')}. See {self.prog} --help.")

    def check_repeats(self, arguments: Sequence[str], once: Collection[str]) -> list[str]:
        """Refuse a repeated flag whose first values would be lost, and return a warning for each that is overridden.

        Args:
            once: The options that, like those of several values, must not be overridden.
        """
        overridden = []
        for action, values in self._given(arguments).items():
            flag = action.option_strings[0]
            if action.dest == "config" or all(each == values[-1] for each in values):
                continue
            if action.nargs == "+":
                self.error(f"Give {flag} once, with all its values: {flag} A B")
            if action.dest in once:
                self.error(f"Give {flag} once. Join what it names into one source, or run the command for each")
            overridden.append(f"{flag} is given more than once, and only the last is used: {' '.join(values[-1])}")
        return overridden

    def _given(self, arguments: Sequence[str]) -> dict[argparse.Action, list[list[str]]]:
        """The values of each flag, each time that it is given under any of its names."""
        actions = self.flags
        given: dict[argparse.Action, list[list[str]]] = {}
        values: list[str] = []
        room = 0
        for argument in takewhile(lambda each: each != "--", arguments):
            flag, joined, value = argument.partition("=")
            if action := actions.get(flag):
                values = [value] if joined else []
                given.setdefault(action, []).append(values)
                nargs = 1 if action.nargs is None else action.nargs
                room = nargs if isinstance(nargs, int) else len(arguments)
            elif len(values) < room:
                values.append(argument)
        return given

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
            flag["default"] = options.as_list(option.default) if listed or several else option.default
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
