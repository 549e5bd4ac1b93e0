"""Chains in real files: followed and closed, or read through a copy in the cache."""

import gzip
import logging
import shutil
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import zstandard
from click.testing import CliRunner
from support.sources import arrow, jsonl, parquet, put
from support.tars import tar

import streambatch as sb
from streambatch.cli import main
from streambatch.formats import chains, streams
from streambatch.index import scan
from streambatch.read import chain_copies

COUNT = 2000
RECORDS = [{"id": n, "text": np.random.default_rng(n).bytes(100).hex()} for n in range(COUNT)]
FILES = {
    "a.jsonl.zst": lambda: zstandard.compress(jsonl(RECORDS)),
    "a.parquet": lambda: parquet(pa.Table.from_pylist(RECORDS), row_group_size=COUNT // 2),
    "a.arrow": lambda: arrow(pa.Table.from_pylist(RECORDS), compression="zstd"),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_SIZE", 4400)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "streambatch" / "copies-1"


def epoch(source, ranks=1, workers=0, **options):
    """The records of all ranks, and the bytes that they read."""
    records, read = [], 0
    for rank in range(ranks):
        stream = sb.BatchStream(source, 20, buffer_size="64KB", collate=list, rank=rank, world_size=ranks, **options)
        loader = sb.DataLoader(stream, num_workers=workers)
        records += [record for batch in loader for record in batch]
        read += loader.stats().bytes_read
    return records, read


def by_id(records):
    return sorted(records, key=lambda record: record["id"])


@pytest.mark.parametrize("name", FILES)
def test_few_chains_are_read_once_and_shuffled_well(tmp_path, name):
    put(path := tmp_path / name, FILES[name]())
    records, read = epoch(path, ranks=4)
    assert by_id(records) == RECORDS
    assert 0.8 < read / path.stat().st_size < 1.2  # Arrow's count is an estimate
    records, read = epoch(path)
    assert read == 0
    assert abs(np.corrcoef([record["id"] for record in records], range(COUNT))[0, 1]) < 0.1


def test_one_worker_makes_the_copy_for_all(tmp_path):
    put(path := tmp_path / "a.jsonl.zst", FILES[path.name]())
    records, read = epoch(sb.Records(path).rename(text="words"), workers=2)
    assert (len(records), read) == (COUNT, path.stat().st_size)


def test_batches_do_not_depend_on_the_cache(tmp_path, cache, caplog):
    put(path := tmp_path / "a.jsonl.zst", FILES[path.name]())
    first, _ = epoch(path)
    for entry in sorted(cache.glob("*/*.block"))[::3]:
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert epoch(path)[0] == first
    assert epoch(path) == (first, 0)
    cache.rename(tmp_path / "gone")
    cache.touch()  # no folder can be made in its place
    with caplog.at_level(logging.WARNING):
        assert epoch(path)[0] == first
    assert "cannot add to the cache" in caplog.text


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A sorted stream that is above the limits for a large one."""
    monkeypatch.setattr(chain_copies, "_LARGE_SOURCE", 1000)
    monkeypatch.setattr(chains, "_LARGE_COPIES", 1000)
    monkeypatch.setattr(chains, "COPIES_SIZE", 1000)
    monkeypatch.setattr(chains, "_SPARE_DISK", 0)
    return put(tmp_path / "a.jsonl.zst", FILES["a.jsonl.zst"]())


def is_well_mixed(records):
    ids = [record["id"] for record in records]
    return sorted(ids) == list(range(COUNT)) and abs(np.corrcoef(ids, range(COUNT))[0, 1]) < 0.1


@pytest.mark.parametrize(("problem", "workers"), [("GB free", 0), ("cannot be written", 2)])
def test_a_large_stream_that_cannot_be_copied_is_refused_with_remedies(large, cache, monkeypatch, problem, workers):
    source, usage = sb.Records(large), shutil.disk_usage
    if problem == "GB free":
        full = SimpleNamespace(free=large.stat().st_size // 2)
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: full if folder == cache else usage(folder))
    else:
        cache.touch()
    loader = sb.DataLoader(sb.BatchStream(source, 20, buffer_size="64KB"), num_workers=workers)
    assert len(loader) == COUNT // 20
    with pytest.raises(sb.StorageError, match=f"a.jsonl.zst.*{problem}.*XDG_CACHE_HOME.*streambatch write"):
        next(iter(loader))
    assert len(list(cache.glob("*/*.block"))) < 10

    assert CliRunner().invoke(main, ["write", str(large), str(large.parent / "repacked")]).exit_code == 0
    assert is_well_mixed(next(iter(sb.BatchStream(large.parent / "repacked", COUNT, collate=list))))
    monkeypatch.setenv("XDG_CACHE_HOME", str(large.parent / "larger disk"))
    assert is_well_mixed(epoch(large)[0])


def test_mending_a_large_copy_needs_room_only_for_what_it_lacks(large, cache, monkeypatch):
    first, _ = epoch(large)
    min(cache.glob("*/*.block")).unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=large.stat().st_size // 10))
    assert epoch(large)[0] == first


def test_only_the_start_of_a_stream_is_copied_for_its_first_records(large, cache):
    records = sb.Records(large)
    assert by_id(epoch(records[:200])[0]) == RECORDS[:200]
    assert 0 < len(list(cache.glob("*/*.block"))) < len(records.subset.source.blocks.counts) / 5


def test_a_copy_serves_only_its_own_content_and_fields(tmp_path):
    put(path := tmp_path / "a.parquet", FILES[path.name]())
    assert by_id(epoch(sb.Records(path, fields=["id"]))[0]) == [{"id": n} for n in range(COUNT)]
    assert by_id(epoch(path)[0]) == RECORDS
    changed = [{**record, "text": record["text"][::-1]} for record in RECORDS]
    put(path := tmp_path / "b.parquet", parquet(pa.Table.from_pylist(changed), row_group_size=COUNT // 2))
    assert by_id(epoch(path)[0]) == changed


def test_damage_is_reported_and_not_copied(tmp_path):
    members = [(f"{n}.txt", record["text"].encode()) for n, record in enumerate(RECORDS[:200])]
    put(path := tmp_path / "a.tar.gz", data := gzip.compress(tar(members), compresslevel=0))
    records = sb.Records(path)
    path.write_bytes(data.replace(members[150][1], members[150][1][::-1]))
    with pytest.raises(sb.DataError, match=r"a\.tar\.gz"):
        epoch(records)
    path.write_bytes(data)
    assert len(epoch(records)[0]) == 200


def test_stored_order_makes_no_copy(tmp_path, cache):
    put(path := tmp_path / "a.jsonl.zst", FILES[path.name]())
    assert epoch(path, shuffle=False)[0] == RECORDS
    assert not cache.exists()
    assert epoch(path, ranks=4, shuffle=False, contiguous=True) == (RECORDS, path.stat().st_size)


def test_many_chains_are_read_once_and_closed_when_finished(tmp_path, cache, monkeypatch):
    for n in range(50):
        put(tmp_path / "data" / f"{n:02}.jsonl.zst", zstandard.compress(jsonl(RECORDS[40 * n : 40 * n + 40])))
    source, open_now, counts = sb.Records(tmp_path / "data"), set(), []

    class Counted(streams.RawStream):
        def __init__(self, shard):
            super().__init__(shard)
            open_now.add(self)
            counts.append(len(open_now))

        def close(self):
            open_now.discard(self)
            super().close()

    monkeypatch.setattr(streams, "RawStream", Counted)
    records, _ = epoch(source)
    assert by_id(records) == RECORDS
    assert (len(counts), open_now) == (50, set())
    assert max(counts) <= 20
    assert not cache.exists()


def test_row_groups_with_huge_pages_are_not_kept_open_side_by_side(tmp_path, cache, monkeypatch):
    put(path := tmp_path / "a.parquet", parquet(pa.Table.from_pylist(RECORDS), row_group_size=COUNT // 22))
    assert by_id(epoch(path)[0]) == RECORDS
    assert not cache.exists()
    monkeypatch.setattr(chains, "_COSTLY_CURSOR", 10_000)
    assert by_id(epoch(path)[0]) == RECORDS
    assert epoch(path)[1] < path.stat().st_size / 20  # the last group is small enough to seek


def test_a_mixtures_copies_do_not_push_one_another_out(tmp_path, monkeypatch):
    monkeypatch.setattr(chains, "COPIES_SIZE", 1)
    paths = [put(tmp_path / f"{n}.jsonl.zst", zstandard.compress(jsonl(RECORDS[n::2]))) for n in range(2)]
    records, read = epoch(sb.mix([sb.Records(path) for path in paths], [1, 1]))
    assert (by_id(records), read) == (RECORDS, sum(path.stat().st_size for path in paths))


def test_contiguous_shares_resume_on_other_ranks(tmp_path):
    put(path := tmp_path / "a.jsonl.zst", FILES[path.name]())
    options = {"shuffle": False, "contiguous": True, "collate": list, "buffer_size": "64KB"}
    records = []
    for rank in range(2):
        loader = sb.DataLoader(sb.BatchStream(path, 20, rank=rank, world_size=2, **options))
        records += [record for batch in islice(loader, 7) for record in batch]
    state = loader.state_dict()
    for rank in range(3):
        loader = sb.DataLoader(sb.BatchStream(path, 20, rank=rank, world_size=3, **options))
        loader.load_state_dict(state)
        records += [record for batch in loader for record in batch]
    assert by_id(records) == RECORDS
    with pytest.raises(ValueError, match="contiguous"):
        sb.DataLoader(sb.BatchStream(path, 20, **options | {"contiguous": False})).load_state_dict(state)
