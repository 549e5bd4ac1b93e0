"""The promises again, now through real shards, threads and worker processes."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.plans import cases
from support.samples import checked_ids, ids_only, plain, with_noise, write, write_tokens
from torch.utils.data import DataLoader as TorchLoader

import streambatch as sb

EVERY = list(range(400))
BUDGET = sb.TokenBudget(256)


@given(cases(kinds=["fixed", "listed", "budget", "per bucket"], most=120), st.integers(1, 3), st.booleans())
def test_every_record_arrives_whole_and_once(case, ranks, compressed):
    names = ("buckets", "shuffle", "seed", "lanes", "pad_to_bucket")
    options = {name: case.options[name] for name in names if name in case.options}
    options |= {"buffer_size": 2000 * case.options["buffer"], "length": "tokens", "even_steps": False}
    with tempfile.TemporaryDirectory() as folder:
        block_size = 2000 * (block if isinstance(block := case.options["block"], int) else 1)
        write_tokens(folder, case.lengths[0], block_size=block_size, compression="zstd" if compressed else None)
        streams = [sb.BatchStream(folder, case.size, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
        by_rank = [list(stream) for stream in streams]
    assert [len(batches) for batches in by_rank] == [len(stream) for stream in streams]
    assert sorted(i for batches in by_rank for i in checked_ids(batches)) == list(range(len(case.lengths[0])))


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_both_loaders_agree_under_every_start_method(data, context):
    def stream():
        return sb.BatchStream(data, BUDGET, buffer_size="200KB", transform=with_noise)

    options = {"num_workers": 2, "multiprocessing_context": context, "persistent_workers": True}
    ours, theirs = sb.DataLoader(stream(), **options), TorchLoader(stream(), batch_size=None, **options)
    epochs = []
    for _ in range(2):
        epochs.append(list(ours))
        assert plain(epochs[-1]) == plain(batches := list(theirs))
        assert sorted(checked_ids(batches)) == EVERY and len(batches) == len(ours) == len(theirs)
    assert checked_ids(epochs[0]) != checked_ids(epochs[1])


def test_batches_sent_together_keep_torchs_order(data):
    stream = sb.BatchStream(data, 2, length="tokens", buffer_size="200KB")
    theirs = list(TorchLoader(stream, batch_size=None, num_workers=3))
    stream.set_epoch(0)
    assert checked_ids(sb.DataLoader(stream, num_workers=3)) == checked_ids(theirs)


def test_ranks_may_differ_in_workers(data):
    loaders = [
        sb.DataLoader(sb.BatchStream(data, BUDGET, rank=rank, world_size=3, buffer_size="200KB"), num_workers=workers)
        for rank, workers in enumerate([0, 3, 1])
    ]
    by_rank = [list(loader) for loader in loaders]
    assert len({len(batches) for batches in by_rank}) == 1
    assert sorted(i for batches in by_rank for i in checked_ids(batches)) == EVERY


def test_more_workers_than_batches(data):
    loader = sb.DataLoader(sb.BatchStream(sb.Records(data)[:3], 2), num_workers=4)
    assert sorted(checked_ids(loader)) == [0, 1, 2]


def test_a_second_pass_does_not_redirect_the_first_ones_slow_worker(data):
    both_begun = torch.multiprocessing.get_context("fork").Event()
    options = {"multiprocessing_context": "fork", "worker_init_fn": lambda worker: worker and both_begun.wait(60)}
    loader = sb.DataLoader(sb.BatchStream(data, 10), num_workers=2, **options)
    batches = [next(first := iter(loader))]
    loader.set_epoch(1)
    next(second := iter(loader))
    both_begun.set()
    assert sorted(checked_ids([*batches, *first])) == EVERY and len(list(second)) == 39


def test_the_rank_comes_from_the_environment(data, monkeypatch):
    stream = sb.BatchStream(data, 10, shuffle=False)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert len(stream) == 10 and next(iter(stream))["id"].tolist() == list(range(10, 20))


def test_len_reads_no_shard(tmp_path, lengths):
    write_tokens(tmp_path, lengths)
    steps = len(list(sb.BatchStream(tmp_path, BUDGET)))
    for shard in tmp_path.rglob("*.tar*"):
        shard.unlink()
    stream = sb.BatchStream(tmp_path, BUDGET)
    assert len(stream) == steps
    with pytest.raises(sb.DataError, match=r"\.tar.* is missing; restore"):
        list(stream)


def test_copies_of_a_stream_are_independent(data):
    stream = sb.BatchStream(data, 50)
    first = checked_ids(TorchLoader(stream, batch_size=None, num_workers=1))
    stream.set_epoch(0)
    for twin in (copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))):
        twin.set_epoch(4)
        assert checked_ids(twin) != first
    assert checked_ids(stream) == first


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_can_be_copied(data, workers):
    loader = sb.DataLoader(sb.BatchStream(data, 50), num_workers=workers)
    list(loader)
    twins = [copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))]
    assert checked_ids(twins[0]) == checked_ids(twins[1]) == checked_ids(loader)


def test_transforms_draw_by_seed_epoch_and_record(data):
    def noise(epoch=0, workers=0, **options):
        loader = sb.DataLoader(sb.BatchStream(data, 16, transform=with_noise, **options), num_workers=workers)
        loader.set_epoch(epoch)
        return {i: n for batch in loader for i, n in zip(batch.id.tolist(), batch.noise.tolist(), strict=True)}

    first = noise()
    assert first == noise(workers=2, length="tokens") and len(set(first.values())) == 400
    assert not {*first.values()} & {*noise(epoch=1).values(), *noise(seed=1).values()}


def test_a_transform_that_breaks_the_budget_is_an_error(data):
    def doubled(record):
        return {"tokens": np.tile(record["tokens"], 2)}

    for collate in (None, len):
        with pytest.raises(ValueError, match=r"transform made 'tokens' of record \d+ .*strict=False"):
            list(sb.BatchStream(data, BUDGET, transform=doubled, collate=collate))
    relaxed = sb.BatchStream(data, sb.TokenBudget(256, strict=False), transform=doubled)
    assert max(batch.tokens.numel() for batch in relaxed) > 256


def test_a_failing_transform_names_its_record(data):
    stream = sb.BatchStream(data, 8, transform=lambda record: {"x": 1 // (record["id"] - 7)})
    with pytest.raises(ZeroDivisionError, match="while transforming record 7"):
        list(sb.DataLoader(stream, num_workers=1))
    with pytest.raises(TypeError, match="returned NoneType for record"):
        list(sb.BatchStream(data, 8, transform=lambda record: None))


def test_a_collate_function_gets_records(data):
    loader = sb.DataLoader(sb.BatchStream(data, 7, collate=ids_only), num_workers=2)
    assert sorted(i for batch in loader for i in batch) == EVERY


def test_a_batch_that_cannot_be_pickled_is_an_error_not_a_hang(data):
    with pytest.raises(TypeError, match="pickle"):
        list(sb.DataLoader(sb.BatchStream(data, 7, collate=lambda records: threading.Lock()), num_workers=1))


def test_batches_of_empty_records_leave_workers(tmp_path):
    """Torch itself cannot unpickle its newer dtypes."""
    stream = sb.BatchStream(write(tmp_path, [{"tokens": np.ones(0, np.uint16)}] * 4), 4)
    for loader in (sb.DataLoader(stream, num_workers=1), TorchLoader(stream, batch_size=None, num_workers=1)):
        assert [(batch.tokens.shape, batch.tokens.dtype) for batch in loader] == [((4, 0), torch.uint16)]


def test_the_budget_counts_padding_to_a_multiple(data):
    batches = list(sb.BatchStream(data, BUDGET, collate=sb.Collate(pad_to_multiple=16)))
    assert all(batch.tokens.numel() <= 256 and batch.tokens.shape[1] % 16 == 0 for batch in batches)
    assert sorted(checked_ids(batches)) == EVERY


def test_oversize_records_go_alone(data):
    batches = list(sb.BatchStream(data, sb.TokenBudget(40, oversize="alone")))
    assert all(len(batch.id) == 1 or batch.tokens.numel() <= 40 for batch in batches)
    assert sorted(checked_ids(batches)) == EVERY


def test_lengths_from_another_axis_text_and_numbers(tmp_path):
    write(tmp_path, ({"mel": np.ones((3, n)), "text": "é" * n, "duration": n / 10} for n in range(1, 41)))
    for length, budget in [(("mel", -1), 80), (None, 80), ("text", 160), ("duration", 8.0)]:
        batches = list(sb.BatchStream(tmp_path, sb.TokenBudget(budget), length=length))
        assert all(len(batch.mel) * batch.mel.shape[2] <= 80 and batch.mel.shape[1] == 3 for batch in batches)
        assert all(batch.lengths["mel"].tolist() == [len(text) for text in batch.text] for batch in batches)
        assert sum(len(batch.text) for batch in batches) == 40 and len(batches) < 20


def test_each_of_two_lengths_has_its_own_budget(tmp_path):
    pairs = np.random.default_rng(0).integers(1, 50, (300, 2))
    write(tmp_path, ({"audio": np.ones(4 * a), "text": np.ones(t, int)} for a, t in pairs))
    batches = list(sb.BatchStream(tmp_path, sb.TokenBudget({"audio": 800, "text": 120})))
    assert max(batch.audio.numel() for batch in batches) in range(700, 801)
    assert max(batch.text.numel() for batch in batches) in range(100, 121)
    with pytest.raises(ValueError, match="pass length= with one of 'audio', 'text'"):
        sb.BatchStream(tmp_path, BUDGET)


def test_padding_to_buckets_gives_one_shape_each(tmp_path, lengths):
    write(tmp_path, ({"tokens": np.ones(n), "labels": np.ones(n), "other": np.ones(3)} for n in lengths))
    options = {"length": "tokens", "pad_to_bucket": True, "drop_last": True}
    for stream in (
        sb.BatchStream(tmp_path, BUDGET, buckets=[3, 16, 32], **options),
        sb.BatchStream(tmp_path, {3: 85, 16: 16, 32: 8, 60: 4}, **options),
    ):
        shapes = {(*batch.tokens.shape, batch.labels.shape[1], batch.other.shape[1]) for batch in stream}
        assert shapes == {(16, 16, 16, 3), (8, 32, 32, 3), (4, 60, 60, 3)}


def stored_bytes(folder):
    return sum(shard.stat().st_size for shard in folder.rglob("*.tar*"))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": BUDGET},
        {"batch_size": 13},
        {"batch_size": [30, 7, 21]},
        {"batch_size": 4, "buckets": [5, 30]},
        {"batch_size": 2, "buckets": "exact"},
        {"batch_size": sb.Pack(128)},
    ],
)
def test_an_epoch_reads_each_byte_once(data, options):
    loader = sb.DataLoader(sb.BatchStream(data, length="tokens", buffer_size="100KB", **options))
    assert sorted(checked_ids(loader)) == EVERY
    assert 0.9 * stored_bytes(data) < loader.stats().bytes_read <= stored_bytes(data)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Records that are blocks of their own, with a few small ones between them."""
    sizes = np.random.default_rng(0).integers(9000, 40_000, 300)
    sizes[::25] = sizes[1::25] = 50
    return write_tokens(tmp_path_factory.mktemp("large") / "data", sizes, block_size="1MB", shard_size="8MB")


