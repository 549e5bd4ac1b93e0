import bz2
import gzip
import shutil
import subprocess
import tarfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tars
from support.tars import COMPRESSORS, END, member, npy, patched, tar

from streambatch import DataError, formats
from streambatch.core.columns import ABSENT, KEY, Arrays, Encoded, Objects, Scalars, to_records
from streambatch.core.schema import Field
from streambatch.formats import tar as tar_module
from streambatch.formats import tar_headers
from streambatch.formats.base import LARGE_RECORD, SEEKABLE, FetchedBlocks
from streambatch.formats.decoding import Decoding

CLEAN = {"d/a.bin": b"A", "d/a.txt": b"one", "d/b.bin": b"B", "d/b.txt": b"two"}
RECORDS = [{KEY: "d/a", "bin": b"A", "txt": "one"}, {KEY: "d/b", "bin": b"B", "txt": "two"}]
DIALECTS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
needs_tar = pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar program")


@pytest.fixture
def shard(tmp_path):
    return lambda data, name="shard.tar": tars.shard_at(tmp_path / name, data)


@pytest.fixture
def read(shard):
    return lambda data, **options: tars.read(shard(data), **options)


def table_of(shard, schema, **decoding):
    blocks = [block for block, _ in tars.scan(shard)]
    (table,) = tars.tables(formats.get("webdataset", schema, Decoding(**decoding)), shard, blocks)
    return table


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("format", DIALECTS)
@pytest.mark.parametrize("block_size", [1, 1 << 20])
def test_dialects_and_containers(read, format, compression, block_size):
    assert read(COMPRESSORS[compression](tar(CLEAN, format=format)), block_size=block_size) == RECORDS


@needs_tar
@pytest.mark.parametrize("format", ["v7", "ustar", "oldgnu", "gnu", "posix"])
def test_what_the_tar_program_writes(tmp_path, format):
    (tmp_path / "d").mkdir()
    for name, data in CLEAN.items():
        (tmp_path / name).write_bytes(data)
    subprocess.run(["tar", f"--format={format}", "-cf", "out.tar", "--no-recursion", "d", *CLEAN], cwd=tmp_path)
    assert tars.read(tars.shard_at(tmp_path / "out.tar")) == RECORDS


@pytest.mark.parametrize(
    "junk",
    ["d/._a.txt", "._d", "d/.DS_Store", "__MACOSX/d/._a.bin", "README", "d.1/README", "__meta__/x.json", "d/.hidden"],
)
@pytest.mark.parametrize("place", range(5))
def test_junk_anywhere_changes_nothing(read, junk, place):
    members = list(CLEAN.items())
    members.insert(place, (junk, b"junk"))
    assert read(tar(members)) == RECORDS


@pytest.mark.parametrize("note", ["README.md", "d/README.txt", "d/LICENSE.txt", "d/Thumbs.db"])
@pytest.mark.parametrize("place", [0, 2, 4])
def test_a_readme_with_an_extension_is_no_record(shard, note, place):
    members = list(CLEAN.items())
    members.insert(place, (note, b"about"))
    assert tars.read(shard(tar(members))) == RECORDS
    assert all(list(table) == ["bin", "txt"] for _, table in tars.scan(shard(tar(members))))


def test_a_record_that_the_scan_pauses_in_does_not_make_a_readme_look_like_data(read, monkeypatch):
    monkeypatch.setattr(tar_module, "_LOOK_AHEAD", 3000)
    members = {"a.txt": b"", "a.wav": bytes(9000), "README.txt": b""}
    assert [record[KEY] for record in read(tar(members), block_size=1, decode=False)] == ["a"]


def test_a_readme_that_is_like_the_other_records_is_one(read):
    assert len(read(tar({"a/README.md": b"1", "a/guide.md": b"2"}))) == 2
    assert len(read(tar({"a/README.md": b"1", "b/README.md": b"2"}))) == 2
    assert len(read(tar({"README.md": b"1", "README.json": b"2", "x.bin": b""}))) == 2


def test_records_marked_bad_are_left_out(read):
    members = {"d/0.__bad__": b"1", "d/0.txt": b"no", **CLEAN}
    assert read(tar(members)) == RECORDS


