"""What a grader's verdicts depend on, so that a run never holds those of two graders.

A function is more than its code: its closure, defaults, `partial` arguments, globals and helpers count too. What lies
outside Python, such as a file or a service, cannot be seen.
"""

import dis
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

BUILT_IN = "thinklab's own grading"
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")
_DEEPEST, _MOST_NAMED_KEYS = 24, 32
Values = Iterator[tuple[str, str]]  # a name such as `config.limit`, and a text that stands for its value


class Identity(NamedTuple):
    """`values` has a digest for each thing that the grader reads, or None if the grader itself changes that thing."""

    id: str
    values: dict[str, str | None]

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Identity":
        return cls(str(stored["id"]), dict(stored["values"]))

    @classmethod
    def new(cls, name: str, values: Mapping[str, str]) -> "Identity":
        return cls(short_digest(ascii((name, sorted(values.items())))), dict(values))

    def differences(self, other: "Identity") -> list[str]:
        """The names of the values that differ, leaving out counters and caches."""
        own = tuple(name for name, value in self.values.items() if value is None)
        within = tuple(name + step for name in own for step in ".[")
        names = [name for name in {**self.values, **other.values} if name not in own and not name.startswith(within)]
        return [name for name in names if self.values.get(name) != other.values.get(name)]

    def without(self, changed: list[str]) -> "Identity":
        """With the values that changed during grading marked as the grader's own state."""
        within = tuple(name + "[" for name in changed)  # the keys of a cache may be the responses themselves
        return self._replace(values=self.values | {name: None for name in changed if not name.startswith(within)})


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def describe_code(value: Any) -> str:
    """Code without its file, line numbers, addresses or hash order."""
    if isinstance(value, CodeType):
        return ascii((value.co_code, value.co_names, [describe_code(each) for each in value.co_consts]))
    return ascii(sorted(map(ascii, value)) if isinstance(value, frozenset) else value)


@cache
def built_in_values() -> dict[str, str]:
    """Taken from the source, so that no change to a built-in grader can go unrecorded."""
    sources = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))]
    with suppress(metadata.PackageNotFoundError):
        sources.append(metadata.version("math-verify"))
    return {BUILT_IN: short_digest("".join(sources))}


def values_of(grader: Any) -> dict[str, str]:
    found: dict[str, list[str]] = {}
    for name, text in _Walk(grader).values("grader", grader, 0):
        found.setdefault(name, []).append(text)
    return {name: short_digest(ascii(texts)) for name, texts in found.items()}


class _Walk:
    """Goes through the user's own functions, classes and objects. Those of a library count by their `repr`."""

    def __init__(self, grader: Any) -> None:
        while isinstance(grader, partial):
            grader = grader.func
        self._package = _package_of(grader)
        self._seen: dict[int, Any] = {}

    def values(self, name: str, value: Any, depth: int) -> Values:
        if isinstance(value, str | bytes | int | float | None):
            yield name, hex(value) if type(value) is int else repr(value)
        elif depth < _DEEPEST and id(value) not in self._seen:
            if not isinstance(value, tuple | frozenset):
                self._seen[id(value)] = value
            if _package_of(value) == "thinklab" and (inspect.ismodule(value) or inspect.isfunction(value)):
                yield from built_in_values().items()
            text, parts = self._opened(name, value, depth + 1)
            yield name, text
            for part_name, part in parts:
                yield from self.values(part_name, part, depth + 1)

    def _opened(self, name: str, value: Any, depth: int) -> tuple[str, list[tuple[str, Any]]]:
        """A text for the value itself, and the values within it that get names of their own."""
        if isinstance(value, dict):
            items = list(value.items())
            if len(items) > _MOST_NAMED_KEYS or not all(
                isinstance(key, str) and key.isidentifier() for key, _ in items
            ):
                return ascii(sorted(self._text(item, depth) for item in items)), []
            return ascii(sorted(value)), [(f"{name}[{key!r}]", item) for key, item in items]
        if isinstance(value, list | tuple | set | frozenset):
            texts = [self._text(item, depth) for item in list(value)]
            return ascii(texts if isinstance(value, list | tuple) else sorted(texts)), []
        if isinstance(value, pd.DataFrame | pd.Series):
            return value.to_csv(), []
        if isinstance(value, np.ndarray) and value.dtype != object:
            return f"{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}", []
        if isinstance(value, re.Pattern):  # its repr is cut short
            return ascii((value.pattern, value.flags)), []
        if isinstance(value, partial):
            return "partial", [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
        if isinstance(value, FunctionType):
            return self._function(name, value)
        if isinstance(value, MethodType | BuiltinMethodType) and not isinstance(value.__self__, ModuleType | None):
            return value.__name__, [(name, getattr(value, "__func__", None)), (f"{name}.self", value.__self__)]
        if isinstance(value, ModuleType):
            return value.__name__, []
        if isinstance(value, property):
            return "property", [(name, value.fget)]
        if inner := inspect.getattr_static(value, "__wrapped__", None):
            return "wrapper", [(name, value.__func__ if isinstance(value, staticmethod | classmethod) else inner)]
        if not self._is_own(value):
            return _shown(value), []
        return self._object(name, value)

    def _function(self, name: str, function: FunctionType) -> tuple[str, list[tuple[str, Any]]]:
        code, parts = function.__code__, []
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not set yet
                parts.append((variable, cell.cell_contents))
        if not self._is_own(function, function.__globals__.get("__name__")):
            return function.__qualname__, parts
        parts += zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
        )
        parts += (function.__kwdefaults__ or {}).items()
        parts += [(f"{name}.{key}", item) for key, item in vars(function).items()]
        steps = list(_instructions(code))
        names = dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        parts += [(each, function.__globals__[each]) for each in names if each in function.__globals__]
        attributes = dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
        for variable, module in [part for part in parts if isinstance(part[1], ModuleType) and self._is_own(part[1])]:
            parts += [(f"{variable}.{each}", vars(module)[each]) for each in attributes if each in vars(module)]
        return describe_code(code), parts

    def _object(self, name: str, value: Any) -> tuple[str, list[tuple[str, Any]]]:
        """One of the user's own classes, or an instance of one."""
        if isinstance(value, type):
            members = {
                key: item for base in reversed(value.__mro__) if self._is_own(base) for key, item in vars(base).items()
            }
            wanted = [key for key in members if not key.startswith(("__", "_abc_")) or key == "__call__"]
            return value.__name__, [(f"{name}.{key}", members[key]) for key in wanted]
        slots = [
            key for key in dir(type(value)) if inspect.ismemberdescriptor(inspect.getattr_static(value, key, None))
        ]
        state = {key: getattr(value, key, None) for key in slots} | getattr(value, "__dict__", {})
        return "object", [
            (type(value).__name__, type(value)),
            *((f"{name}.{key}", item) for key, item in state.items()),
        ]

    def _text(self, value: Any, depth: int) -> str:
        return "\0".join(text for _, text in self.values("", value, depth))

    def _is_own(self, value: Any, module: str | None = None) -> bool:
        package = module.partition(".")[0] if module else _package_of(value)
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        if package in ("thinklab", *sys.stdlib_module_names):
            return False
        return package == self._package or not file.startswith(_LIBRARIES)


def _package_of(value: Any) -> str:
    owner = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
    name = value.__name__ if isinstance(value, ModuleType) else getattr(owner, "__module__", None)
    return str(name or "builtins").partition(".")[0]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _shown(value: Any) -> str:
    try:
        return _ADDRESS.sub("", repr(value))
    except Exception:
        return type(value).__name__
