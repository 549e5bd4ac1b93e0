import tarfile

import numpy as np
import pytest
from support import tars
from support.tars import COMPRESSORS, END, member, npy

import streambatch as sb
from streambatch.formats import tar_links

LONG = "d" * 120


def hard(name, target, **options):
    return member(name, type=tarfile.LNKTYPE, linkname=target, **options)


def symbolic(name, target, **options):
    return member(name, type=tarfile.SYMTYPE, linkname=target, **options)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("block_size", [1, 1 << 20])
def test_a_link_is_its_target_wherever_that_lies(tmp_path, compression, format, block_size):
    members = [
        symbolic("x/forward.txt", f"../{LONG}/later.txt", format=format),
        member("./first.txt", b"one"),
        hard("backward.txt", "first.txt"),
        member(f"{LONG}/later.txt", b"two", format=format),
        symbolic("chained.txt", "x/forward.txt"),
        hard("nameless.txt", "blobs/0"),
        member("blobs/0", b"three" * 9000),
        member("first.txt", b"four"),
        hard("latest.txt", "./first.txt"),
    ]
    shard = tars.shard_at(tmp_path / "a.tar", COMPRESSORS[compression](b"".join(members) + END))
    texts = [record["txt"] for record in tars.read(shard, block_size)]
    assert texts == ["two", "one", "one", "two", "two", "three" * 9000, "four", "four"]


def test_links_have_their_targets_lengths_in_every_shard(tmp_path):
    for number in (1, 2):
        data = member("a.cls", b"%d" % number) + member("a.npy", npy(np.arange(number)))
        (tmp_path / f"{number}.tar").write_bytes(data + hard("b.cls", "a.cls") + hard("b.npy", "a.npy") + END)
    (batch,) = sb.BatchStream(sb.Records(tmp_path).filter(lambda r: r.length("npy") == r["cls"]), 4, shuffle=False)
    assert batch["cls"].tolist() == batch.lengths["npy"].tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    "members",
    [
        [symbolic("b.txt", "/etc/hostname")],
        [symbolic("d/b.txt", "a.txt"), member("a.txt", b"x")],
        [symbolic("b.txt", "c.txt"), symbolic("c.txt", "b.txt")],
        [member("a.txt", b"x"), symbolic("b.txt", "a.txt"), member("a.txt", b"y")],
    ],
    ids=["outside", "elsewhere", "circle", "twice"],
)
def test_a_link_without_one_sure_target_is_refused(tmp_path, members):
    (tmp_path / "a.tar").write_bytes(b"".join(members) + END)
    with pytest.raises(sb.DataError, match=r"a.tar.*b.txt' is a link to.*--dereference"):
        sb.Records(tmp_path / "a.tar")


def test_a_changed_target_is_noticed(tmp_path):
    shard = tars.shard_at(tmp_path / "a.tar", member("blob", b"one") + hard("b.txt", "blob") + END)
    records = sb.Records(tmp_path / "a.tar")
    (tmp_path / "a.tar").write_bytes(shard.location.read().replace(b"one", b"two"))
    with pytest.raises(sb.DataError, match="does not match the index"):
        records[0]


def test_what_a_compressed_tar_keeps_in_memory_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_links, "MAX_LINKED_COMPRESSED", 2)
    data = member("a.txt", b"one") + hard("b.txt", "a.txt") + END
    with pytest.raises(sb.DataError, match=r"limit of 2.*decompress it"):
        tars.read(tars.shard_at(tmp_path / "a.tar", COMPRESSORS["gzip"](data)))
    assert len(tars.read(tars.shard_at(tmp_path / "a.tar", data))) == 2