@pytest.mark.parametrize("count", [2, 9000])
def test_members_sorted_by_field_are_refused(read, count):
    members = [(f"{number}.{field}", b"x") for field in ("jpg", "txt") for number in range(count)]
    with pytest.raises(DataError, match=r"shard\.tar.*record '0'.*tar --sort=name"):
        read(tar(members, format=tarfile.USTAR_FORMAT), block_size=4096)


def test_a_key_may_return_as_a_whole_record(read):
    assert read(tar([*CLEAN.items(), *CLEAN.items()]), block_size=1) == RECORDS * 2


def test_two_members_for_one_field_are_refused(read):
    with pytest.raises(DataError, match="record 'a' has two members for the field 'jpg'"):
        read(tar({"a.jpg": b"", "a.JPG": b""}))


@pytest.mark.parametrize("names", [("a.bin", "a.bin"), ("a.bin", "a.txt")])
def test_one_key_in_two_shards_is_two_records(shard, names):
    shards = [shard(tar({name: b"%d" % number}), f"{number}.tar") for number, name in enumerate(names)]
    fetched = [tars.fetched_block(one, tars.scan(one)[0][0]) for one in shards]
    reader = formats.get("webdataset", {"bin": Field("bytes"), "txt": Field("text")}, Decoding(decode=False))
    assert to_records(reader.decode(FetchedBlocks.of(*fetched))) == [{names[0][2:]: b"0"}, {names[1][2:]: b"1"}]


@pytest.mark.parametrize(
    ("key", "format"),
    [
        ("k" * 200, tarfile.PAX_FORMAT),
        ("k" * 200, tarfile.GNU_FORMAT),
        ("p" * 110 + "/" + "k" * 89, tarfile.USTAR_FORMAT),
        ("k" * 96, tarfile.USTAR_FORMAT),
        ("./größe/音", tarfile.PAX_FORMAT),
        ("latin-\udce9", tarfile.GNU_FORMAT),
    ],
)
def test_keys_stay_intact(read, key, format):
    records = read(tar({"a.txt": b"1", f"{key}.txt": b"2", f"{key}.bin": b"3", "z.txt": b"4"}, format=format))
    assert records == [{KEY: "a", "txt": "1"}, {KEY: key, "txt": "2", "bin": b"3"}, {KEY: "z", "txt": "4"}]


def test_names_split_at_the_first_dot_of_their_last_part(read):
    records = read(tar({"v1.2/Track 2.0 (Clean).mp3": b"x", "a.": b"y"}), decode=False)
    assert records == [{KEY: "v1.2/Track 2", "0 (clean).mp3": b"x"}, {KEY: "a", "": b"y"}]


def test_a_field_per_file_is_refused(read):
    with pytest.raises(DataError, match=r"more than 1,000 different fields.*first dot"):
        read(tar({f"take{n}.{n}.mp3": b"" for n in range(1001)}))


@pytest.mark.parametrize("name", ["a.__key__", "a.__record__"])
def test_reserved_fields_are_refused(read, name):
    with pytest.raises(DataError, match="reserved"):
        read(tar({name: b""}))


def test_unusual_but_valid_headers(read):
    one = tar({"a.txt": b"hello"}, format=tarfile.GNU_FORMAT)
    variants = [
        patched(one, 124, b"\x80" + (5).to_bytes(11, "big")),
        patched(one, 124, b"          5 "),
        patched(one, 124, b"000000000005"),
        patched(one, 265, b"\xe9\xe9", signed=True),
        patched(one, 6, b"left over"),
        patched(one, 345, b"14000000000"),
        patched(one, 156, b"7"),
        patched(one, 156, b"\0"),
        one[:-512],
        patched(member("l", b"a.txt", type=b"L"), 124, b"00000000003") + tar({"other.bin": b"hello"}),
        tarfile.TarInfo.create_pax_global_header({"comment": "abc"}) + one,
        member("label.x", type=b"V") + member("pipe.x", type=tarfile.FIFOTYPE) + member("d.x", type=b"5") + one,
        member("latest", type=tarfile.SYMTYPE, linkname="l" * 200, format=tarfile.GNU_FORMAT) + one,
        patched(member("a.txt", b"hello", pax_headers={"size": "5"}), 1024 + 124, b"0" * 11) + END,
        patched(member("a.txt", b"hello", pax_headers={"size": "5"}), 1024 + 124, b"002") + END,
        member("a.txt", b"hello", pax_headers={f"SCHILY.xattr.{n}": "9 path=b\n" for n in range(40)}) + END,
    ]
    assert [read(variant) for variant in variants] == [[{KEY: "a", "txt": "hello"}]] * len(variants)


