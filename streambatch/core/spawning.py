"""Gets lambdas, closures and a notebook's classes to workers that are not forked, where plain pickle cannot."""

import io
import pickle
from collections import ChainMap
from functools import partial
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, MethodType
from typing import Any

import cloudpickle

from streambatch.core.main_script import before_spawning, workers_can_import

_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
_WRAP_CODE = partial, MethodType


def holds_user_code(kind: type) -> None:
    """From here on, objects of this class bring all their functions along when a worker is started with them."""
    ForkingPickler.register(kind, _reduce)


def _reduce(value: object) -> Any:
    if get_spawning_popen() is not None:
        before_spawning()
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(value)
    if not pickler.copied_code:  # then it stays one with the other objects that refer to its parts
        return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return _load, (file.getvalue(), pickler.shared)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by name whatever can be imported, so that such code uses the worker's own globals.

    Tensors and other shared memory are left to the pickler that called, since each may be passed only once.
    """

    def __init__(self, file: io.BytesIO) -> None:
        shared: list[Any] = []

        def set_aside(value: Any) -> Any:
            shared.append(value)
            return _shared_value, (len(shared) - 1,)

        own = {kind: set_aside for kind, way in _REDUCERS.items() if way is not _reduce and kind not in _WRAP_CODE}
        self.dispatch_table = ChainMap(own, cloudpickle.Pickler.dispatch_table)
        self.shared, self.copied_code = shared, False
        super().__init__(file, 5)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type) and workers_can_import(value):
            return NotImplemented
        reduced = super().reducer_override(value)
        self.copied_code |= reduced is not NotImplemented
        return reduced


def _shared_value(number: int) -> Any:
    raise pickle.UnpicklingError("only _load has the shared values")


def _load(pickled: bytes, shared: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return shared.__getitem__ if found is _shared_value else found

    return Unpickler(io.BytesIO(pickled)).load()
