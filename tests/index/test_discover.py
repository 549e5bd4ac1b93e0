import bz2
import gzip
import json

import fsspec
import numpy as np
import pytest
import zstandard
from support.indexes import open_index
from support.servers import FileServer
from support.sources import jsonl, own, parquet, put, read
from support.tars import tar

from streambatch import DataError


def ids(source, **options):
    return [record["id"] if "id" in record else record["cls"] for record in read(source, **options)]


@pytest.fixture
def data(tmp_path):
    for number, name in enumerate(["s-08.jsonl", "s-09.jsonl", "s-10.jsonl", "z/deep/s-11.jsonl"]):
        put(tmp_path / "data" / name, [{"id": number}])
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("@", [0, 1, 2, 3]),
        ("@/", [0, 1, 2, 3]),
        ("file://@", [0, 1, 2, 3]),
        ("@/s-09.jsonl", [1]),
        ("@/*.jsonl", [0, 1, 2]),
        ("@/**/s-1?.jsonl", [2, 3]),
        ("@/[y-z]", [3]),
        ("@/s-{08..10}.jsonl", [0, 1, 2]),
        ("@/{z,s-0*}", [3, 0, 1]),
        ("@/s-10.jsonl::@/s-{08,09}.jsonl", [2, 0, 1]),
    ],
)
def test_patterns(data, pattern, expected):
    assert ids(pattern.replace("@", str(data))) == expected


def test_a_glob_for_folders_passes_over_a_readme_beside_them(data):
    put(data / "z" / "README.md", b"about")
    assert ids(f"{data}/z/*") == [3]


def test_lists_keep_their_order_and_may_hold_paths(data, monkeypatch):
    monkeypatch.chdir(data)
    assert ids([data / "z", "s-0*"]) == [3, 0, 1]
    assert ids(iter(sorted(data.glob("*.jsonl"), reverse=True))) == [2, 1, 0]


@pytest.mark.parametrize(
    "name", ["a[1].jsonl", "a{1,2}.jsonl", "a::b.jsonl", "a*.jsonl", "x[1]/a.jsonl", "a %20#.jsonl"]
)
def test_a_real_name_is_not_a_pattern(tmp_path, name):
    put(tmp_path / "a1.jsonl", [{"id": 0}])
    path = put(tmp_path / name, [{"id": 1}])
    assert ids(str(path)) == [1]
    assert 1 in ids(str(path.parent))


def test_http_needs_no_listing_and_its_credentials_are_not_stored(data, cache):
    with FileServer(data) as server:
        url = server.url.replace("://", "://user:secret@")
        assert ids(url + "/s-{08..10}.jsonl?token=secret") == [0, 1, 2]
        assert all("token=secret" in path for _, path, _ in server.requests)
        with pytest.raises(FileNotFoundError, match="HTTP cannot list a folder"):
            open_index(f"{server.url}/z")
    assert not any(b"secret" in file.read_bytes() for file in cache.rglob("*") if file.is_file())


def test_a_store_with_listings():
    store = fsspec.filesystem("memory")
    store.pipe(
        {"/listed/a[0].jsonl": jsonl([{"id": 0}]), "/listed/b/c.jsonl": jsonl([{"id": 1}]), "/listed/_SUCCESS": b""}
    )
    try:
        assert (ids("memory://listed"), ids("memory://listed/*/*"), ids("memory://listed/a[0].jsonl")) == (
            [0, 1],
            [1],
            [0],
        )
    finally:
        store.rm("/listed", recursive=True)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("pipe:aws s3 cp s3://b/x-{0..9}.tar -", ValueError, r"give the URL itself, 's3://b/x-\{0..9\}.tar'"),
        ("pipe:cat a.tar", ValueError, "shell command"),
        ("simplecache::memory://a", ValueError, r"cache=\.\.\."),
        ("missing", FileNotFoundError, "no file or folder at .*missing"),
        ("*.tar", FileNotFoundError, "no file matches"),
        ("s-{08..11}.jsonl", FileNotFoundError, "s-11.jsonl"),
        ("s-{0..99999999999}.tar", ValueError, "more than 1,000,000 names"),
        ("", ValueError, "path is empty"),
        ([], ValueError, "empty list"),
        ({"z"}, TypeError, "give a list"),
        (None, TypeError, "not NoneType"),
        ([{"id": 1}], TypeError, "not dict"),
        (["s-08.jsonl", "./s-0*"], ValueError, "s-08.jsonl more than once"),
    ],
)
def test_bad_sources(data, monkeypatch, source, error, message):
    monkeypatch.chdir(data)
    with pytest.raises(error, match=message):
        open_index(source)


def test_empty_sources(tmp_path):
    with pytest.raises(FileNotFoundError, match="is empty"):
        open_index(tmp_path)
    put(tmp_path / "table.xlsx", b"PK")
    with pytest.raises(FileNotFoundError, match=r"only 'table\.xlsx'"):
        open_index(tmp_path)
    with pytest.raises(DataError, match="convert it to Parquet"):
        open_index(tmp_path / "table.xlsx")
    put(tmp_path / "a.jsonl", b"")
    put(tmp_path / "b.jsonl.gz", gzip.compress(b"\n"))
    with pytest.raises(DataError, match="has no records"):
        open_index(tmp_path)
    put(tmp_path / "c.jsonl", [{"id": 0}])
    assert ids(tmp_path) == [0]


def test_a_link_to_another_shard_is_refused_but_links_to_one_blob_are_not(data, tmp_path):
    for name in ("a.jsonl", "b.jsonl"):
        (data / "z" / name).symlink_to(data / "s-08.jsonl")
    assert ids(data / "z") == [0, 0, 3]
    with pytest.raises(ValueError, match="more than once"):
        open_index(data)