def test_large_records_are_bucketed_beyond_the_buffer(large):
    loader = sb.DataLoader(sb.BatchStream(large, 4, length="tokens", buffer_size="2MB"))
    assert sorted(checked_ids(loader)) == list(range(300))
    assert loader.stats().padding < 0.05 and loader.stats().bytes_read <= stored_bytes(large)


def test_large_records_that_are_split_are_read_once(large):
    loader = sb.DataLoader(sb.BatchStream(large, sb.Pack(4096, rows=8, oversize="split"), buffer_size="2MB"))
    assert {i for batch in loader for i in batch.id.tolist()} == set(range(300))
    assert loader.stats().padding < 0.05 and loader.stats().bytes_read <= stored_bytes(large)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_own_their_memory(data, large, workers):
    for source in (data, large):
        kept = []
        for step, batch in enumerate(sb.DataLoader(sb.BatchStream(source, 8, length="tokens"), num_workers=workers)):
            checked_ids([batch])
            if step % 3:
                batch.tokens.fill_(-1)
            else:
                kept.append(batch)
        assert len(checked_ids(kept)) > 90


def test_small_batches_that_travel_together_own_their_memory(tmp_path):
    source = write_tokens(tmp_path, np.random.default_rng(0).integers(900, 1000, 3000), block_size="1MB")
    kept = []
    for step, batch in enumerate(sb.DataLoader(sb.BatchStream(source, 3, length="tokens"), num_workers=1)):
        if step % 100:
            batch.tokens.fill_(-1)
        else:
            kept.append(batch)
    assert len(checked_ids(kept)) == 30


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files through /proc")
@pytest.mark.parametrize("workers", [0, 2])
def test_leaving_a_loop_early_leaves_nothing_behind(data, workers):
    loader = sb.DataLoader(sb.BatchStream(data, 4, buffer_size="100KB"), num_workers=workers)
    list(loader)
    gc.collect()
    files = len(os.listdir("/proc/self/fd"))
    children = set(torch.multiprocessing.active_children())
    for _ in range(5):
        for _ in loader:
            break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("streambatch_")]
    assert set(torch.multiprocessing.active_children()) <= children
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= files + 2 * workers  # queues close on threads of their own


