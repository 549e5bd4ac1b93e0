"""Large records that are read straight into their batches."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.samples import write

import streambatch as sb
from streambatch.collate import gather
from streambatch.core import memory
from streambatch.formats import raw_frames

COUNT = 40


def frames(number, rows=None):
    random = np.random.default_rng(number)
    return random.standard_normal((rows or random.integers(4000, 4300), 16), np.float32)


def text(number):
    return "word " * (number * 13)


RECORDS = {
    "last": lambda n: {"id": n, "text": text(n), "frames": frames(n)},
    "first": lambda n: {"frames": frames(n), "text": text(n), "id": n},
    "among numbers": lambda n: {"id": n, "frames": frames(n), "score": n / 2},
    "long keys": lambda n: {"__key__": "k" * 200 + str(n), "id": n, "frames": frames(n)},
    "bfloat16": lambda n: {"id": n, "frames": torch.from_numpy(frames(n)).bfloat16()},
    "one shape": lambda n: {"id": n, "frames": frames(n, 4096)},
}
NOT_WHERE_EXPECTED = {
    "among texts": lambda n: {"text": text(n), "frames": frames(n), "more": text(n), "id": n},
    "long keys": lambda n: {"__key__": "k" * 200 + str(n), "frames": frames(n), "text": text(n), "id": n},
    "many axes": lambda n: {"id": n, "frames": frames(n).reshape(-1, *[1] * 24, 16)},
}


@pytest.fixture
def copied(monkeypatch):
    """The number of records in each batch that had to be copied together."""
    counts, copy = [], gather._row_by_row
    monkeypatch.setattr(gather, "_row_by_row", lambda column, *rest: counts.append(len(column)) or copy(column, *rest))
    return counts


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("batch_memory") / "data", map(RECORDS["last"], range(COUNT)))


def stream_of(source, **options):
    return sb.BatchStream(source, 4, **{"length": "frames", "buffer_size": "20MB", **options})


def checked_ids(batches, record, collate=None):
    """Each batch is spoiled once it is checked, as by a user who changes it in place."""
    ids = []
    for batch in batches:
        wanted = (collate or sb.Collate())([record(number) for number in batch.id.tolist()])
        torch.testing.assert_close(batch.frames, wanted.frames, rtol=0, atol=0)
        assert batch.frames.is_contiguous() and batch.get("text") == wanted.get("text")
        ids += batch.id.tolist()
        batch.frames.fill_(7)
    return sorted(ids)


@pytest.mark.parametrize("kind", RECORDS)
def test_they_are_not_copied_again(tmp_path, copied, kind):
    compression = None if kind in ("bfloat16", "first") else "zstd"
    write(tmp_path, map(RECORDS[kind], range(COUNT)), compression=compression, shard_size="3MB")
    loader = sb.DataLoader(stream_of(tmp_path))
    batches = list(loader)
    assert not copied
    assert checked_ids(batches, RECORDS[kind]) == list(range(COUNT))
    assert loader.stats().bytes_read == sb.Records(tmp_path).index.blocks.size.sum()


@pytest.mark.parametrize("kind", NOT_WHERE_EXPECTED)
def test_an_array_that_lies_elsewhere_is_read_the_usual_way(tmp_path, kind):
    write(tmp_path, map(NOT_WHERE_EXPECTED[kind], range(COUNT)))
    loader = sb.DataLoader(stream_of(tmp_path, buffer_size="3MB"))
    assert checked_ids(loader, NOT_WHERE_EXPECTED[kind]) == list(range(COUNT))
    assert loader.stats().bytes_read < 1.35 * sb.Records(tmp_path).index.blocks.size.sum()


@pytest.mark.parametrize("change", [-8, -1, 1])
def test_lengths_that_are_not_the_stored_ones_do_no_harm(data, change):
    records = sb.Records(data, lengths={"frames": [len(frames(number)) + change for number in range(COUNT)]})
    assert checked_ids(stream_of(records), RECORDS["last"]) == list(range(COUNT))


@pytest.mark.parametrize(
    "options", [{"pad_value": -3}, {"pad_to_multiple": 64}, {"pad_side": "left"}, {"dtype": "float64"}, {"axis": 1}]
)
@pytest.mark.parametrize("runner", [{}, {"threads": 2}, {"num_workers": 2}])
def test_collate_options_hold(data, options, runner):
    collate = sb.Collate(**options)
    loader = sb.DataLoader(stream_of(data, collate=collate), **runner)
    assert checked_ids(loader, RECORDS["last"], collate) == list(range(COUNT))


def test_a_record_that_comes_again_is_not_spoiled_by_its_first_batch(data):
    records = sb.Records(data)
    again = stream_of(records[:8], steps=20, buffer_size="3MB", shuffle=False)
    assert checked_ids(again, RECORDS["last"]) == sorted([*range(8)] * 10)
    twice = stream_of(records[[0, 1, 2, 3] * 5], buffer_size="3MB", shuffle=False)
    assert checked_ids(twice, RECORDS["last"]) == sorted([0, 1, 2, 3] * 5)


def test_spare_memory_does_not_pile_up_beyond_a_buffer(data):
    batches = iter(stream_of(data, buffer_size="6MB"))
    next(batches)
    of_no_use = [memory.borrow(30_000_000) for _ in range(4)]
    del of_no_use
    for _ in range(5):
        next(batches)
    assert sum(map(len, memory._spare.copy())) < 30_000_000


@pytest.mark.parametrize("place", [4, 700, 17 + 131_072, 200_000, -1])
def test_damage_is_noticed(data, tmp_path, place):
    index = sb.Records(shutil.copytree(data, tmp_path / "data")).index
    block, shard = index.blocks[5], tmp_path / "data" / index.shards.names[0]
    stored = bytearray(shard.read_bytes())
    stored[block.offset + place % block.size] ^= 1
    shard.write_bytes(stored)
    with pytest.raises(sb.DataError, match=shard.name):
        list(stream_of(tmp_path / "data"))
    rest = stream_of(tmp_path / "data", on_error="skip")
    assert checked_ids(rest, RECORDS["last"]) == [number for number in range(COUNT) if number != 5]


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 1, 500, 131_071, 131_072, 131_073, 262_144]), min_size=1, max_size=4).filter(any))
def test_framing_fits_between_any_parts(sizes):
    parts = [np.random.default_rng(size).bytes(size) for size in sizes]
    frame = raw_frames.frame(b"".join(parts))
    framing = [frame[:17], *(frame[at : at + 3] for at in range(17 + 131_072, len(frame), 131_075))]
    assert b"".join(raw_frames._with_framing(parts, framing)) == frame
