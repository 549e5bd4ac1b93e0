import gzip
import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import servers
from support.paged import ids_of, length_of, use_tiny_pages, write

import streambatch as sb
from streambatch.core import paged_lengths
from streambatch.core.paged_lengths import PagedLengths
from streambatch.core.ranges import edges_of
from streambatch.index import pages, store
from streambatch.index.build import build_index
from streambatch.index.unmerge import shard_indexes
from streambatch.index.verify import verify
from streambatch.storage import Location

COUNT = 600
LENGTHS = [length_of(number) for number in range(COUNT)]


@pytest.fixture(autouse=True)
def tiny_pages(monkeypatch):
    use_tiny_pages(monkeypatch)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_tiny_pages(monkeypatch)
        return write(tmp_path_factory.mktemp("paged"), range(COUNT))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


def all_of(lengths):
    return lengths.take(np.arange(len(lengths))).tolist()


def test_pages_add_to_an_index_and_change_nothing_in_it(folder, monkeypatch):
    paged = store.load(Location(folder))
    monkeypatch.setattr(pages, "FEWEST_PAGES", 10**9)
    plain = store.save(Location(folder), paged.format, shard_indexes(paged), name="plain.json")
    assert paged.manifest.paging and not plain.manifest.paging and paged.manifest.version == 1
    assert paged.fingerprint == plain.fingerprint and paged.provisional_fields() == plain.provisional_fields()
    assert len(paged.pages) > 12 and paged.pages.tolist() == plain.pages.tolist()
    assert list(paged.blocks) == list(plain.blocks) and list(paged.shards) == list(plain.shards)
    for number in range(len(paged.pages) - 1):
        one, other = paged.page(number), plain.page(number)
        assert list(one.blocks) == list(other.blocks)
        assert [one.shards[n] for n in one.blocks.shard] == [other.shards[n] for n in other.blocks.shard]
    assert all_of(paged.paged_lengths("x")) == paged.lengths("x").tolist() == LENGTHS


def test_opening_and_looking_up_fetch_only_the_pages_in_use(original):
    with servers.FileServer(original) as server:
        records = sb.Records(server.url).rename(x="tokens")
        assert len(records) == COUNT and len(server.requests) <= 4
        assert records[-1]["tokens"].tolist() == [COUNT - 1] * LENGTHS[-1]
        few = sb.BatchStream(records[300:340].rename(tokens="x"), sb.TokenBudget(200), length="x")
        assert sorted(ids_of(few)) == list(range(300, 340))
        assert not records.index.has_all_blocks


def test_everything_else_works_on_pages(original):
    records = pickle.loads(pickle.dumps(sb.Records(original)))
    assert [record["id"] for record in records] == list(range(COUNT))
    short = records.filter(lambda r: r.length("x") < 9)
    assert sorted(ids_of(sb.BatchStream(short, 16))) == [n for n in range(COUNT) if LENGTHS[n] < 9]
    assert sorted(ids_of(sb.BatchStream(original, sb.TokenBudget(200), buffer_size="100KB"))) == list(range(COUNT))
    report = verify(original)
    assert report.records == COUNT and not report.damage


def test_folders_are_joined_by_their_pages(original, tmp_path):
    records = sb.Records([original, write(tmp_path / "few", range(COUNT, COUNT + 30), longer=300)])
    assert [record["id"] for record in records[COUNT - 40 :]] == list(range(COUNT - 40, COUNT + 30))
    assert all_of(records.index.paged_lengths("x")) == records.index.lengths("x").tolist()
    assert not records.index.has_all_blocks


@pytest.mark.parametrize("extension", ["jsonl.gz", "parquet"])
def test_other_programs_files_get_pages(tmp_path, extension):
    (tmp_path / "files").mkdir()
    for first in range(0, 300, 15):
        rows = [{"id": n, "x": [n] * LENGTHS[n]} for n in range(first, first + 15)]
        file = tmp_path / "files" / f"{first:03}.{extension}"
        if extension == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), file)
        else:
            file.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    build_index(tmp_path / "files", tmp_path / "index")
    for name in ("files", "index"):
        records = sb.Records(tmp_path / name)
        assert [record["id"] for record in records] == list(range(300))
        assert sorted(ids_of(sb.BatchStream(records[140:170], 4, length="x"))) == list(range(140, 170))
        assert not records.index.has_all_blocks


@pytest.mark.parametrize("fewest_pages", [8, 10**9], ids=["with pages", "by a writer that knows no pages"])
def test_an_open_index_outlives_appends(folder, monkeypatch, fewest_pages):
    records = sb.Records(folder)
    lengths = records.index.paged_lengths("x")
    monkeypatch.setattr(pages, "FEWEST_PAGES", fewest_pages)
    for first in (COUNT, COUNT + 40):
        write(folder, range(first, first + 40), longer=300, append=True)
        assert not (folder / records.index.file.name).exists()
        assert records[first - COUNT + 200]["id"] == first - COUNT + 200
    assert records[-1]["id"] == COUNT - 1 and all_of(lengths) == LENGTHS
    assert sorted(ids_of(sb.BatchStream(records, 50, length="x"))) == list(range(COUNT))


def test_an_open_index_never_takes_pages_of_other_data(folder):
    records = sb.Records(folder)
    lengths = records.index.paged_lengths("x")
    write(folder, range(1, COUNT + 50), overwrite=True)
    for use in (lambda: records[-1], lambda: all_of(lengths), lambda: records.column("id")):
        with pytest.raises(sb.StorageError, match="overwritten"):
            use()


def test_a_damaged_page_is_reported(folder):
    index = store.load(Location(folder))
    file = folder / index.file.name
    data = bytearray(file.read_bytes())
    data[index.manifest.paging.pages.offset - 1] ^= 1
    data[index.manifest.columns[("x",), 0].section.offset] ^= 1
    file.write_bytes(data)
    records = sb.Records(folder)
    for use in (lambda: records[-1], lambda: all_of(records.index.paged_lengths("x"))):
        with pytest.raises(sb.DataError, match="is damaged"):
            use()


@given(st.lists(st.lists(st.integers(0, 300), min_size=1, max_size=4), min_size=1, max_size=8), st.data())
def test_paged_lengths_act_as_an_array(parts, data):
    parts = [np.repeat(part, data.draw(st.sampled_from([1, 100]))) for part in parts]
    array, edges = np.concatenate(parts).astype(np.uint16), edges_of(np.array(list(map(len, parts))))
    start = data.draw(st.integers(0, len(array) - 1))
    stop = data.draw(st.integers(start + 1, len(array)))
    whole = PagedLengths.of(array, edges)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(paged_lengths, "_PAGES_KEPT", 1)
        paged = pickle.loads(pickle.dumps(PagedLengths.joined([whole.between(start, stop), whole])))
    array = np.concatenate([array[start:stop], array])
    assert (paged.max(), paged.argmax(), paged.argmin()) == (array.max(), array.argmax(), array.argmin())
    assert paged.summaries["total"].sum() == np.maximum(array, 1).sum()
    assert paged[start:stop].tolist() == array[start:stop].tolist()
    runs = st.tuples(st.integers(0, len(array) - 1), st.sampled_from([1, 99]))
    for some in data.draw(st.lists(st.lists(runs), max_size=4)):
        positions = np.array([at for first, count in some for at in range(len(array))[first : first + count]], np.int64)
        assert paged.take(positions).tolist() == array[positions].tolist()
