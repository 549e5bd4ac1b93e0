"""For each line `(url, settings, step)`, forks a writer that is killed at that step, and prints its exit code.

The steps are the moments just before and after each file is published, and before each is removed.
"""

import ast
import itertools
import os
import signal
import sys
from contextlib import contextmanager

import s3fs  # noqa: F401  (imported once here rather than in every child)

from streambatch import ShardWriter
from streambatch.storage import Location


def write_and_die(url, settings, last_step):
    steps, create, remove = itertools.count(), Location.create, Location.remove

    def step():
        if next(steps) == last_step:
            os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def create_in_steps(location):
        with create(location) as file:
            yield file
            step()
        step()

    Location.create = create_in_steps
    Location.remove = lambda location: step() or remove(location)
    with ShardWriter(url, shard_size=2048, **settings) as writer:
        writer.write_all({"id": i} for i in (10, 11, 12))


for line in sys.stdin:
    if not (child := os.fork()):
        write_and_die(*ast.literal_eval(line))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
