"""A name for a function that changes with what the function does, and is the same in every process."""

import io
import pickle
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def function_digest(function: Callable[..., Any]) -> str:
    """Hash the code, and the values and the user's other functions that it refers to.

    Installed libraries count by name only, and files that the function opens do not count.
    """
    return xxhash.xxh3_128_hexdigest(_described(function, []))


def _described(value: Any, seen: list[Any]) -> bytes:
    out = io.BytesIO()
    _Describer(out, seen).dump(value)
    return out.getvalue()


class _Describer(pickle.Pickler):
    """Pickles what pickle can, and describes the rest. Nothing ever loads the result."""

    def __init__(self, out: io.BytesIO, seen: list[Any]) -> None:
        super().__init__(out, protocol=4)
        self._seen = seen

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # Equal strings are one object in one process and several in another.
            return value.encode("utf-8", "surrogatepass")
        if type(value) in (set, frozenset):
            return sorted(_described(item, list(self._seen)) for item in value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, FunctionType | type | ModuleType):
            name = getattr(value, "__qualname__", value.__name__)
            if any(value is other for other in self._seen):
                return tuple, ([name],)
            self._seen.append(value)
            return tuple, ([name, self._definition(value)],)
        if isinstance(value, CodeType):
            return tuple, ([value.co_code, value.co_consts, value.co_names, value.co_argcount],)
        if callable(value) and isinstance(getattr(value, "__dict__", {}).get("__wrapped__"), FunctionType):
            return tuple, ([value.__wrapped__],)
        if isinstance(value, staticmethod | classmethod | property):
            return tuple, ([value.fget if isinstance(value, property) else value.__func__],)
        return _reduced(value)

    def _definition(self, value: FunctionType | type | ModuleType) -> Any:
        if isinstance(value, ModuleType):
            return None
        if isinstance(value, type):
            if value.__module__ != "__main__" and _is_installed(sys.modules.get(value.__module__)):
                return value.__module__
            return value.__bases__, [pair for pair in vars(value).items() if not _is_plumbing(*pair)]
        cells = [_contents(cell) for cell in value.__closure__ or ()]
        if value.__code__.co_filename.startswith(_INSTALLED):
            return value.__module__, cells
        names = sorted(set(_names(value.__code__)))
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        modules = [module for module in used + cells if isinstance(module, ModuleType) and not _is_installed(module)]
        used += [vars(module)[name] for module in modules for name in names if name in vars(module)]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used


def _reduced(value: Any) -> Any:
    """How pickle would take an object apart, or just its type if it cannot: a lock, say, or an open file."""
    if isinstance(value, re.Pattern):
        return tuple, ([value.pattern, value.flags],)
    if isinstance(value, MethodType):
        return tuple, ([value.__func__, value.__self__],)
    try:
        parts = value.__reduce_ex__(4)
    except Exception:
        return tuple, ([type(value)],)
    if isinstance(parts, str):
        return tuple, ([parts],)
    # As state, so that an object may refer to itself.
    return tuple, (), [list(part) if isinstance(part, Iterator) else part for part in parts]


def _is_installed(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return file.startswith(_INSTALLED) if file else getattr(module, "__name__", "") != "__main__"


def _is_plumbing(name: str, value: Any) -> bool:
    return name.startswith(("__", "_abc_")) and not isinstance(value, FunctionType)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
