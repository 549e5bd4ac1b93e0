"""A digest of the code and data that make a part, so that a rerun can tell whether the part is still right.

Pickle alone names a function without saying what it does. Here the user's own functions and classes count by their
code, defaults, closures and the globals they use. Whatever cannot be described never matches, which is the safe side.
"""

import functools
import hashlib
import os
import pickle
import sys
import sysconfig
from types import CodeType, FunctionType, ModuleType
from typing import Any

_CACHED: Any = type(functools.cache(print))
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def digest(value: Any) -> str:
    sink = _Sink()
    try:
        _Describer(sink).dump(value)
    except Exception:  # Objects raise what they like when they cannot be pickled.
        return os.urandom(16).hex()
    return sink.hash.hexdigest()[:32]


class _Sink:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, data: bytes) -> None:
        self.hash.update(data)


class _Describer(pickle.Pickler):
    def __init__(self, sink: _Sink) -> None:
        super().__init__(sink, 4)
        self._seen: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return _file_stamp(value)
        if type(value) in (set, frozenset):
            return sorted(map(digest, value))
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, ModuleType):
            return value.__name__.encode(), _is_users(value.__name__) and getattr(value, "__file__", None)
        if isinstance(value, FunctionType | type) and _is_users(value.__module__):
            again = id(value) in self._seen
            self._seen[id(value)] = value
            return value.__qualname__.encode(), again or _contents(value)
        return [value.__wrapped__] if isinstance(value, _CACHED) else None


def _file_stamp(path: str | os.PathLike[str]) -> bytes | None:
    """The path of a local file stands for its content too."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return os.fsencode(os.path.abspath(path)) + b" %d %d" % (status.st_size, status.st_mtime_ns)


def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if module not in sys.modules or module == "__main__":
        return True
    return file is not None and not file.startswith(_LIBRARIES) and module.partition(".")[0] != "streambatch"


def _contents(value: FunctionType | type) -> Any:
    if isinstance(value, type):
        members = {name: item for name, item in vars(value).items() if callable(item) or not name.startswith("_")}
        return value.__bases__, {
            name: getattr(item, "fget", getattr(item, "__func__", item)) for name, item in members.items()
        }
    used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used


def _names(code: CodeType) -> list[str]:
    inner = (name for const in code.co_consts if isinstance(const, CodeType) for name in _names(const))
    return [*code.co_names, *inner]