SHARDS = {"a.jsonl": jsonl([{"id": 0}]), "a.tar": tar({"k.cls": b"0"}), "a.parquet": parquet([{"id": 0}])}


@pytest.mark.parametrize("glob", ["", "/*"])
@pytest.mark.parametrize("name", SHARDS)
def test_other_files_are_passed_over(tmp_path, name, glob):
    put(tmp_path / name, SHARDS[name])
    others = "_SUCCESS README README.md readme.txt LICENSE.txt a.tar.idx a.jsonl.idx a_stats.json dataset_info.json"
    for other in f"{others} .a.jsonl ._a.tar .git/a.txt _temporary/0/a.jsonl .nv-meta/.info.json {name}.part".split():
        put(tmp_path / other, b'{"id": 1}\n')
    put(tmp_path / "whatever.json", json.dumps({"shards": 1}, indent=1).encode())
    assert ids(f"{tmp_path}{glob}") == [0]


def test_shards_with_unusual_names_are_not_passed_over(tmp_path):
    names = ["000000_0", "_x.jsonl", "a.JSONL", "b.jsonl-00000-of-00001", "c.00000-of-00001.json.gz", "index.jsonl"]
    for number, name in enumerate([*names, "more.json", "part-00000.gz", "readme-corpus.jsonl"]):
        content = jsonl([{"id": number}] * 2)
        put(tmp_path / name, gzip.compress(content) if name.endswith("gz") else content)
    assert ids(tmp_path)[::2] == list(range(9))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstandard.compress])
def test_content_decides_where_the_name_does_not(tmp_path, compress):
    assert ids(put(tmp_path / "a.tar.zst", compress(SHARDS["a.tar"]))) == [0]
    assert ids(put(tmp_path / "tar.bin", compress(SHARDS["a.tar"]))) == [0]
    assert ids(put(tmp_path / "lines", compress(SHARDS["a.jsonl"]))) == [0]
    assert ids(put(tmp_path / "table", SHARDS["a.parquet"])) == [0]
    assert read(put(tmp_path / "train.en", compress(b"{a} b"))) == [{"text": "{a} b"}]


def test_tars_go_before_metadata_of_the_same_name(tmp_path):
    put(tmp_path / "a.tar", SHARDS["a.tar"])
    put(tmp_path / "a.parquet", parquet([{"id": 1}]))
    assert (ids(tmp_path), ids(f"{tmp_path}/*.parquet")) == ([0], [1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.parquet", SHARDS["a.parquet"], r"several formats: 1 jsonl .* and 1 parquet .*/\*\.jsonl'"),
        ("b.txt", b"text", "several formats"),
        ("b.json", SHARDS["a.jsonl"], "could be a shard of one line or notes"),
        ("b.jsonl.bz2", bz2.compress(b"{}"), "use gzip or zstd"),
        ("_delta_log/0.json", b"{}", "Delta table"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doubtful_folders_are_refused(tmp_path, name, content, message):
    put(tmp_path / "a.jsonl", SHARDS["a.jsonl"])
    put(tmp_path / name, content)
    with pytest.raises(ValueError, match=message):
        open_index(tmp_path)


def test_an_own_dataset_opens_without_listing_or_extra_requests(tmp_path):
    own(tmp_path / "data", [{"id": 0}])
    with FileServer(tmp_path) as server:
        assert open_index(f"{server.url}/data").format == "streambatch"
        assert all("/data/streambatch" in path for _, path, _ in server.requests) and len(server.requests) <= 3


def test_own_datasets_in_a_list_are_their_union(tmp_path):
    first = own(tmp_path / "a", [{"id": 0, "x": [], "w": 1}])
    second = own(tmp_path / "b.jsonl", [{"id": 1, "x": [0.5] * 300, "w": 0.5}])
    assert read([second, first]) == read(second) + read(first)
    index = open_index(f"{tmp_path}/[ab]*")
    assert (index.lengths("x").tolist(), index.values("w").tolist()) == ([0, 300], [1, 0.5])
    assert index.fingerprint != open_index([second, first]).fingerprint
    with pytest.raises(ValueError, match="holds the datasets"):
        open_index(tmp_path)
    with pytest.raises(ValueError, match="more than once"):
        open_index([first, first])
    with pytest.raises(DataError, match="the second 'id'"):
        open_index([first, own(tmp_path / "c", [{"id": 2}])])
    with pytest.raises(DataError, match="'x' is float64 array"):
        open_index([second, own(tmp_path / "d", [{"id": 2, "x": np.zeros(1, "f4"), "w": 1}])])
    with pytest.raises(ValueError, match="and plain files"):
        open_index([first, put(tmp_path / "e.jsonl", [{"id": 3}])])


def test_own_shards_are_never_read_as_foreign_tars(tmp_path):
    own(tmp_path / "data", [{"id": 0}], compression=None)
    for source in (f"{tmp_path}/data/*.tar", next(tmp_path.glob("data/*.tar"))):
        with pytest.raises(ValueError, match="name its folder"):
            open_index(source)
    (tmp_path / "data" / "streambatch.json").unlink()
    for source in (tmp_path / "data", tmp_path):
        with pytest.raises(DataError, match="unfinished dataset"):
            open_index(source)


def test_text_about_authors_is_data_but_a_list_of_authors_is_not(tmp_path):
    for name in ("AUTHORS.txt", "authors.txt", "books.txt"):
        (tmp_path / name).write_text(name)
    assert [record["text"] for record in read(tmp_path)] == ["authors.txt", "books.txt"]