def test_a_member_whose_size_needs_the_first_octal_digits(read):
    data = bytes(17 << 20)
    assert read(tar({"a.bin": data, "b.bin": b"x"})) == [{KEY: "a", "bin": data}, {KEY: "b", "bin": b"x"}]


def test_a_tar_inside_a_tar_is_a_payload(read):
    inner = tar(CLEAN)
    for payload in (inner, inner[: -len(END)]):
        assert read(tar({"a.tar": payload, "b.tar": payload})) == [{KEY: key, "tar": payload} for key in "ab"]


def test_an_empty_archive_has_no_records(read):
    assert read(bytes(10240)) == read(tar({"README": b""})) == []


GOOD = tar(CLEAN)
REFUSED = {
    "link to 'a.txt'.*--dereference": member("b.txt", type=b"2", linkname="a.txt") + END,
    "sparse file": member("a.bin", type=b"S", format=tarfile.GNU_FORMAT) + END,
    "without --sparse": member("a.bin", pax_headers={"GNU.sparse.major": "1"}) + END,
    "unknown kind": member("a.bin", type=b"Q") + END,
    "joined by cat": GOOD + GOOD,
    "byte 1,024.*damaged or": GOOD[:1024] + bytes(2048) + GOOD[3072:],
    "unfinished download": GOOD[:2048] + bytes(17 << 20),
    "byte 1,024.*checksum": GOOD[:1024] + b"x" + GOOD[1025:],
    "size is not a number": patched(GOOD, 124, b"\xff" * 12),
    "PAX header is damaged": member("x", b"99 path=a.b\n", type=b"x") + GOOD,
    "announces a member": member("x", b"12 path=a.b\n", type=b"x") + END,
    "two long names": member("l", b"a.b", type=b"L") + member("l", b"c.d", type=b"L") + GOOD,
    "global PAX": tarfile.TarInfo.create_pax_global_header({"path": "a.b"}) + GOOD,
    "name has 5,004 bytes": tar({"k" * 5000 + ".txt": b""}),
    "member claims.*limit": patched(GOOD, 124, b"7" * 11),
    "PAX and GNU headers are above the limit": patched(member("x", type=b"x"), 124, b"1" + b"0" * 9 + b"\0") + GOOD,
    "cut short": patched(GOOD, 124, b"3" + b"0" * 10),
    "ends without": b"",
    "holds bzip2": bz2.compress(GOOD),
    "holds gzip": gzip.compress(gzip.compress(GOOD)),
    "does not start with a tar header.*version https": b"version https://git-lfs.example/spec\n",
    "does not start with a tar header.*<html>": b"<html>" * 200,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_whole_is_refused_with_the_cause_in_little_memory(shard, cause):
    bad = shard(REFUSED[cause])
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=rf"shard\.tar.*{cause}"):
            tars.scan(bad)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_tar_cut_anywhere_before_its_mark_is_refused(shard, compression):
    whole = tar(CLEAN, mtime=0.5)
    for size in range(256, len(whole) - 512, 256):
        with pytest.raises(DataError, match="cut short"):
            tars.scan(shard(COMPRESSORS[compression](whole[:size])))


def test_a_record_above_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(tar_module, "MAX_BLOCK", 2000)
    with pytest.raises(DataError, match="record 'd/a' is above the limit"):
        read(GOOD)


def test_a_long_run_of_junk_ends_a_record_but_cannot_halve_it(read, monkeypatch):
    monkeypatch.setattr(tar_module, "_LOOK_AHEAD", 1000)
    monkeypatch.setattr(tar_module, "_LONGEST_GAP", 5000)
    members, junk = list(CLEAN.items()), [("junk", b"")] * 50
    assert read(tar(members[:2] + junk + members[2:]), block_size=1) == RECORDS
    with pytest.raises(DataError, match="'d/a' are not next to each other"):
        read(tar(members[:1] + junk + members[1:]), block_size=1)


