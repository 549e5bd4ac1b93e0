"""Mutated tars: nothing but DataError may come out, and what is accepted is what Python's tarfile finds.

Each check returns what became of its case, and each test has a floor on that, since refusing all would pass the checks.
"""

import io
import tarfile
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tars
from support.tars import COMPRESSORS, END, member, npy, patched, tar

from streambatch import DataError
from streambatch.core.columns import KEY, Arrays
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


def outcomes(check, *strategies):
    """The share of each outcome of a check over many drawn cases."""
    counts = Counter()

    @settings(max_examples=max(120, settings().max_examples))
    @given(st.tuples(*strategies))
    def run(arguments):
        counts[check(*arguments)] += 1

    run()
    return Counter({outcome: count / counts.total() for outcome, count in counts.items()})


def files_of(listing):
    members = listing.members
    columns = (members.begins.tolist(), members.starts.tolist(), members.sizes.tolist(), members.names().tolist())
    return list(zip(*columns, strict=True))


def check_listings_agree(data):
    raw = np.frombuffer(data[: len(data) & -512], np.uint8)
    followed = tar_headers._followed_headers(raw, np.array([0, len(raw)])) if len(raw) else None
    for found in (followed, tar_headers._linked_headers(raw)):
        if not (at_once := tar_headers._list_at_once(raw, found, verify=True)):
            continue
        try:
            in_turn = tar_headers._list_in_turn(raw)
        except BadTarError as error:
            # The fault lies in a member that is not whole yet, so it is found when more of the shard is there.
            assert error.offset >= at_once.end and not at_once.marked
        else:
            assert (files_of(at_once), at_once[1:]) == (files_of(in_turn), in_turn[1:])
    with suppress(BadTarError):
        tar_headers.list_members(raw, verify=False).members.names()
    return "at once" if at_once and len(at_once.members) else "in turn"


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
        return "refused"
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
    return "compared" if theirs and ours else "not compared"


def check_against_numpy(payloads, path):
    """The vectorised reader looks at less of a header than numpy does, but must never see another array in it."""
    data = tar({f"{number}.npy": payload for number, payload in enumerate(payloads)})
    ((_, table),) = tars.scan(tars.shard_at(path, data))
    for value, payload in zip(table["npy"].values(), payloads, strict=True):
        try:
            expected = codecs.decoder("npy")(payload)
        except DataError:
            continue
        assert (value.dtype, value.shape, value.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    return "vectorised" if isinstance(table["npy"], Arrays) else "one by one"


@pytest.mark.parametrize("seed", SEEDS[:3], ids=["ustar", "gnu", "pax"])
def test_the_usual_tars_are_listed_at_once(seed):
    assert check_listings_agree(seed) == "at once"


def test_both_ways_of_listing_agree():
    def check(seed, edits, sectors):
        return check_listings_agree(mutated(seed, edits)[: sectors * 512])

    shares = outcomes(check, st.sampled_from(SEEDS), EDITS, st.integers(0, 20))
    assert shares["at once"] > 0.3 and shares["in turn"] > 0.05, shares


def test_mutated_tars_are_refused_or_read_as_tarfile_reads_them(tmp_path):
    def check(seed, edits):
        return check_against_tarfile(mutated(seed, edits), tmp_path / "fuzz")

    shares = outcomes(check, st.sampled_from(SEEDS), EDITS)
    assert shares["compared"] > 0.4 and shares["refused"] > 0.05, shares


def test_mutated_arrays_are_read_as_numpy_reads_them(tmp_path):
    def check(shape, place, new, order):
        good = npy(np.arange(np.prod(shape), dtype=np.int32).reshape(shape))
        return check_against_numpy([good, good[:place] + new + good[place + len(new) :]][::order], tmp_path / "fuzz")

    shares = outcomes(
        check,
        st.sampled_from([(), (4,), (2, 2), (0, 4), (1, 2, 2)]),
        st.integers(0, 127),
        st.text("0124(), <>fiu", min_size=1, max_size=3).map(str.encode),
        st.sampled_from([1, -1]),
    )
    assert shares["vectorised"] > 0.15 and shares["one by one"] > 0.15, shares


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_mutated_streams_are_refused_or_lose_no_record(tmp_path, compression):
    data = COMPRESSORS[compression](SEEDS[2])

    def check(place, new, removed):
        try:
            shard = tars.shard_at(tmp_path / "fuzz", data[:place] + new + data[place + removed :])
            assert len(tars.read(shard, 1, decode=False)) == 3
        except DataError:
            assert new != data[place : place + removed]
            return "refused"
        return "whole"

    shares = outcomes(check, st.integers(0, len(data) - 1), st.binary(max_size=3), st.integers(0, 3))
    assert shares["whole"] > 0.02 and shares["refused"] > 0.5, shares
