"""Whole epochs from remote stores."""

import gzip
import json
import os
import random
import time
import traceback
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from support.indexes import open_index
from support.servers import BUCKET, FaultyProxy, FileServer

import streambatch as sb
from streambatch.index import store
from streambatch.index.unmerge import shard_indexes
from streambatch.storage import Location

COUNT = 1500


def write(url, count=COUNT, seed=0, **options):
    draw = np.random.default_rng(seed)
    with sb.ShardWriter(url, **{"shard_size": 1_000_000, "block_size": 30_000, **options}) as writer:
        writer.write_all({"id": i, "tokens": draw.integers(0, 50_000, draw.integers(1, 200))} for i in range(count))


def loader(source, workers=0, **options):
    options = {"length": "tokens", "buffer_size": 400_000, **options}
    return sb.DataLoader(sb.BatchStream(source, sb.TokenBudget(2048), **options), num_workers=workers)


def contents(batches):
    return [(batch["id"].tolist(), batch["tokens"].numpy().tobytes()) for batch in batches]


def shard_requests(server):
    return [target for _, target, _ in server.requests if ".tar" in target]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "data"
    write(folder)
    return folder


@pytest.fixture
def served(data):
    with FileServer(data.parent) as server:
        yield server


@pytest.fixture(params=["http", "moto", "seaweed"])
def remote(request, short_pauses):
    """A server that can inject faults, and the URL and options of the dataset on it."""
    if request.param == "http":
        server = request.getfixturevalue("served")
        yield server, f"{server.url}/data", None
        return
    options, url = request.getfixturevalue(request.param), f"s3://{BUCKET}/batches"
    if not Location(url, options).files():
        with FaultyProxy(options, failure_rate=0.2) as proxy:
            write(url, storage_options=proxy.options)
    with FaultyProxy(options) as proxy:
        yield proxy, url, proxy.options


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_equal_local_ones_with_and_without_faults(data, remote, workers):
    server, url, options = remote
    expected = contents(loader(sb.Records(data)[:500], workers))
    assert sorted(i for ids, _ in expected for i in ids) == list(range(500))
    for server.failure_rate in (0, 0.2):
        records = sb.Records(url, storage_options=options)[:500]
        assert records[7]["id"] == 7  # The parent uses the store, and then forks.
        assert contents(loader(records, workers)) == expected
    assert server.faults_injected > 2


def test_the_manifest_and_the_index_are_retried(data, served, short_pauses):
    served.script.extend([503, "short", None, "reset", 429, None, "short", 500])
    assert len(loader(f"{served.url}/data")) == len(loader(data))
    assert not served.script


def test_a_server_that_ignores_ranges_gives_the_same_batches(data, served):
    served.ranges = False
    assert contents(loader(f"{served.url}/data")) == contents(loader(data))


def test_foreign_files_are_read_in_place_under_faults(tmp_path, web, short_pauses):
    for number, pack in enumerate([bytes, gzip.compress, bytes]):
        records = ({"id": 100 * number + i, "tokens": list(range(i + 1))} for i in range(100))
        (tmp_path / f"{number}.jsonl").write_bytes(pack("\n".join(map(json.dumps, records)).encode()))
    web.failure_rate = 0.2
    assert contents(loader(web.url + "/{0..2}.jsonl")) == contents(loader(tmp_path))


def test_ten_thousand_shards_open_in_ten_requests(tmp_path, web):
    write(tmp_path / "one", count=3)
    (one,) = shard_indexes(open_index(tmp_path / "one"))
    folder = Location(tmp_path / "many")
    copies = (replace(one, shard=replace(one.shard, location=folder / f"{i}.tar.zst")) for i in range(10_000))
    store.save(folder, "streambatch", copies)
    records = sb.Records(f"{web.url}/many")
    assert len(records) == 30_000 and len(loader(records)) > 0
    assert len(web.requests) <= 10


def test_two_workers_fetch_little_more_than_is_stored(data, served):
    assert open_index(data).blocks.raw_size.sum() >= 10 * 400_000
    assert len(contents(loader(f"{served.url}/data", workers=2))) > 0
    stored = sum(path.stat().st_size for path in data.iterdir())
    assert 0.95 * stored <= served.bytes_sent <= 1.25 * stored


def test_requests_run_ahead_together(served):
    batches = loader(f"{served.url}/data", buffer_size="2MB")
    served.latency = 0.2
    next(iter(batches))
    assert served.most_in_flight >= 16


def test_leaving_early_leaves_no_request_behind(served):
    batches = iter(loader(f"{served.url}/data", shuffle=False))
    next(batches)
    served.wait_until_idle()
    served.script.extend(["stall"] * 100)
    while not served.faults_injected:
        next(batches)
        time.sleep(0.02)
    batches.close()
    served.wait_until_idle()


