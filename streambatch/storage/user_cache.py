"""The user's cache folder, and the lock by which processes take turns in it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from platformdirs.unix import Unix

from streambatch.core.errors import StorageError
from streambatch.storage.location import Location


def cache_folder(*names: str) -> Path:
    """A path in `$XDG_CACHE_HOME/streambatch` or `~/.cache/streambatch`, on every system. Nothing is created."""
    return Unix("streambatch").user_cache_path.joinpath(*names)


@contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Make a folder in the cache, and let one process at a time work in it while the others wait for its result."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(
            f"cannot keep an index in {Location(folder)} ({error.strerror}); set XDG_CACHE_HOME to a writable folder"
        ) from None
    with locked(folder, wait=True):
        yield


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Hold the lock of a folder, which ends with its process. Gives False if another has it and `wait` is False.

    Some mounts have no locks, and there everyone goes ahead. So use it only to save effort, never to be right.
    """
    import filelock  # It is slow to import, and most processes never lock.

    with ExitStack() as stack:
        go_ahead = True
        try:
            # A soft lock is a file that a killed process leaves behind, for others to wait on for ever.
            stack.enter_context(filelock.FileLock(folder / ".lock", blocking=wait, fallback_to_soft=False))
        except filelock.Timeout:
            go_ahead = False
        except OSError:
            pass
        yield go_ahead