def test_a_script_may_end_in_the_middle_of_a_pass(data):
    script = f"""
import streambatch as sb
stream = sb.BatchStream({str(data)!r}, 4, transform=lambda record: record)
next(with_workers := iter(sb.DataLoader(stream, num_workers=1)))
next(without := iter(sb.DataLoader(stream)))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_add_up(data, lengths, workers):
    loader = sb.DataLoader(sb.BatchStream(data, BUDGET, transform=with_noise), num_workers=workers, device="cpu")
    padded = sum(batch.tokens.numel() for batch in loader)
    stats = loader.stats()
    assert (stats.batches, stats.records, stats.real, stats.padded) == (len(loader), 400, lengths.sum(), padded)
    assert min(stats.fetch, stats.decode, stats.transform, stats.collate) > 0 and 0 < stats.waited <= stats.elapsed
    assert f"{1 - lengths.sum() / padded:.1%} padding" in str(stats)


def test_batches_go_to_the_device(data):
    batch = next(iter(sb.DataLoader(sb.BatchStream(data, 4), device="meta")))
    assert batch.tokens.is_meta and batch.lengths["tokens"].is_cpu and batch.record_ids.is_meta
    stream = sb.BatchStream(data, 4, collate=lambda records: ({"x": torch.ones(2)}, "name"))
    fields, name = next(iter(sb.DataLoader(stream, device="meta")))
    assert fields["x"].is_meta and name == "name"


def test_a_collate_functions_objects_move_themselves(data):
    def collate(records):
        return {"packed": torch.nn.utils.rnn.pack_sequence([torch.ones(2)]), "other": torch.nn.Linear(1, 1)}

    batch = next(iter(sb.DataLoader(sb.BatchStream(data, 4, collate=collate), device="meta")))
    assert batch["packed"].data.is_meta and batch["packed"].batch_sizes.is_cpu and batch["other"].weight.is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("workers", [0, 2])
def test_copies_to_cuda_are_whole(large, workers):
    loader = sb.DataLoader(sb.BatchStream(large, 8, length="tokens"), num_workers=workers, device="cuda")
    batches = [batch.map_tensors(torch.clone) for batch in loader]
    assert all(batch.tokens.is_cuda for batch in batches)
    assert sorted(checked_ids(batch.to("cpu") for batch in batches)) == list(range(300))
    assert next(iter(sb.DataLoader(sb.BatchStream(large, 8), pin_memory=True))).tokens.is_pinned()


@pytest.mark.parametrize("workers", [0, 1])
def test_nested_batches_leave_workers_and_go_to_the_device(data, workers):
    def nested(record):
        return {"inputs": {"tokens": record["tokens"]}, "id": record["id"]}

    def pair(record):
        return {"tokens": record["tokens"]}, record["id"]

    for transform, first in ((nested, "inputs"), (pair, 0)):
        stream = sb.BatchStream(data, 4, transform=transform)
        here = next(iter(TorchLoader(stream, batch_size=None, num_workers=workers)))
        moved = next(iter(sb.DataLoader(stream, num_workers=workers, device="meta")))
        assert moved[first]["tokens"].is_meta and moved.record_ids.is_meta
        assert moved[first]["tokens"].shape == here[first]["tokens"].shape
