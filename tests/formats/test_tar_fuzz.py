"""Mutated tars: nothing but DataError may come out, and what is accepted is what Python's tarfile finds."""

import io
import tarfile
from contextlib import suppress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import tars
from support.tars import COMPRESSORS, END, member, npy, patched, tar

from streambatch import DataError
from streambatch.core.columns import KEY
from streambatch.formats import codecs, tar_headers
from streambatch.formats.tar_headers import BadTarError

MEMBERS = {"a.cls": b"12", "a.npy": npy(np.eye(2)), "d" * 101 + "/b.npy": npy(np.ones((1, 3))), "c.txt": b"x" * 512}
SEEDS = [
    tar(MEMBERS, format=tarfile.USTAR_FORMAT),
    tar(MEMBERS, format=tarfile.GNU_FORMAT),
    tar(MEMBERS, mtime=0.5),
    member("d", type=tarfile.DIRTYPE) + member("d/a.tar", tar({"b.txt": b"x"})) + member("d/._a.tar", b"x") + END,
]
PLACES = st.sampled_from([0, 1, 3, 8, 20, 60, 99, 124, 126, 131, 134, 135, 156, 257, 262, 345]) | st.integers(0, 499)
WORDS = [b"\0", b" ", b"0", b"1", b"7", b"x", b"g", b"L", b"K", b"5", b"/", b".", b"\x80", b"\n", b"9 size=1\n"]
EDITS = st.lists(st.tuples(st.integers(0, 15), PLACES, st.sampled_from(WORDS) | st.binary(max_size=4)), max_size=4)


def mutated(data, edits):
    """Edit bytes, keeping headers' checksums right so that the edit gets past them."""
    for sector, place, new in edits:
        start = sector * 512 % len(data)
        if data[start + 257 : start + 262] == b"ustar":
            data = patched(data, start + place, new)
        else:
            data = data[: start + place] + new + data[start + place + len(new) :]
    return data


def files_of(listing):
    members = listing.members
    columns = (members.begins.tolist(), members.starts.tolist(), members.sizes.tolist(), members.names().tolist())
    return list(zip(*columns, strict=True))


def check_listings_agree(data):
    raw = np.frombuffer(data[: len(data) & -512], np.uint8)
    if at_once := tar_headers._list_at_once(raw, verify=True):
        try:
            in_turn = tar_headers._list_in_turn(raw)
        except BadTarError as error:
            # The fault lies in a member that is not whole yet, so it is found when more of the shard is there.
            assert error.offset >= at_once.end and not at_once.marked
        else:
            assert (files_of(at_once), at_once[1:]) == (files_of(in_turn), in_turn[1:])
    with suppress(BadTarError):
        tar_headers.list_members(raw, verify=False).members.names()


def tarfile_members(data):
    """None where tarfile refuses, stops early without a word, or departs from GNU tar."""
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as archive:
            infos = archive.getmembers()
            if any(data[archive.offset :]):
                return None
            for info in infos:
                header = data[info.offset_data - 512 : info.offset_data]
                odd_prefix = header[345] and header[257:263] != b"ustar\0"
                odd_path = "\0" in info.name or info.pax_headers.get("path", "x")[-1:] in ("", "/")
                if odd_prefix or odd_path or not info.name or (header[156] == 0 and info.isdir()):
                    return None
            return [(info.name, archive.extractfile(info).read()) for info in infos if info.isreg()]
    except Exception:
        return None


def check_against_tarfile(data, path):
    shard = tars.shard_at(path, data)
    try:
        records = tars.read(shard, 2000, decode=False)
    except DataError:
        return
    ours = [(record[KEY], name, value) for record in records for name, value in record.items() if name != KEY]
    if (theirs := tarfile_members(data)) is not None:
        expected = []
        for name, payload in theirs:
            folder, slash, base = name.rpartition("/")
            stem, dot, field = base.partition(".")
            expected += [(folder + slash + stem, field.lower(), payload)] if stem and dot else []
        assert sorted(ours) == sorted(expected)
    with suppress(DataError):
        tars.read(shard)


def check_against_numpy(payloads, path):
    """The vectorised reader looks at less of a header than numpy does, but must never see another array in it."""
    data = tar({f"{number}.npy": payload for number, payload in enumerate(payloads)})
    values = [value for _, table in tars.scan(tars.shard_at(path, data)) for value in table["npy"].values()]
    for value, payload in zip(values, payloads, strict=True):
        try:
            expected = codecs.decoder("npy")(payload)
        except DataError:
            continue
        assert (value.dtype, value.shape, value.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@given(st.sampled_from(SEEDS), EDITS, st.integers(0, 20))
def test_both_ways_of_listing_agree(seed, edits, sectors):
    check_listings_agree(mutated(seed, edits)[: sectors * 512])


@given(st.sampled_from(SEEDS), EDITS)
def test_mutated_tars_are_refused_or_read_as_tarfile_reads_them(tmp_path_factory, seed, edits):
    check_against_tarfile(mutated(seed, edits), tmp_path_factory.getbasetemp() / "fuzz")


@given(
    st.sampled_from([(), (4,), (2, 2), (0, 4), (1, 2, 2)]),
    st.integers(0, 80),
    st.text("0124(), <>fiu", min_size=1, max_size=3).map(str.encode),
    st.sampled_from([1, -1]),
)
def test_mutated_arrays_are_read_as_numpy_reads_them(tmp_path_factory, shape, place, new, order):
    good = npy(np.arange(np.prod(shape), dtype=np.int32).reshape(shape))
    payloads = [good, good[:place] + new + good[place + len(new) :]]
    check_against_numpy(payloads[::order], tmp_path_factory.getbasetemp() / "fuzz")


@given(st.sampled_from(["gzip", "zstd"]), st.integers(0, 999), st.binary(max_size=3), st.integers(0, 3))
def test_mutated_streams_are_refused_or_lose_no_record(tmp_path_factory, compression, place, new, removed):
    data = COMPRESSORS[compression](SEEDS[2])
    place %= len(data)
    path = tmp_path_factory.getbasetemp() / "fuzz"
    try:
        records = tars.read(tars.shard_at(path, data[:place] + new + data[place + removed :]), 1, decode=False)
    except DataError:
        return
    assert len(records) == 3
