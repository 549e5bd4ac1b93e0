import gzip
import json
import os
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from support.indexes import open_index

import streambatch as sb
from streambatch.cli import main
from streambatch.index.verify import verify


def write(folder, compression="zstd", count=200):
    with sb.ShardWriter(folder, shard_size=100_000, block_size=10_000, compression=compression) as writer:
        writer.write_all({"id": i, "tokens": np.arange(i % 50)} for i in range(count))
    return open_index(folder)


def flip(path, position, bit=0):
    """Damage as a disk does it, leaving the size and the time stamp."""
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1 << bit]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def run(*arguments):
    return CliRunner().invoke(main, ["verify", *map(str, arguments)])


@pytest.mark.parametrize("compression", ["zstd", None])
def test_a_sound_dataset_passes_here_and_over_http(tmp_path, web, compression):
    index = write(tmp_path / "data", compression)
    for source in (tmp_path / "data", f"{web.url}/data"):
        result = run(source)
        assert result.exit_code == 0
        assert f"200 records in {len(index.blocks)} blocks of {len(index.shards)} shards" in result.stdout
        assert result.stdout.endswith("no damage\n")


def test_all_damage_is_listed_with_its_records(tmp_path):
    index = write(tmp_path, None)
    paths = [shard.location.url for shard in index.shards]
    edges = [0, *index.blocks.records.cumsum().tolist()]
    firsts = np.searchsorted(index.blocks.shard, range(5)).tolist()
    for block in (1, 2, 5):
        flip(paths[0], index.blocks[block].offset + 600)
    os.remove(paths[1])
    os.truncate(paths[2], index.blocks[firsts[3] - 1].offset + 1)
    flip(paths[3], index.shards[3].size - 1)
    flip(index.file.url, index.manifest.index.size - 1)

    result = run(tmp_path, "--json")
    assert result.exit_code == 1
    assert [(damage["file"], damage["records"]) for damage in json.loads(result.stdout)["damage"]] == [
        (index.file.url, None),
        (paths[0], [edges[1], edges[3]]),
        (paths[0], [edges[5], edges[6]]),
        (paths[1], [edges[firsts[1]], edges[firsts[2]]]),
        (paths[2], None),
        (paths[2], [edges[firsts[3] - 1], edges[firsts[3]]]),
        (paths[3], None),
    ]
    result = run(tmp_path)
    assert (result.exit_code, len(result.stdout.splitlines())) == (1, 8)
    assert f"{paths[1]} is missing" in result.stdout


@pytest.mark.parametrize("compression", ["zstd", None])
def test_a_flipped_bit_or_a_cut_in_any_file_is_found(tmp_path, compression):
    write(tmp_path, compression, count=60)
    draw = random.Random(0)
    for path in sorted(tmp_path.iterdir()):
        sound = path.read_bytes()
        for position in draw.sample(range(len(sound) - 1), 10):
            flip(path, position, draw.randrange(8))
            assert path.name in verify(tmp_path).damage[0].message
            path.write_bytes(sound[:position])
            assert path.name in verify(tmp_path).damage[0].message
            path.write_bytes(sound)
    assert not verify(tmp_path).damage


def test_a_damaged_dataset_does_not_hide_the_next(tmp_path):
    first, second = write(tmp_path / "a"), write(tmp_path / "b")
    os.remove(first.file.url)
    os.remove(second.shards[0].location.url)
    assert len(verify([tmp_path / "a", tmp_path / "b"]).damage) == 2


def test_a_missing_dataset_is_a_plain_error(tmp_path):
    result = run(tmp_path / "nothing")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "nothing" in result.stderr


def lines(number):
    return "".join(json.dumps({"text": f"line {i} of {number}"}) + "\n" for i in range(100)).encode()


def test_every_foreign_file_that_cannot_be_read_is_listed(tmp_path):
    for number in range(4):
        packed = gzip.compress(lines(number))
        (tmp_path / f"{number}.jsonl.gz").write_bytes(packed[:-20] if number % 2 else packed)
    report = verify(tmp_path)
    assert [damage.file for damage in report.damage] == [str(tmp_path / f"{number}.jsonl.gz") for number in (1, 3)]
    assert (report.shards, report.records) == (4, 200)


@pytest.mark.parametrize("name", ["data.jsonl", "data.jsonl.gz", "data.parquet"])
@pytest.mark.parametrize("shared", [False, True])
def test_foreign_files_are_compared_with_their_index(tmp_path, name, shared):
    source = path = tmp_path / name
    if name.endswith("parquet"):
        pq.write_table(pa.table({"number": np.arange(1000)}), path)
    else:
        path.write_bytes(gzip.compress(lines(0)) if name.endswith("gz") else lines(0))
    if shared:
        sb.build_index(path, source := tmp_path / "index")
    assert not verify(source).damage
    flip(path, 130)
    assert [damage.file for damage in verify(source).damage] == [str(path)]
