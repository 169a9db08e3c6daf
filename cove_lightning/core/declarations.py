"""Options, each declared once with its default, check and help. The commands build their flags from these."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

from cove_lightning.core import options

Check = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Declaration:
    """`check` takes an option's name and value, and returns the value in built-in types. `flag` is for argparse."""

    help: str
    check: Check | None
    flag: Mapping[str, Any]


@dataclass(frozen=True)
class Section:
    """Options that are held together in one field, less those that the holder declares in its own way."""

    kind: type["Options"]
    title: str | None
    without: tuple[str, ...]


def option(default: Any, help: str, check: Check | None = None, **flag: Any) -> Any:
    """A field of `Options`. A default of None means that the option may be left out, and is not checked."""
    if check is None and "choices" in flag:
        check = partial(options.choice, choices=flag["choices"])
    return field(default=default, metadata={Declaration: Declaration(help, check, flag)})


def switch(help: str, *, default: bool = False) -> Any:
    """An option that is on or off."""
    return option(default, help, lambda _, value: bool(value))


def like(owner: type["Options"], name: str, help: str | None = None, **flag: Any) -> Any:
    """The option that `owner` declares, perhaps with help that suits another command."""
    original = next(each for each in fields(owner) if each.name == name)
    declared = original.metadata[Declaration]
    changed = replace(declared, help=help or declared.help, flag={**declared.flag, **flag})
    return field(default=original.default, metadata={Declaration: changed})


def section(kind: type["Options"], title: str | None = None, *, without: tuple[str, ...] = ()) -> Any:
    """A field that holds other `Options`, which `--help` lists under `title`."""
    return field(default_factory=kind, metadata={Section: Section(kind, title, without)})


def whole(least: int, most: int | None = None) -> Check:
    """The check of a whole number."""
    return partial(options.whole, least=least, most=most)


def several(check: Check) -> Check:
    """The check of an option that takes one value or several, which become a tuple without repeats."""

    def each(name: str, values: Any) -> tuple[Any, ...]:
        if not options.listed(values):
            raise ValueError(f"{name} is empty. Give at least one value.")
        return tuple(dict.fromkeys(check(name, value) for value in options.listed(values)))

    return each


@dataclass(frozen=True, kw_only=True)
class Options:
    """Declared options. They are checked whenever they are made, so holding one means that it is usable."""

    def __post_init__(self) -> None:
        for each in fields(self):
            declared, value = each.metadata.get(Declaration), getattr(self, each.name)
            if declared and declared.check and not (value is None and each.default is None):
                object.__setattr__(self, each.name, declared.check(each.name, value))

    @classmethod
    def among(cls, values: Mapping[str, Any], **changes: Any) -> Self:
        """These options from a flat mapping that may hold others too, such as a function's arguments."""
        values, own = {**values, **changes}, {}
        for each in fields(cls):
            if inner := each.metadata.get(Section):
                own[each.name] = inner.kind.among({key: values[key] for key in values if key not in inner.without})
            elif each.name in values:
                own[each.name] = values[each.name]
        return cls(**own)

    @classmethod
    def declared(cls, title: str | None = None) -> Iterator[tuple[str | None, Field[Any]]]:
        """Every option, those of sections too, with the title that it is listed under."""
        for each in fields(cls):
            if inner := each.metadata.get(Section):
                nested = inner.kind.declared(inner.title or title)
                yield from ((heading, member) for heading, member in nested if member.name not in inner.without)
            elif Declaration in each.metadata:
                yield title, each
