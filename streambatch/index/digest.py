"""Names for functions that change with what the function does, and are the same in every process.

Pickle alone names a function without saying what it does. So code counts in one of three ways:

- The user's own, which lies in the folder of the script or in the working folder, counts by its bytecode, defaults,
  closures and all the globals that it uses.
- A library that an installer has put anywhere counts by name.
- Any other package (an editable install, PYTHONPATH) counts by its source files, and by the public globals that its
  functions use. Its private ones, such as caches and handles, tend to differ between processes.
"""

import copyreg
import os
import pickle
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from operator import itemgetter
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import xxhash

from streambatch.core.values import is_tensor

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


def function_digest(function: Any) -> str:
    """For results that are also tried out. Files do not count, and what cannot be pickled counts by its type."""
    return _digest(function, [], strict=False)


def strict_digest(value: Any) -> str:
    """For results that are taken on trust, so it errs towards a change.

    A local file's path stands for its size and time too, all code that is not installed counts as the user's own, and
    a value that cannot be pickled never matches.
    """
    try:
        return _digest(value, [], strict=True)
    except Exception:  # Objects raise what they like when they cannot be pickled.
        return os.urandom(16).hex()


def _digest(value: Any, seen: list[Any], strict: bool) -> str:
    digest = xxhash.xxh3_128()
    _Describer(SimpleNamespace(write=digest.update), seen, strict).dump(value)
    return digest.hexdigest()


class _Describer(pickle.Pickler):
    """Pickles what pickle can, and describes the rest. Nothing ever loads the result."""

    def __init__(self, out: Any, seen: list[Any], strict: bool) -> None:
        super().__init__(out, protocol=4)
        self._seen, self._strict = seen, strict
        self._sorted: dict[int, tuple[Any, list[Any]]] = {}

    def persistent_id(self, value: Any) -> Any:
        if self._strict and isinstance(value, str | os.PathLike) and os.path.isfile(value):
            status = os.stat(value)
            return os.fsencode(os.path.abspath(value)), status.st_size, status.st_mtime_ns
        if type(value) is str:  # Equal strings are one object in one process and several in another.
            return value.encode("utf-8", "surrogatepass")
        if type(value) in (set, frozenset):
            return sorted(_digest(item, list(self._seen), self._strict) for item in value)
        if type(value) is dict and not self._strict:
            return self._sorted_items(value)
        return None

    def _sorted_items(self, mapping: dict[Any, Any]) -> list[Any] | None:
        """A vocabulary that came out of a set or a hash table has another order in each process."""
        if id(mapping) not in self._sorted:  # One list for each dict, or a dict that holds itself would never end.
            try:
                self._sorted[id(mapping)] = mapping, sorted(mapping.items(), key=itemgetter(0))
            except TypeError:
                return None
        return self._sorted[id(mapping)][1]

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
        if isinstance(value, MethodType):
            return tuple, ([value.__func__, value.__self__],)
        return self._reduced(value)

    def _definition(self, value: FunctionType | type | ModuleType) -> Any:
        if isinstance(value, ModuleType):
            if self._strict:
                return None if _is_installed(value) else getattr(value, "__file__", None)
            return self._library(vars(value))
        if isinstance(value, type):
            module = sys.modules.get(value.__module__)
            if module and value.__module__ != "__main__" and _is_installed(module):
                return value.__module__
            if module and (library := self._library(vars(module))):
                return value.__module__, library
            return value.__bases__, [pair for pair in vars(value).items() if not _is_plumbing(*pair)]
        cells = [_contents(cell) for cell in value.__closure__ or ()]
        if _is_installed_file(value.__code__.co_filename):
            return value.__module__, cells
        names = sorted(set(_names(value.__code__)))
        used = {name: value.__globals__[name] for name in names if name in value.__globals__}
        if library := self._library(value.__globals__):
            public = [one for name, one in used.items() if not name.startswith("_") or isinstance(one, FunctionType)]
            reached = [library, *cells, *public]
        else:
            reached = [*cells, *used.values()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, self._with_attributes(reached, names)

    def _with_attributes(self, values: list[Any], names: list[str]) -> list[Any]:
        """Add what `names` may reach through modules that are not installed, as in `package.module.helper`."""
        modules: set[ModuleType] = set()
        for value in values:
            if isinstance(value, ModuleType) and value not in modules and not _is_installed(value):
                modules.add(value)
                values.extend(vars(value)[name] for name in names if name in vars(value))
        return values

    def _library(self, module: Mapping[str, Any]) -> str | None:
        """Given a module's globals, a digest of its package's files, unless it is the user's own or is installed."""
        name, file = module.get("__name__", "__main__"), module.get("__file__")
        if self._strict or name in ("__main__", "__mp_main__") or not file or _is_installed_file(file):
            return None
        path = Path(file).resolve()
        root = path.parents[min(name.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]
        script = getattr(sys.modules["__main__"], "__file__", None)
        if root == Path.cwd() or (script and root == Path(script).resolve().parent):
            return None
        while (path.parent / "__init__.py").exists() and path.parent != root:
            path = path.parent
        return _source_digest(path)

    def _reduced(self, value: Any) -> Any:
        """How pickle would take an object apart. It cannot do that with a lock, say, or an open file."""
        reduce = _tensor_parts if is_tensor(value) else copyreg.dispatch_table.get(type(value))
        try:
            parts = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            if self._strict:
                raise
            return tuple, ([type(value)],)
        if isinstance(parts, str):
            return tuple, ([parts],)
        # As state, so that an object may refer to itself.
        return tuple, (), [list(part) if isinstance(part, Iterator) else part for part in parts]


def _tensor_parts(tensor: Any) -> tuple[Any, ...]:
    """A tensor's own pickle holds its address."""
    data = tensor.detach().cpu().flatten().contiguous().view(sys.modules["torch"].uint8)
    return str(tensor.dtype), tuple(tensor.shape), data.numpy()


@cache
def _source_digest(package: Path) -> str:
    digest = xxhash.xxh3_128()
    for file in sorted(package.rglob("*.py")) if package.is_dir() else [package]:
        with suppress(OSError):  # a broken link, or a module inside an archive
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _is_installed_file(file: str) -> bool:
    path = Path(file)
    if file.startswith(_INSTALLED) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    folders = [folder for folder in map(Path, map(os.path.abspath, sys.path)) if folder in path.parents]
    return any(path.relative_to(folder).parts[0] in _installed_names(folder) for folder in folders)


@cache
def _installed_names(folder: Path) -> set[str]:
    """The packages and modules that an installer has recorded in a folder, as `pip --target` does."""
    records = (file.read_text(errors="replace") for file in folder.glob("*.dist-info/RECORD"))
    return {re.split("[/,]", line, maxsplit=1)[0] for record in records for line in record.splitlines()}


def _is_installed(module: ModuleType) -> bool:
    """A folder without `__init__.py` is a module that has a path but no file."""
    place = getattr(module, "__file__", None) or next(iter(vars(module).get("__path__", ())), None)
    return _is_installed_file(place) if place else module.__name__ != "__main__"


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
