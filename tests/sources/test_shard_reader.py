import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.paged import length_of, use_tiny_pages, write

import streambatch as sb
from streambatch.core.columns import Arrays, join, to_records
from streambatch.core.stats import Meter
from streambatch.formats.tar_own import OwnTar

COUNT = 600


@pytest.fixture(scope="module", params=["zstd", None])
def paged(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_tiny_pages(monkeypatch)
        return write(tmp_path_factory.mktemp("paged"), range(COUNT), compression=request.param)


@given(ids=st.sets(st.integers(0, COUNT - 1), min_size=1))
def test_records_from_many_pages_are_decoded_at_once(paged, ids):
    records, ids, calls, decode = sb.Records(paged), sorted(ids), [], OwnTar.decode
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(OwnTar, "decode", lambda *arguments: calls.append(1) or decode(*arguments))
        found = to_records(records.subset.source.open(Meter()).read(np.array(ids)))
    assert not records.index.has_all_blocks and len(calls) == 1
    assert [(one["id"], one["x"].tolist()) for one in found] == [(n, [n] * length_of(n)) for n in ids]


@given(cuts=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 9)), min_size=2), outside=st.booleans())
def test_arrays_are_joined_in_place_only_if_all_are_aligned_in_the_same_bytes(cuts, outside):
    raw = np.random.default_rng(0).integers(0, 256, 301, np.uint8)
    parts = [np.frombuffer(raw, np.int32, count + 1, start) for start, count in cuts]
    parts[-1] = parts[-1].copy() if outside else parts[-1]
    joined = join([Arrays(part, np.array([1]), np.array([[len(part) - 1]])) for part in parts], within=raw)
    assert [view.tolist() for view in joined.views()] == [part[1:].tolist() for part in parts]
    assert np.shares_memory(joined.data, raw) == (not outside and all(start % 4 == 0 for start, _ in cuts))


def test_arrow_batches_of_different_files_keep_their_values(tmp_path):
    rows = [{"id": n, "x": [n] * length_of(n), "text": "é" * n} for n in range(90)]
    for number in range(3):
        table = pa.Table.from_pylist(rows[number * 30 :][:30])
        with pa.ipc.new_stream(tmp_path / f"{number}.arrow", table.schema) as writer:
            writer.write_table(table, max_chunksize=30 if number else 7)
    found = to_records(sb.Records(tmp_path).subset.source.open(Meter()).read(np.arange(90)))
    assert [one | {"x": one["x"].tolist()} for one in found] == rows
