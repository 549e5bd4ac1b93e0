"""Values reach the batch as they were stored or made, and casts change only what they are meant to."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.samples import write

import streambatch as sb

STORED = {
    "uint64": [2**63 + 7, 2**53 + 1, 3, 2**62],
    "int8": [-128, 127, 0, 1],
    "float32": [0.25, 1.0, float(np.float32(0.1)), -3.0],
    "float64": [1.0, 2.0, 0.1, 1e300],
    "bool": [True, False, True, True],
}


def batches_of(source, size=1, **options):
    return list(sb.BatchStream(source, size, shuffle=False, buckets=None, **options))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("transform", [None, dict])
def test_numbers_keep_their_values_and_dtypes(tmp_path, size, transform):
    pq.write_table(pa.table({name: pa.array(values, name) for name, values in STORED.items()}), tmp_path / "a.parquet")
    batches = batches_of(tmp_path, size, transform=transform)
    for name, values in STORED.items():
        assert {batch[name].dtype for batch in batches} == {getattr(torch, name)}
        assert [value for batch in batches for value in batch[name].tolist()] == values
    renamed = batches_of(tmp_path, size, transform=lambda record: {"a": record["uint64"], "b": record["float32"]})
    assert {(batch.a.dtype, batch.b.dtype) for batch in renamed} == {(torch.uint64, torch.float32)}
    changed = batches_of(tmp_path, size, transform=lambda record: {"int8": record["int8"] * 1000, "float32": 0.1})
    assert changed[0].int8[0] == -128_000 and changed[0].float32[0].item() == 0.1


numbers = st.one_of(
    st.sampled_from([0, -1, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1, 2**64, 0.5, 1e300, True]),
    st.sampled_from([np.uint64(2**63 + 1), np.int64(2**53 + 1), np.int8(-3), np.float32(0.1)]),
)


@given(st.lists(numbers, min_size=1, max_size=4), st.sampled_from(["number", "in one list", "list", "array"]))
def test_no_mix_of_numbers_is_rounded(values, form):
    exact = [value.item() if isinstance(value, np.generic) else value for value in values]
    made = {"number": values, "in one list": [values], "list": [[value] for value in values]}
    try:
        x = sb.Collate()([{"x": x} for x in made.get(form) or [np.array([value]) for value in values]]).x
    except ValueError as error:
        assert "no tensor holds both" in str(error) and max(exact) > 2**53
        return
    assert isinstance(x, torch.Tensor) or max(exact) > 2**53
    found = x.flatten().tolist() if isinstance(x, torch.Tensor) else np.array(x, object).flatten().tolist()
    assert [value.item() if isinstance(value, np.generic) else value for value in found] == exact


def test_lists_as_transforms_make_them():
    batch = sb.Collate()(
        [{"ids": [1, *np.int32([5] * n)], "views": [np.ones(2)] * n, "e": [3] * (n - 1)} for n in (1, 2)]
    )
    assert batch.ids.tolist() == [[1, 5, 0], [1, 5, 5]] and batch.views.shape == (2, 2, 2)
    assert batch.e.dtype == sb.Collate()([{"e": np.array([])}, {"e": np.array([1])}]).e.dtype == torch.int64


@pytest.mark.parametrize("transform", [None, dict])
def test_a_mixture_has_the_widest_dtype_in_every_batch(tmp_path, transform):
    narrow = write(tmp_path / "a", [{"x": np.uint8([200]), "y": np.float32(0.5)}])
    wide = write(tmp_path / "b", [{"x": np.int64([2**60 + 1]), "y": np.float64(0.1)}])
    batches = batches_of(sb.mix([narrow, wide]), transform=transform)
    assert {(batch.x.dtype, batch.y.dtype) for batch in batches} == {(torch.int64, torch.float64)}
    assert [(batch.x.item(), batch.y.item()) for batch in batches] == [(200, 0.5), (2**60 + 1, 0.1)]


@pytest.mark.parametrize(
    ("dtype", "wanted"),
    [
        ("int64", ["int64", "float32", "int64", "complex64"]),
        ("bfloat16", ["int32", "bfloat16", "bfloat16", "complex64"]),
        ("float32", ["int32", "float32", "float32", "complex64"]),
        ("bool", ["int32", "float32", "uint8", "complex64"]),
    ],
)
def test_a_dtype_for_all_fields_casts_those_that_it_suits(tmp_path, dtype, wanted):
    record = {"ids": np.int32([2**24 + 1]), "w": np.float32([0.75]), "pixels": np.uint8([255]), "z": np.complex64([1j])}
    (batch,) = batches_of(write(tmp_path, [record]), collate=sb.Collate(dtype=dtype))
    assert [value.dtype for value in batch.values()] == [getattr(torch, name) for name in wanted]
    assert [value.item() for value in batch.values()] == [value.item() for value in record.values()]


@pytest.mark.parametrize(
    ("fits", "overflows", "dtype"),
    [
        (np.int32([32767]), np.int32([32768]), "int16"),
        (np.int8([0]), np.int8([-1]), "uint64"),
        (np.uint64([2**63 - 1]), np.uint64([2**63]), "int64"),
        (np.float32([np.inf]), np.float32([7e4]), "float16"),
        (np.float32([2]), np.float32([np.nan]), "int64"),
        (torch.tensor([2], dtype=torch.bfloat16), torch.tensor([300], dtype=torch.bfloat16), "uint8"),
        (255, 256, "uint8"),
    ],
)
def test_a_cast_raises_on_overflow(tmp_path, fits, overflows, dtype):
    write(tmp_path, [{"x": fits}, {"x": overflows}])
    for transform in (None, dict):
        collate = sb.Collate(fields={"x": {"dtype": dtype}})
        batches = iter(sb.BatchStream(tmp_path, 1, shuffle=False, transform=transform, collate=collate))
        x = next(batches).x
        assert x.dtype == getattr(torch, dtype) and x.item() == getattr(fits, "item", lambda: fits)()
        with pytest.raises(ValueError, match=r"'x' .* would overflow: record 1"):
            next(batches)


def test_a_narrower_dtype_for_all_fields_never_wraps():
    with pytest.raises(ValueError, match="would overflow"):
        sb.Collate(dtype="int16")([{"x": [70_000]}])


@pytest.mark.parametrize(("stored", "wanted"), [("int8", "int8"), ("int32", "int32"), ("uint16", "int64")])
def test_labels_are_padded_with_the_ignored_index(tmp_path, stored, wanted):
    write(tmp_path, [{"ids": np.ones(n, stored), "labels": np.ones(n, stored)} for n in (1, 2, 2)])
    short, full = batches_of(tmp_path, 2, collate=sb.Collate(pad_value=9))
    assert short.labels.tolist() == [[1, -100], [1, 1]] and short.ids.tolist() == [[1, 9], [1, 1]]
    assert short.labels.dtype == full.labels.dtype == getattr(torch, wanted)
    (packed,) = batches_of(tmp_path, sb.Pack(6), length="ids")
    assert packed.labels.tolist() == [[1] * 5 + [-100]]
    own = batches_of(tmp_path, 2, collate=sb.Collate(fields={"labels": {"pad_value": 0}}))[0].labels
    assert own.tolist() == [[1, 0], [1, 1]] and own.dtype == getattr(torch, stored)


def test_other_labels_stay_as_they_are(tmp_path):
    assert batches_of(write(tmp_path, [{"labels": np.uint8([0, 1])}]))[0].labels.dtype == torch.uint8
    assert sb.Collate()([{"labels": np.ones(n)} for n in (1, 2)]).labels.tolist() == [[1, 0], [1, 1]]
