"""Settings are frozen dataclasses. This module declares their fields, checks their values and changes them by name."""

import dataclasses
import difflib
import math
import re
import tomllib
import types
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any, ClassVar, Literal, Self, Union, get_args, get_origin

from ttn_fast.errors import InputError


def setting(
    default: Any, doc: str, *, least: float | None = None, most: float | None = None, before: Any = None
) -> Any:
    """`before` is what a stored result that lacks the setting counts as having: the value that gives the old behaviour.

    It is `default` unless given, so give it when a default changes, or a new setting's changes what is computed.
    """
    about = {"doc": doc, "least": least, "most": most, "before": default if before is None else before}
    return dataclasses.field(default=default, metadata=about)


@dataclasses.dataclass(frozen=True)
class Settings:
    """One section of a recipe. An instance that exists is valid."""

    section: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, list):  # JSON and TOML have no tuples
                object.__setattr__(self, field.name, value := tuple(value))
            name, least, most = self._name(field.name), field.metadata["least"], field.metadata["most"]
            if not _fits(value, field.type):
                raise InputError(f"{name} must be {describe(field.type)}, not {value!r}.")
            for number in value if isinstance(value, tuple) else [value]:
                if least is not None and number != "auto" and number < least:
                    raise InputError(f"{name} must be at least {least}, not {number}.")
                if most is not None and number != "auto" and number > most:
                    raise InputError(f"{name} must be at most {most}, not {number}.")

    def by_name(self) -> dict[str, Any]:
        """`section.key` → value, as a manifest stores it."""
        return self._named(dataclasses.asdict(self))

    def changed(self, values: Mapping[str, Any]) -> Self:
        """A copy with those `section.key` values that belong to this section."""
        own = self.by_name()
        return dataclasses.replace(self, **{name.split(".")[-1]: values[name] for name in values if name in own})

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> Self:
        """This section of a manifest's settings."""
        return cls().changed(completed(values))

    @classmethod
    def _name(cls, key: str) -> str:
        return f"{cls.section}.{key}" if cls.section else key

    @classmethod
    def _named(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {cls._name(key): list(value) if isinstance(value, tuple) else value for key, value in values.items()}


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, with each setting that they lack at its value from `before` it was added."""
    values: dict[str, Any] = {}
    for section in Settings.__subclasses__():
        values |= section._named({field.name: field.metadata["before"] for field in dataclasses.fields(section)})
    return values | dict(stored)


def parse_assignment(text: str) -> tuple[str, Any]:
    """`section.key=value`, where the value is TOML or a bare word."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--set takes section.key=value, such as train.steps=1000, not {text!r}.")
    if quoted := re.fullmatch(r"(['\"])(.*)\1", value):
        return name, quoted[2]
    try:
        return name, tomllib.loads(f"value = {value.lower()}")["value"]
    except (ValueError, RecursionError):
        try:
            return name, float(value)  # ".5"
        except ValueError:
            return name, value


def checked_seed(seed: int) -> int:
    if not (isinstance(seed, Integral) and 0 <= seed < 2**32):
        raise InputError(f"The seed must be from 0 to {2**32 - 1}, not {seed!r}.")
    return int(seed)


def suggestion(name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def describe(kind: Any) -> str:
    origin, members = get_origin(kind), get_args(kind)
    if origin is Literal:
        return " or ".join(map(str, members))
    if origin in (Union, types.UnionType):
        return " or ".join(map(describe, members))
    if origin is tuple:
        return f"a list of {len(members)} whole numbers"
    return {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[kind]


def _fits(value: Any, kind: Any) -> bool:
    origin, members = get_origin(kind), get_args(kind)
    if origin is Literal:
        return value in members
    if origin in (Union, types.UnionType):
        return any(_fits(value, member) for member in members)
    if origin is tuple:
        return isinstance(value, tuple) and len(value) == len(members) and all(map(_fits, value, members))
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is kind