def test_a_second_epoch_comes_from_the_cache(data, served, tmp_path):
    local, cached = loader(data, 2), loader(sb.Records(f"{served.url}/data", cache=tmp_path), 2)
    assert contents(cached) == contents(local)
    served.reset_counters()
    assert contents(cached) == contents(local)
    assert shard_requests(served) == []


def test_a_small_or_damaged_cache_and_a_replaced_dataset_give_right_data(tmp_path, web):
    cache = tmp_path / "cache", 200_000
    for seed in (0, 0, 1):
        write(tmp_path / "data", count=600, seed=seed, overwrite=True)
        assert contents(loader(sb.Records(f"{web.url}/data", cache=cache))) == contents(loader(tmp_path / "data"))
        entries = list(cache[0].rglob("*.block"))
        assert 0 < sum(path.stat().st_size for path in entries) <= 200_000 + 4 * 30_000
        for path in entries[::2]:
            path.write_bytes(path.read_bytes()[::-1])


@pytest.mark.parametrize("compression", ["zstd", None])
@pytest.mark.parametrize("over_http", [False, True])
def test_no_flipped_bit_or_cut_gives_wrong_data(tmp_path, web, compression, over_http):
    write(tmp_path / "data", count=12, shard_size=20_000, block_size=8000, compression=compression)
    source, draw = f"{web.url}/data" if over_http else tmp_path / "data", random.Random(over_http)
    expected = contents(loader(source))
    for path in sorted((tmp_path / "data").iterdir()):
        sound, refusals = path.read_bytes(), 0
        for position in draw.sample(range(len(sound)), 8):
            flipped = bytearray(sound)
            flipped[position] ^= 1 << draw.randrange(8)
            for damaged in (flipped, sound[:position]):
                path.write_bytes(damaged)
                try:
                    assert contents(loader(source)) == expected  # Not every byte is read: a tar's end marker is not.
                except sb.DataError as error:
                    assert path.name in str(error)
                    refusals += 1
        path.write_bytes(sound)
        assert refusals >= 8


def test_skipping_leaves_out_just_what_is_lost_and_keeps_the_steps(tmp_path, web, caplog):
    write(tmp_path / "data", count=600, shard_size=300_000)
    index = open_index(tmp_path / "data")
    os.remove(index.shards[1].location.url)
    with open(index.shards[0].location.url, "r+b") as file:
        file.write(b"damage")
    block_of = np.repeat(np.arange(len(index.blocks)), index.blocks.records)
    readable = np.flatnonzero((block_of != 0) & (index.blocks.shard[block_of] != 1)).tolist()

    with pytest.raises(sb.DataError, match=r"\.tar\.zst"):
        contents(loader(f"{web.url}/data"))
    ranks = [loader(f"{web.url}/data", on_error="skip", rank=rank, world_size=3) for rank in range(3)]
    epochs = [contents(rank) for rank in ranks]
    assert {len(epoch) for epoch in epochs} == {len(ranks[0])}
    assert sorted(i for epoch in epochs for ids, _ in epoch for i in ids) == readable
    assert sum(rank.stats().skipped for rank in ranks) == 600 - len(readable)
    assert index.shards[1].location.name in caplog.text


def test_credentials_reach_no_index_checkpoint_log_or_error(tmp_path, web, caplog, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    write(tmp_path / "own", count=50)
    (tmp_path / "foreign.jsonl").write_text(json.dumps({"id": 0, "tokens": [1, 2, 3]}))
    options = {"headers": {"X-Key": "header-secret"}}
    url = web.url.replace("://", "://ann:login-secret@") + "/{}?sig=query-secret"
    sb.build_index(url.format("foreign.jsonl"), tmp_path / "shared", storage_options=options)

    texts = []
    for name in ("own", "foreign.jsonl"):
        records = sb.Records(url.format(name), storage_options=options, cache=tmp_path / "blocks")
        failing, skipping = loader(records), loader(records, on_error="skip")
        for status in (403, 404):
            web.script.extend([status] * 1000)
            with pytest.raises((PermissionError, sb.DataError)) as caught:
                contents(failing)
            with suppress(PermissionError, sb.DataError):
                contents(skipping)
            web.script.clear()
            texts += traceback.format_exception(caught.value)
        contents(failing)
        texts += [json.dumps(failing.state_dict()), repr(records), repr(records.index.shards[0]), repr(records.index)]
    texts += [caplog.text, *(str(path) + repr(path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file())]
    assert "skipping" in caplog.text
    assert [text for text in texts if "-secret" in text] == []
