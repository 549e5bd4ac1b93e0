import gzip
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import zstandard
from support import tars
from support.tars import COMPRESSORS, tar

from streambatch import DataError, formats
from streambatch.core.columns import KEY, to_records
from streambatch.core.schema import Field
from streambatch.formats.base import MAX_BLOCK, SEEKABLE, FetchedBlocks, Shard
from streambatch.formats.compression import RawStream, sniff
from streambatch.formats.decoding import Decoding
from streambatch.storage import Location

PAYLOADS = [np.random.default_rng(number).bytes(700) for number in range(12)]
RAW = tar({f"{number}.bin": data for number, data in enumerate(PAYLOADS)})
RECORDS = [{KEY: str(number), "bin": data} for number, data in enumerate(PAYLOADS)]
SKIPPABLE = b"\x5e\x2a\x4d\x18\x03\0\0\0abc"
READER = formats.get("webdataset", {"bin": Field("bytes")}, Decoding())


def checked_zstd(data):
    return zstandard.ZstdCompressor(write_checksum=True).compress(data)


def streamed_zstd(data, **parameters):
    settings = zstandard.ZstdCompressionParameters(**parameters)
    compressor = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    return compressor.compress(data) + compressor.flush()


CONTAINERS = {
    "gzip members": gzip.compress(RAW[:777]) + gzip.compress(b"") + gzip.compress(RAW[777:]),
    "gzip padded": gzip.compress(RAW) + bytes(100),
    "zstd frames": zstandard.compress(RAW[:777]) + zstandard.compress(b"") + checked_zstd(RAW[777:]),
    "zstd skippable": SKIPPABLE + zstandard.compress(RAW[:777]) + SKIPPABLE + zstandard.compress(RAW[777:]) + SKIPPABLE,
    "zstd long window": streamed_zstd(RAW, window_log=28),
    "plain": RAW,
}


def test_sniffing():
    heads = [gzip.compress(b""), zstandard.compress(b""), SKIPPABLE, RAW, b"", b"\x1f"]
    assert [sniff(head[:4]) for head in heads] == ["gzip", "zstd", "zstd", None, None, None]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("block_size", [4000, 1 << 20])
def test_containers_are_read_whole_whatever_their_name(tmp_path, container, block_size):
    assert tars.read(tars.shard_at(tmp_path / "a.tar.zst", CONTAINERS[container]), block_size) == RECORDS


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_remote_shard_is_fetched_in_chunks(monkeypatch, container):
    monkeypatch.setattr("streambatch.formats.compression._CHUNK", 777)
    data, location = CONTAINERS[container], Location("memory://compression/a.tar")
    location.write(data)
    assert tars.read(Shard(location, len(data), sniff(data)), 4000) == RECORDS
    location.remove()


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress, checked_zstd])
def test_a_stream_cut_anywhere_is_refused(tmp_path, compress):
    data = compress(b"some text " * 9 + bytes(300_000))
    for size in range(4, len(data)):
        stream = RawStream(tars.shard_at(tmp_path / "cut", data[:size]))
        with closing(stream), pytest.raises(DataError, match="cut is damaged or cut short"):
            stream.fill(np.empty(400_000, np.uint8))


@pytest.mark.parametrize("compress", [gzip.compress, checked_zstd])
@pytest.mark.parametrize("damage", ["payload", "check", "garbage"])
def test_damage_is_found_at_scan(tmp_path, compress, damage):
    data = bytearray(compress(RAW))
    if damage == "garbage":
        data += b"garbage"
    else:
        data[len(data) // 2 if damage == "payload" else -5 if compress is gzip.compress else -1] ^= 1
    with pytest.raises(DataError, match="bad is damaged"):
        tars.scan(tars.shard_at(tmp_path / "bad", bytes(data)))


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_a_stream_is_one_chain_that_a_cursor_skips_along(tmp_path, compression):
    shard = tars.shard_at(tmp_path / "a", COMPRESSORS[compression](RAW))
    blocks = [block for block, _ in tars.scan(shard, 1)]
    assert {block.chain for block in blocks} == {0}
    assert sum(block.size for block in blocks) == shard.size
    with closing(READER.open(shard, 0)) as cursor:
        assert [to_records(cursor.read(blocks[n])) for n in (3, 4, 11)] == [[{"bin": PAYLOADS[n]}] for n in (3, 4, 11)]
        with pytest.raises(ValueError, match="behind the cursor"):
            cursor.read(blocks[0])
    assert [block.chain for block, _ in tars.scan(shard)] == [SEEKABLE]


@pytest.mark.parametrize("now", [RAW.replace(PAYLOADS[5], PAYLOADS[6]), RAW[:8000]], ids=["changed", "shorter"])
def test_a_cursor_notices_a_changed_stream(tmp_path, now):
    block = tars.scan(tars.shard_at(tmp_path / "a", gzip.compress(RAW)), 1)[5][0]
    cursor = READER.open(tars.shard_at(tmp_path / "a", gzip.compress(now)), 0)
    with closing(cursor), pytest.raises(DataError, match="does not match the index"):
        cursor.read(block)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("raw_size", [MAX_BLOCK + 1, 1 << 20, 1000, -1])
def test_a_wrong_raw_size_is_refused(tmp_path, compression, raw_size):
    shard = tars.shard_at(tmp_path / "a", COMPRESSORS[compression](RAW))
    block = tars.scan(shard)[0][0]._replace(raw_size=raw_size)
    with pytest.raises(DataError):
        READER.decode(FetchedBlocks.of(tars.fetched_block(shard, block)))


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_memory_does_not_grow_with_the_stream(tmp_path, compression):
    compress, payload = COMPRESSORS[compression], bytes(1 << 20)
    records = b"".join(tars.member(f"{number}.bin", payload) for number in range(8))
    shard = tars.shard_at(tmp_path / "a", compress(records) * 20 + compress(tars.END))
    tracemalloc.start()
    try:
        blocks = [block for block, _ in READER.scan(shard, 1 << 20)]
        with closing(READER.open(shard, 0)) as cursor:
            assert to_records(cursor.read(blocks[-1])) == [{"bin": payload}]
        assert tracemalloc.get_traced_memory()[1] < 48 << 20
    finally:
        tracemalloc.stop()
    assert len(blocks) == 160