def test_large_records_are_blocks_of_their_own_where_the_shard_can_seek(shard):
    sizes = [1, 1, LARGE_RECORD, LARGE_RECORD, 1, 1, 1]
    data = tar({f"{number}.bin": bytes(size) for number, size in enumerate(sizes)})
    assert [block.records for block, _ in tars.scan(shard(data))] == [2, 1, 1, 3]
    assert [(block.records, block.chain) for block, _ in tars.scan(shard(gzip.compress(data)))] == [(7, SEEKABLE)]


@given(
    st.lists(st.lists(st.sampled_from([None, 0, 1, 512, 3000, 40_000]), min_size=3, max_size=3), max_size=20),
    st.sampled_from(list(COMPRESSORS)),
    st.sampled_from([1, 5000]),
    st.sampled_from([0, 0.5]),
)
def test_records_do_not_depend_on_where_the_scan_pauses(tmp_path_factory, sizes, compression, block_size, mtime):
    expected, members = [], [("README.md", b"about")] * any(size is not None for row in sizes for size in row)
    for number, row in enumerate(sizes):
        record = {field: bytes([number]) * size for field, size in zip("xyz", row, strict=True) if size is not None}
        members += [pair for field in record for pair in [(f"{number}.{field}", record[field]), ("._x", b"j")]]
        expected += [{KEY: str(number), **record}] if record else []
    shard = tars.shard_at(tmp_path_factory.getbasetemp() / "pause", COMPRESSORS[compression](tar(members, mtime=mtime)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tar_module, "_LOOK_AHEAD", 700)
        assert tars.read(shard, block_size) == expected


def test_what_webdataset_writes_takes_the_vectorised_path(tmp_path, monkeypatch):
    import webdataset

    arrays = [np.arange(6 * size, dtype=np.int32).reshape(size, 6) for size in (3, 0, 120)]
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for number, array in enumerate(arrays):
            writer.write({KEY: "k" * 60 * number + "0", "x.npy": array, "cls": 10**number, "bin": b"raw"})
    monkeypatch.delattr(tar_headers, "_list_in_turn")
    shard = tars.shard_at(tmp_path / "a.tar")
    fields = {"x.npy": Field("array", "int32", (None, 6)), "cls": Field("number", "int64"), "bin": Field("bytes")}
    for table in (tars.scan(shard)[0][1], table_of(shard, fields)):
        assert {name: type(column) for name, column in table.items()} == {
            "x.npy": Arrays,
            "cls": Scalars,
            "bin": Encoded,
        }
        assert table["cls"].values() == [1, 10, 100]
        np.testing.assert_equal(table["x.npy"].values(), arrays)
    assert list(table_of(shard, fields)) == list(fields)
    assert list(table_of(shard, fields, fields=("cls", KEY))) == [KEY, "cls"]


@pytest.mark.parametrize(
    "other",
    [
        npy(np.ones((2, 3), np.float32)),
        npy(np.arange(6, dtype=np.int32)),
        npy(np.arange(6, dtype=np.int32).reshape(1, 2, 3)),
        npy(np.asfortranarray(np.arange(6, dtype=np.int32).reshape(2, 3))),
        npy(np.arange(6, dtype=">i4").reshape(2, 3)),
        npy(np.arange(6, dtype=np.int32).reshape(2, 3), version=(2, 0)),
        npy(np.int32(7)),
        npy(["text"]),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("order", [1, -1])
def test_unlike_arrays_come_as_objects(shard, tmp_path, other, order):
    payloads = [npy(np.arange(6, dtype=np.int32).reshape(2, 3)), other][::order]
    ((_, table),) = tars.scan(shard(tar({f"{n}.npy": data for n, data in enumerate(payloads)})))
    assert type(table["npy"]) is Objects
    for value, data in zip(table["npy"].values(), payloads, strict=True):
        (tmp_path / "one.npy").write_bytes(data)
        expected = np.load(tmp_path / "one.npy")
        np.testing.assert_array_equal(value, expected.astype(expected.dtype.newbyteorder("=")), strict=True)
        assert value.flags.c_contiguous and value.flags.writeable


@given(st.integers(0, 3).flatmap(lambda n: st.lists(st.tuples(*[st.sampled_from([0, 1, 12])] * n), min_size=1)))
def test_shapes_come_from_the_headers(tmp_path_factory, shapes):
    arrays = [np.arange(np.prod(shape), dtype=np.float16).reshape(shape) for shape in shapes]
    data = tar({f"{number}.npy": npy(array) for number, array in enumerate(arrays)})
    ((_, table),) = tars.scan(tars.shard_at(tmp_path_factory.getbasetemp() / "shapes", gzip.compress(data)))
    assert type(table["npy"]) is Arrays
    for value, array in zip(table["npy"].values(), arrays, strict=True):
        np.testing.assert_array_equal(value, array, strict=True)


@pytest.mark.parametrize("texts", [[b"0", b"007", b"9" * 18], [b"-3", b"4\n", b" 5\r\n"], [b"1", b"9" * 30]])
@pytest.mark.parametrize("times", [1, 150])
def test_integers_are_what_int_makes_of_them(read, texts, times):
    texts = texts * times
    records = read(tar({f"{number}.cls": text for number, text in enumerate(texts)}))
    assert [record["cls"] for record in records] == [int(text) for text in texts]


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ("cls", b"1", b"cat"),
        ("cls", b"1", b""),
        ("cls", b"1", b"1.5"),
        ("npy", npy([1]), npy([1, 2])[:-8]),
        ("npy", npy([1]), npy(np.array([{}]))),
    ],
    ids=range(5),
)
def test_a_bad_member_fails_only_when_its_record_is_decoded(shard, field, good, bad):
    ((_, table),) = tars.scan(shard(tar({f"a.{field}": good, f"b.{field}": bad})))
    assert to_records({field: table[field].take(np.array([0]))}) == [{field: 1}]
    with pytest.raises(DataError, match=f"field '{field}'.*: False"):
        to_records(table)


def test_arrays_get_the_dtype_of_the_schema(shard):
    table = table_of(shard(tar({"a.npy": npy(np.int8([1, -2]))})), {"npy": Field("array", "int32", (None,))})
    np.testing.assert_array_equal(table["npy"].values()[0], np.int32([1, -2]), strict=True)


def test_missing_members_are_absent(shard):
    fields = {"cls": Field("number", "int64", optional=True), "txt": Field("text"), "npy": Field("array")}
    table = table_of(shard(tar({"a.txt": b"x", "b.txt": b"y", "b.cls": b"4"})), fields)
    assert table["cls"].values() == [ABSENT, 4]
    assert table["npy"].values() == [ABSENT, ABSENT]


def test_a_block_with_other_records_than_the_index_counts_is_refused(shard):
    one = shard(GOOD)
    block = tars.scan(one)[0][0]._replace(records=3)
    with pytest.raises(DataError, match=r"shard\.tar does not match the index"):
        formats.get("webdataset", {"bin": Field("bytes")}, Decoding()).decode(
            FetchedBlocks.of(tars.fetched_block(one, block))
        )


def test_public_tars_match_webdataset(public_data):
    import webdataset
    from webdataset.tariterators import group_by_keys, tar_file_expander

    paths = sorted([*public_data.rglob("*.tar"), *public_data.rglob("*.tgz")])
    assert paths
    for path in paths:
        with path.open("rb") as stream:
            samples = list(group_by_keys(tar_file_expander([{"url": "", "stream": stream}])))
        for sample in samples:
            del sample["__url__"]
        assert tars.read(tars.shard_at(path), 50_000, decode=False) == samples
        decode = webdataset.Decoder([webdataset.imagehandler("rgb8")], only=set(samples[0]) - {"wav"})
        for record, sample in zip(tars.read(tars.shard_at(path)), map(decode, samples), strict=True):
            if "wav" in record:
                assert (record.pop("wav") * 32768).astype("<i2").tobytes() == sample.pop("wav")[44:]
            np.testing.assert_equal(record, sample)
