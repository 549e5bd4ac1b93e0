"""Tasks for the tests of parallel writing, in a module that other processes can import."""

import os
import signal


def ids(item):
    return ({"id": i} for i in range(10 * item, 10 * item + item))


def die_once(item, folder):
    """The first attempt at input 3 kills its process, with a shard already written."""
    yield from ids(item)
    if item == 3 and not (folder / "died").exists():
        (folder / "died").mkdir()
        os.kill(os.getpid(), signal.SIGKILL)


def fail_while_marked(item, folder):
    if (folder / "fail").exists():
        raise RuntimeError("not yet")
    return ids(item)
