"""Real process groups for tests. Ranks are forked, so that a framework is imported once and not once per rank."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch.distributed as dist

import streambatch as sb

LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"


def write_numbered(folder, count, field="input_ids"):
    """Records of varied lengths whose first token is their number, so that a model's input tells which they are."""
    rng = np.random.default_rng(count)
    with sb.ShardWriter(folder, block_size="8KB") as writer:
        for number in range(count):
            writer.write({field: np.append(number, rng.integers(0, 256, rng.integers(2, 40)))})
    return folder


def join_group(folder, rank, world_size):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    dist.init_process_group(
        "gloo", f"file://{folder}/group", rank=rank, world_size=world_size, timeout=timedelta(seconds=120)
    )


def on_ranks(world_size, function, *, launched=True):
    """Each rank's result. Unless `launched`, there is no environment, and `function` gets what `join_group` takes."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [(folder, rank, world_size, function, launched) for rank in range(world_size)]
        processes = [multiprocessing.get_context("fork").Process(target=_rank, args=args) for args in arguments]
        try:
            for process in processes:
                process.start()
            while running := [process.sentinel for process in processes if process.is_alive()]:
                assert wait(running, timeout=300), "the ranks hang"
                if any(process.exitcode for process in processes):
                    break
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        errors = [path.read_text() for path in Path(folder).glob("*.error")]
        assert not errors, "\n".join(errors)
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(world_size)]


def _rank(folder, rank, world_size, function, launched):
    try:
        if launched:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
            os.environ.update({name: str(value) for name, value in place.items()})
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", CUDA_VISIBLE_DEVICES="")
            join_group(folder, rank, world_size)
        result = function() if launched else function(folder, rank, world_size)
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(result))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        raise
