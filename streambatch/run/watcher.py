"""Follows torch's own loader from the main process, when it runs a stream in workers.

The workers have only copies of the stream, and make batches ahead. They can neither move the epoch on nor tell a peek
from a pass, and torch tells the original nothing. So when workers are started, the stream finds torch's iterator on the
call stack, and from then on hears of each batch that it returns.
"""

import ctypes
import pickle
import traceback
import weakref
import zlib
from multiprocessing import sharedctypes
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from streambatch.plan.position import Position
from streambatch.run.progress import NO_CHECKPOINTS, Pass, Progress
from streambatch.run.state import State
from streambatch.storage import system

_MOST_BYTES = 1 << 18


class _Shared(ctypes.Structure):
    """What the main process and the workers of one of torch's iterators tell each other about its present pass."""

    _fields_ = (
        ("size", ctypes.c_int64),
        ("pickled", ctypes.c_ubyte * _MOST_BYTES),  # the start of the pass's epoch, in the first `size` bytes
        ("used", ctypes.c_bool),  # the stream may lie inside the loader's dataset, which only the workers find out
        ("resumed", ctypes.c_bool),  # torchdata gave the workers a state, and `start` is that state's
        ("has_batches", ctypes.c_bool),  # and some of that epoch is left
        ("has_steps", ctypes.c_bool),  # and some of it has been delivered
    )

    @property
    def start(self) -> Position:
        position: Position = pickle.loads(zlib.decompress(memoryview(self.pickled)[: self.size]))
        return position

    @start.setter
    def start(self, position: Position) -> None:
        data = zlib.compress(pickle.dumps(position))
        if len(data) > _MOST_BYTES:
            raise RuntimeError("this stream has had too many changes for torch's own loader; use sb.DataLoader")
        ctypes.memmove(self.pickled, data, len(data))
        self.size = len(data)


# Python does this when the first one is made, which is too late if that happens while a worker's stream is pickled.
ForkingPickler.register(_Shared, sharedctypes.reduce_ctype)  # type: ignore[attr-defined]


class _KnownToWorkers(State):
    """A place within an epoch that torchdata has loaded into one set of workers, and will not load again."""


class Watcher:
    """One for each stream."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._shared: Any = None  # with the workers that were started last
        self._latest: _Watch | None = None
        _watchers.add(self)

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None or not self.watch(_starting_iterator()):
            return {**vars(self), "_shared": None, "_latest": None}
        return {**vars(self), "_latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _watchers.add(self)

    def watch(self, iterator: Any) -> bool:
        """Called as each worker is started. Returns whether there is an iterator to watch."""
        if iterator is None:
            return False
        if iterator not in _watches:
            _watches[iterator] = _listen_to(iterator)
        if self._latest not in _watches[iterator]:
            self._latest = _Watch(self._progress, iterator._num_workers)
            self._shared = self._latest.shared
            _watches[iterator].append(self._latest)
        return True

    def start_in_worker(self) -> None:
        """Take the epoch from the main process: this copy of the stream may be many passes old."""
        if self._shared is not None:
            self._shared.used = True
            self._progress.move_to(State(self._shared.start))

    def resume_in_worker(self, state: State, has_batches: bool, is_first: bool) -> None:
        self._progress.move_to(state)
        if (shared := self._shared) is not None:
            if is_first:
                shared.start = self._progress.start_of(state.position.epoch).position
            shared.used = shared.resumed = True
            if has_batches:
                shared.has_batches = True
            if state.position.steps:
                shared.has_steps = True


class _Watch:
    """Reports the passes of one of torch's iterators to a stream's `Progress`. With persistent workers it has many."""

    def __init__(self, progress: Progress, workers: int) -> None:
        self._progress, self._workers = weakref.ref(progress), workers
        self.shared: Any = sharedctypes.RawValue(_Shared)
        self._pass: Pass | None = None
        self.start()

    def start(self) -> None:
        """Workers begin at once, so the epoch is settled here and not at the first batch."""
        self.stop()
        if progress := self._progress():
            self._origin, self._resumed = progress.upcoming(), False
            self.shared.start, self.shared.used = self._origin.position, False

    def note_resume(self) -> None:
        """Move the stream to the epoch that torchdata has loaded into the workers."""
        shared = self.shared
        if shared.resumed and (progress := self._progress()):
            kind = _KnownToWorkers if shared.has_batches and shared.has_steps else State
            self._origin, self._resumed = kind(shared.start, finished=not shared.has_batches), True
            progress.load(self._origin)
            shared.resumed = False

    def report(self, *, has_batch: bool) -> None:
        if not self.shared.used or not (progress := self._progress()):
            return
        if self._pass is None:
            if self._origin.position.steps:
                raise RuntimeError(NO_CHECKPOINTS)
            if isinstance(self._origin, _KnownToWorkers) and not self._resumed:
                raise RuntimeError(
                    "torchdata's loader used up its loaded state on a peek, and would start the epoch again; "
                    "peek before load_state_dict, or load the state again"
                )
            self._pass = progress.begin(self._origin, self._workers, exact=False)
        if has_batch:
            progress.count(self._pass)
        else:
            progress.run_out(self._pass)
            progress.leave(self._pass)

    def stop(self) -> None:
        if self._pass and (progress := self._progress()):
            progress.leave(self._pass)
        self._pass = None


def _listen_to(iterator: Any) -> list[_Watch]:
    """Wrap two methods of this one iterator. The wrappers hold it weakly, as its workers end when it is dropped."""
    watches: list[_Watch] = []
    kind, alive = type(iterator), weakref.ref(iterator)

    def reset(loader: Any, first_iter: bool = False, **options: Any) -> None:
        if not first_iter:
            for watch in watches:
                watch.start()
        kind._reset(alive(), loader, first_iter, **options)
        for watch in watches:
            watch.note_resume()

    def next_data() -> Any:
        try:
            batch = kind._next_data(alive())
        except StopIteration:
            for watch in watches:
                watch.report(has_batch=False)
            raise
        for watch in watches:
            watch.report(has_batch=True)
        return batch

    def stop() -> None:
        for watch in watches:
            watch.stop()

    iterator._reset, iterator._next_data = reset, next_data
    weakref.finalize(iterator, stop)
    return watches


def _starting_iterator() -> Any:
    """The iterator of torch's loader over an iterable dataset that is starting a worker at this moment, if any."""
    if get_worker_info() is None:
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), _BaseDataLoaderIter):
                iterator = frame.f_locals["self"]
                return iterator if iterator._num_workers and isinstance(iterator._dataset, IterableDataset) else None
    return None


def _before_fork() -> None:
    iterator = _starting_iterator() if _watchers else None
    for watcher in list(_watchers):
        watcher.watch(iterator)


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
_watches: weakref.WeakKeyDictionary[Any, list[_Watch]] = weakref.WeakKeyDictionary()

system.before_fork(_before_fork)
