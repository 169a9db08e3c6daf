"""Each public docstring lists every argument, since the API reference is built from them."""

import dataclasses
import inspect
import re

import pytest

import cove_lightning


def entries(documented, title):
    """The names that a section of a docstring lists."""
    section = re.search(rf"^{title}:\n((?:    .*\n?)+)", inspect.getdoc(documented) or "", re.MULTILINE)
    return re.findall(r"^    \**(\w+):", section[1], re.MULTILINE) if section else []


def is_record(kind):
    return dataclasses.is_dataclass(kind) or issubclass(kind, tuple)


def public_callables():
    for name in cove_lightning.__all__:
        public = getattr(cove_lightning, name)
        if not inspect.isclass(public):
            yield pytest.param(public, id=name)
            continue
        if "__init__" in vars(public) and not is_record(public):
            yield pytest.param(public, id=name)
        foreign = [base for base in public.__mro__ if not base.__module__.startswith("cove_lightning")]
        for member, method in inspect.getmembers(public, inspect.isroutine):
            if member.startswith("_") or not (getattr(method, "__module__", None) or "").startswith("cove_lightning"):
                continue
            # A hook of Lightning's that has no docstring of ours is described by Lightning.
            if method.__doc__ or not any(hasattr(base, member) for base in foreign):
                yield pytest.param(method, id=f"{name}.{member}")


@pytest.mark.parametrize("function", list(public_callables()))
def test_a_docstring_lists_the_arguments_of_the_signature(function):
    assert function.__doc__
    assert entries(function, "Args") == [name for name in inspect.signature(function).parameters if name != "self"]


PUBLIC = [getattr(cove_lightning, name) for name in cove_lightning.__all__]


@pytest.mark.parametrize("kind", [each for each in PUBLIC if inspect.isclass(each) and is_record(each)])
def test_a_record_lists_its_fields(kind):
    fields = {name for name in inspect.signature(kind).parameters if not name.startswith("_")}
    assert fields <= set(entries(kind, "Attributes"))
