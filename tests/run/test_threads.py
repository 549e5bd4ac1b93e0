"""Threads and executors change where batches are made, and nothing else."""

import io
import logging
import multiprocessing
import os
import signal
import tarfile
import threading
import weakref
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.samples import checked_ids, plain, with_noise, write, write_tokens

import streambatch as sb
from streambatch.read.array_memory import ArrayMemory


class AtOnce(Executor):
    """Does each task when it is submitted, and keeps what it would have sent to another machine."""

    def __init__(self):
        self.sent = []

    def submit(self, function, message):
        self.sent.append(message.task + (message.maker or b""))
        future = Future()
        future.set_result(function(message))
        return future


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as executor:
        executor.submit(int).result()
        yield executor


@pytest.fixture(params=["threads", "thread pool", "processes"])
def elsewhere(request, processes):
    with ThreadPoolExecutor(2) as pool:
        options = {"threads": {"threads": 3}, "thread pool": {"executor": pool}, "processes": {"executor": processes}}
        yield options[request.param]


def course(stream, **options):
    """Each batch with the state after it, and then the error that ended the pass, if any."""
    loader, steps = sb.DataLoader(stream, **options), []
    try:
        for batch in loader:
            steps.append((plain([batch]), batch.record_ids.tolist(), batch.skipped, loader.state_dict()))
    except Exception as error:
        return steps, (type(error), str(error), getattr(error, "__notes__", None))
    stats = loader.stats()
    return steps, (stats.batches, stats.records, stats.skipped, stats.real, stats.padded, stats.transform > 0)


@settings(max_examples=20)
@given(
    st.sampled_from([7, sb.TokenBudget(500), sb.Pack(64, rows=4)]),
    st.sampled_from([None, with_noise]),
    st.sampled_from([{}, {"lanes": 5}, {"buffer_size": "20KB"}, {"rank": 1, "world_size": 3}]),
    st.booleans(),
    st.integers(0, 4),
)
def test_batches_and_states_are_the_same(data, size, transform, options, mixed, threads):
    def stream():
        records = sb.Records(data)
        source = sb.mix([records[:100], records[100:]], [1, 1]) if mixed else records
        return sb.BatchStream(source, size, length="tokens", transform=transform, **options)

    wanted = course(stream())
    assert isinstance(wanted[1][0], int)
    assert course(stream(), **({"threads": threads} if threads else {"executor": AtOnce()})) == wanted


def test_threads_in_workers(data):
    def stream():
        return sb.BatchStream(data, 16, transform=with_noise)

    assert course(stream(), num_workers=2, threads=2) == course(stream(), num_workers=2)


@pytest.mark.parametrize(("on_error", "bad"), [("raise", {50}), ("skip", {3, 40, 41, 42, 43}), ("skip", range(9, 400))])
def test_errors_and_skips_are_the_same(data, elsewhere, caplog, on_error, bad):
    def picky(record):
        return {"id": record["id"], "inverse": 1 / (record["id"] not in bad)}

    def outcome(**options):
        caplog.clear()
        result = course(sb.BatchStream(data, 4, shuffle=False, transform=picky, on_error=on_error), **options)
        return result, caplog.messages

    with caplog.at_level(logging.WARNING, "streambatch"):
        assert outcome(**elsewhere) == outcome()


def test_a_damaged_block_fails_at_the_same_step(tmp_path, elsewhere):
    write_tokens(tmp_path, [50] * 400, compression=None, block_size="10KB")
    last = max(tmp_path.glob("*.tar"), key=lambda file: file.name[-9:])
    last.write_bytes(last.read_bytes().replace(np.int32(399_001).tobytes(), b"oops"))

    def stream():
        return sb.BatchStream(tmp_path, 4, shuffle=False, buffer_size="20KB", transform=with_noise)

    steps, (kind, *_) = wanted = course(stream())
    assert steps and kind is sb.DataError and course(stream(), **elsewhere) == wanted


def test_a_sample_is_read_without_disturbing_the_generators(tmp_path, elsewhere):
    write(tmp_path, ({"x": np.ones((1 + n % 7, 3), np.float32)} for n in range(60)))

    reseeded_on = set()

    def transposed(record):
        if torch.initial_seed() != 1:
            reseeded_on.add(threading.get_ident())
        return {"x": record["x"].T}

    def stream():
        return sb.BatchStream(tmp_path, 4, transform=transposed)

    loader, wanted = sb.DataLoader(stream(), **elsewhere), plain(stream())
    torch.manual_seed(1)
    batches, draws = zip(*((batch, torch.rand(1).item()) for batch in loader), strict=True)
    torch.manual_seed(1)
    assert plain(batches) == wanted and list(draws) == [torch.rand(1).item() for _ in draws]
    assert reseeded_on == {threading.get_ident()}


