import gzip

import numpy as np
import pytest
from click.testing import CliRunner
from support.servers import FileServer
from support.sources import megatron, plain, put
from support.tars import npy

import streambatch as sb
from streambatch import TokenFile
from streambatch.cli import main
from streambatch.index import indexing, scan

EOS = 50256
DOCUMENTS = [[1000 + number] * (number * 7 % 60) + [EOS] for number in range(200)] + [[5, 6]]
FLAT = np.concatenate(DOCUMENTS).astype(np.uint16)
LLM_C = np.pad(np.array([20240520, 1, len(FLAT)], np.int32), (0, 253)).tobytes()
FORMAT = TokenFile("uint16", eos=EOS)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_SIZE", 501)


def tokens_of(records):
    return [plain(record["tokens"]) for record in records]


@pytest.mark.parametrize(
    "data", [FLAT.tobytes(), npy(FLAT), gzip.compress(npy(FLAT)), LLM_C + FLAT.tobytes()], ids=["bin", "npy", "gz", "c"]
)
def test_documents_end_with_eos_or_with_their_file(tmp_path, data):
    for name in ("a.bin", "b.bin"):
        put(tmp_path / name, data)
    records = sb.Records(tmp_path, format=FORMAT)
    assert tokens_of(records) == 2 * DOCUMENTS and records[0]["tokens"].dtype == np.uint16


def test_other_options_give_another_index_and_a_shared_index_keeps_its_own(tmp_path):
    path = put(tmp_path / "data/a.bin", np.array([1, 2, 3, 1, 2], np.int32).tobytes())
    assert tokens_of(sb.Records(path, format=TokenFile("int32", eos=1))) == [[1], [2, 3, 1], [2]]
    assert tokens_of(sb.Records(path, format=TokenFile(np.int32, eos=2))) == [[1, 2], [3, 1, 2]]
    sb.build_index(path, tmp_path / "index", format=TokenFile("int32", eos=3))
    assert tokens_of(sb.Records(tmp_path / "index")) == [[1, 2, 3], [1, 2]]


@pytest.mark.parametrize(
    ("data", "format", "cause"),
    [
        (FLAT.tobytes(), None, "TokenFile"),
        (FLAT.tobytes(), TokenFile("uint16", eos=2), "has no token 2"),
        (FLAT.tobytes()[:-1], FORMAT, "whole number of uint16"),
        (FLAT.astype(np.uint32).tobytes(), FORMAT, "try the dtype uint32"),
        (npy(FLAT.astype(np.int64)), FORMAT, "holds int64, not uint16"),
        (npy(FLAT)[:-2], FORMAT, "cut short"),
        (npy(FLAT[:12].reshape(3, 4).T), FORMAT, "ravel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_does_not_fit_the_options_is_refused(tmp_path, data, format, cause):
    with pytest.raises(sb.DataError, match=rf"a\.bin .*{cause}"):
        sb.Records(put(tmp_path / "a.bin", data), format=format)


@pytest.mark.parametrize(("dtype", "eos"), [("float32", 0), ("tokens", 0), ("uint16", 100_000), ("uint8", -1)])
def test_impossible_options_are_refused(dtype, eos):
    with pytest.raises(ValueError, match="dtype"):
        TokenFile(dtype, eos)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatron_is_indexed_in_one_pass(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(scan, "BLOCK_SIZE", 20_000)
    sequences = [[], *([number] * 500 * (number % 5) for number in range(100))]
    megatron(tmp_path / "corpus.idx", sequences, dtype)
    with FileServer(tmp_path) as server:
        records = sb.Records(f"{server.url}/corpus.idx")
        assert len(records.filter(lambda r: r.length("tokens") == 500)) == 20
        assert server.bytes_sent < 1.1 * (tmp_path / "corpus.bin").stat().st_size
        assert tokens_of(records) == sequences and records[2]["tokens"].dtype == dtype


def test_only_megatron_s_idx_files_are_shards(tmp_path):
    megatron(tmp_path / "corpus.idx", DOCUMENTS)
    put(tmp_path / "other.idx", bytes(100))
    assert tokens_of(sb.Records(tmp_path)) == DOCUMENTS


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    ("name", "change"),
    [("bin", lambda data: data[:-2]), ("bin", lambda data: data + b"12"), ("idx", lambda data: data[:40] + data[44:])],
)
def test_megatron_files_that_do_not_agree_are_refused(tmp_path, name, change, indexed):
    path, damaged = megatron(tmp_path / "corpus.idx", DOCUMENTS), tmp_path / f"corpus.{name}"
    records = sb.Records(path) if indexed else None
    damaged.write_bytes(change(damaged.read_bytes()))
    with pytest.raises(sb.DataError, match=damaged.name):
        list(records or sb.Records(path))


@pytest.mark.parametrize("byte", [0, 3001, -1])
def test_a_flipped_bit_among_megatron_s_tokens_is_noticed_and_the_advice_works(tmp_path, byte):
    path, data = megatron(tmp_path / "corpus.idx", DOCUMENTS), bytearray(FLAT.tobytes())
    records = sb.Records(path)
    data[byte] ^= 1
    put(tmp_path / "corpus.bin", bytes(data))
    for opened in (records, sb.Records(path)):
        with pytest.raises(sb.DataError, match=r"corpus\.bin is damaged or has changed.*index --force"):
            list(sb.BatchStream(opened, 8))
    assert CliRunner().invoke(main, ["verify", str(path)]).exit_code == 1
    assert CliRunner().invoke(main, ["index", str(path), "--force"]).exit_code == 0
    assert np.concatenate([record["tokens"] for record in sb.Records(path)]).tobytes() == data


def test_megatron_s_tokens_count_towards_the_limit_of_a_first_use(tmp_path, monkeypatch):
    path = megatron(tmp_path / "corpus.idx", DOCUMENTS)
    monkeypatch.setattr(indexing, "FIRST_USE_LIMIT", path.stat().st_size + 100)
    with pytest.raises(ValueError, match="run `streambatch index"):
        sb.Records(path)
    assert CliRunner().invoke(main, ["index", str(path)]).exit_code == 0
    assert tokens_of(sb.Records(path)) == DOCUMENTS