def test_a_dataset_is_read_on_all_threads_at_once():
    class Meeting:
        barrier = None

        def __len__(self):
            return 12

        def __getitem__(self, number):
            if self.barrier:
                self.barrier.wait(20)
            return {"id": number}

    dataset = Meeting()
    loader = sb.DataLoader(sb.BatchStream(dataset, 1), threads=3)
    dataset.barrier = threading.Barrier(3)
    assert sorted(batch["id"].item() for batch in loader) == list(range(12))
    assert loader.stats().fetch > 0


def test_work_is_bounded_and_ends_with_the_loop(data):
    seen, before = [], set(threading.enumerate())
    stream = sb.BatchStream(data, 1, buffer_size="10KB", transform=lambda record: seen.append(1) or record)
    for step, _ in enumerate(sb.DataLoader(stream, threads=3)):
        assert len(seen) <= step + 6
        if step == 200:
            break
    assert set(threading.enumerate()) <= before

    executor = AtOnce()
    for step, _ in enumerate(sb.DataLoader(sb.BatchStream(data, 1, transform=dict), executor=executor, threads=2)):
        assert len(executor.sent) == min(step + 4, 400)


def test_tasks_under_way_keep_no_third_load_in_memory(data, monkeypatch):
    arenas, counts, start = [], [], ArrayMemory.__init__

    def counted(self, size):
        start(self, size)
        arenas.append(weakref.ref(self._bytes))
        counts.append(sum(arena() is not None for arena in arenas))

    monkeypatch.setattr(ArrayMemory, "__init__", counted)
    stream = sb.BatchStream(data, 2, buffer_size="30KB", shuffle=False, transform=dict)
    assert len(checked_ids(sb.DataLoader(stream, threads=4))) == 400
    assert len(counts) > 3 and max(counts) <= 2


def test_a_task_travels_without_the_sources_or_other_records(tmp_path, web):
    write_tokens(tmp_path / "data", [1000] * 200)
    table, executor = np.arange(50_000), AtOnce()
    records = sb.Records(f"{web.url}/data?token=hush-hush")
    stream = sb.BatchStream(records, 2, transform=lambda record: record | {"id": table[record["id"]]})
    assert len(checked_ids(sb.DataLoader(stream, executor=executor))) == 200
    assert not any(b"hush-hush" in sent or b"127.0.0.1" in sent for sent in executor.sent)
    assert max(map(len, executor.sent[20:])) < 12_000


def test_processes_do_not_repeat_each_others_global_draws(data, processes):
    def noisy(record):
        return {"draws": [np.random.random(), torch.rand(1, dtype=torch.float64).item()]}

    loader = sb.DataLoader(sb.BatchStream(data, 8, transform=noisy), executor=processes)
    assert len(torch.cat([batch.draws for _ in range(2) for batch in loader]).unique()) == 1600


def test_what_cannot_work_is_refused(data, processes):
    stream, lock, here = sb.BatchStream(data, 4), threading.Lock(), os.getpid()
    for options, words in [
        ({"threads": -1}, "at least 0"),
        ({"executor": 4}, "concurrent.futures.Executor"),
        ({"executor": processes, "num_workers": 2}, "leave out num_workers"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            sb.DataLoader(stream, **options)
    for transform, words in [
        (lambda record: lock and record, "cannot be sent to the executor"),
        (lambda record: record if os.getpid() == here else io.FileIO("/absent"), "(?s)same packages.*FileNotFound"),
    ]:
        with pytest.raises((TypeError, RuntimeError), match=words):
            next(iter(sb.DataLoader(sb.BatchStream(data, 4, transform=transform), executor=processes)))


def test_a_dask_cluster_that_loses_a_worker(data):
    from distributed import Client, LocalCluster

    table = np.arange(50_000)  # too large to go with every task, so the worker's replacement has to ask for it

    def stream():
        return sb.BatchStream(
            data, 4, transform=lambda record, rng: with_noise(record, rng) | {"n": table[record["id"]]}
        )

    cluster = LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None,
                           scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"})  # fmt: skip
    with cluster, Client(cluster) as client:
        with pytest.raises(TypeError, match="get_executor"):
            sb.DataLoader(stream(), executor=client)
        loader = sb.DataLoader(stream(), executor=client.get_executor())
        next(iter(loader))
        batches = iter(loader)
        first = list(islice(batches, 30))
        (worker,) = client.run(os.getpid).values()
        os.kill(worker, signal.SIGKILL)
        assert plain([*first, *batches]) == plain(stream())
        assert worker not in client.run(os.getpid).values()
        assert loader.stats().records == 400 and loader.stats().transform > 0


def test_threads_decode_no_batch_twice(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number in range(200):
            tar.addfile(tarfile.TarInfo(f"{number}.bin"))
    calls = []
    records = sb.Records(tmp_path, decode={"bin": lambda data: calls.append(data) or np.zeros((4, 4))})
    assert len(list(sb.DataLoader(sb.BatchStream(records, 50), threads=2))) == 4
    assert 200 <= len(calls) < 250
