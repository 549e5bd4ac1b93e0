import copy
import pickle
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.samples import write

import streambatch as sb


def one_batch(folder, records, **options):
    write(folder, records)
    (batch,) = sb.BatchStream(folder, len(records), shuffle=False, buckets=None, **options)
    return batch


@st.composite
def arrays(draw):
    axes = draw(st.lists(st.sampled_from([None, None, 1, 3]), min_size=1, max_size=3))
    dtype = draw(st.sampled_from(["int8", "uint16", "int64", "float16", "float32", "bool", "complex64"]))
    shapes = draw(st.lists(st.tuples(*(st.just(n) if n else st.integers(0, 6) for n in axes)), min_size=1, max_size=6))
    random = np.random.default_rng(0)
    return [random.integers(0, 100, shape).astype(dtype) for shape in shapes]


@given(arrays(), st.sampled_from(["left", "right"]), st.sampled_from([1, 4]), st.integers(-1, 1), st.booleans())
def test_stacking_matches_numpys_padding(values, side, multiple, axis, cast):
    dtype = "complex128" if cast else None
    collate = sb.Collate(
        axis=axis, pad_value=1, pad_side=side, pad_to_multiple=multiple, fields={"x": {"dtype": dtype}}
    )
    shapes = np.array([value.shape for value in values])
    along, shape = int(np.argmax(np.ptp(shapes, axis=0) > 0)), shapes.max(axis=0)
    shape[along] += -shape[along] % multiple
    widths = [[(0, n)[:: 1 if side == "right" else -1] for n in shape - value.shape] for value in values]
    wanted = np.stack([np.pad(v, w, constant_values=1) for v, w in zip(values, widths, strict=True)], axis)
    mask = [np.pad(np.ones(v.shape[along], bool), w[along]) for v, w in zip(values, widths, strict=True)]
    records = [{"x": value} for value in values]
    with tempfile.TemporaryDirectory() as folder:
        batches = one_batch(folder, records, collate=collate), collate(records)
    for batch in batches:
        assert batch.x.is_contiguous() and batch.x.numpy().dtype == (dtype or wanted.dtype)
        assert np.array_equal(batch.x, wanted) and np.array_equal(batch.mask("x"), mask)
        assert batch.lengths["x"].tolist() == shapes[:, along].tolist()


@given(
    st.sampled_from([(), (3,)]),
    st.sampled_from([0, 300]),
    st.sampled_from(["left", "right"]),
    st.sampled_from([1, 8]),
    st.sampled_from([None, "float64", "int16"]),
    st.sampled_from(["auto", None]),
)
def test_a_buffers_batches_are_those_of_its_records(inner, least, side, multiple, dtype, buckets):
    """They are made together, and their padding is found in one way if it is slight and in another if it is not."""
    random = np.random.default_rng(0)
    lengths = random.integers(least, least + 30, 100)
    records = [{"x": random.integers(0, 30_000, (length, *inner), np.int32)} for length in lengths]
    collate = sb.Collate(pad_value=-1, pad_side=side, pad_to_multiple=multiple, dtype=dtype)
    with tempfile.TemporaryDirectory() as folder:
        for batch in sb.BatchStream(write(folder, records), 6, length="x", buckets=buckets, collate=collate):
            wanted = collate([records[number] for number in batch.record_ids])
            torch.testing.assert_close((batch.x, batch.mask("x")), (wanted.x, wanted.mask("x")), rtol=0, atol=0)
            assert batch.x.is_contiguous()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("scale", [1, 100])
def test_concatenating(tmp_path, axis, scale):
    values = [np.full((n * scale, 2), n).swapaxes(0, axis) for n in (2, 0, 3)]
    collate = sb.Collate(mode="concat", axis=axis, offsets={"cu_seqlens": "x"}, positions={"position_ids": "x"})
    batch = one_batch(tmp_path, [{"x": value, "n": len(value)} for value in values], collate=collate)
    assert np.array_equal(batch.x, np.concatenate(values, axis)) and batch.n.shape == (3,)
    assert batch.offsets("x").tolist() == batch.cu_seqlens.tolist() == [0, 2 * scale, 2 * scale, 5 * scale]
    assert batch.cu_seqlens.dtype == torch.int32
    assert batch.position_ids.tolist() == [*range(2 * scale), *range(3 * scale)]
    assert batch.segments("x").tolist() == [1] * 2 * scale + [3] * 3 * scale
    assert batch.mask("x").sum(1).tolist() == [2 * scale, 0, 3 * scale]


def test_every_kind_of_value(tmp_path):
    records = [
        {"i": n, "f": n / 2, "b": n > 1, "small": np.float16(n), "text": f"t{n}", "raw": bytes(n), "json": {"a": [n]}}
        | {"list": [7] * n, "half": torch.full((n,), 1.5, dtype=torch.bfloat16), "tags": ["x"] * n}
        for n in (1, 2)
    ]
    collate = sb.Collate(pad_value=-2)
    for batch in (one_batch(tmp_path, records, collate=collate), collate(records)):
        assert list(batch) == list(records[0])
        dtypes = [batch[name].dtype for name in ("i", "f", "b", "small", "list", "half")]
        assert dtypes == [torch.int64, torch.float64, torch.bool, torch.float16, torch.int64, torch.bfloat16]
        assert batch.list.tolist() == [[7, -2], [7, 7]] and batch.half.tolist() == [[1.5, -2], [1.5, 1.5]]
        assert all(batch[name] == [record[name] for record in records] for name in ("text", "raw", "json", "tags"))


def test_options_per_field_and_added_masks(tmp_path):
    records = [{"input_ids": np.ones(n, np.uint8), "labels": np.ones(n, np.uint8), "y": n} for n in (1, 3)]
    collate = sb.Collate(
        pad_side="left",
        dtype=torch.bfloat16,
        fields={"labels": {"pad_value": -100, "dtype": torch.int64}},
        masks={"attention_mask": "input_ids"},
    )
    batch = one_batch(tmp_path, records, collate=collate)
    assert batch.labels.tolist() == [[-100, -100, 1], [1, 1, 1]] and batch.input_ids.dtype == torch.bfloat16
    assert batch.attention_mask.tolist() == [[False, False, True], [True] * 3] and batch.y.dtype == torch.int64
    assert batch.positions("labels").tolist() == [[0, 0, 0], [0, 1, 2]]


def test_casting_from_bfloat16():
    batch = sb.Collate(dtype="float32")([{"x": torch.full((n,), 2.5, dtype=torch.bfloat16)} for n in (1, 2)])
    assert batch.x.dtype == torch.float32 and batch.x.tolist() == [[2.5, 0], [2.5, 2.5]]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([np.ones(1, np.uint8), np.ones(2, np.uint8)], {"pad_value": -100}, "-100 does not fit 'x', which is uint8"),
        ([np.ones(1), np.ones((1, 1))], {}, "'x' is 2-d float64 in record 1 .* but 1-d"),
        ([np.ones((1, 2)), np.ones((1, 3))], {"mode": "concat"}, r"cannot be joined .* has \(1, 3\)"),
        ([np.ones(1)], {"axis": 2}, "axis 2 does not exist for 'x'"),
        ([1, None], {}, "record 1 .* has no value for 'x'"),
        ([[1]], {"masks": {"x": "x"}}, "already have a field"),
    ],
)
def test_what_cannot_be_collated_is_named(values, options, message):
    with pytest.raises(ValueError, match=message):
        sb.Collate(**options)([{"x": value} for value in values])


def test_a_batch_is_a_dict_of_its_fields(tmp_path):
    batch = one_batch(tmp_path, [{"x": [1, 2], "mask": 1}, {"x": [3], "mask": 0}])
    assert dict(**batch).keys() == {"x", "mask"} and batch.x is batch["x"] and not hasattr(batch, "y")
    batch.x = batch.x + 1
    assert batch["x"].tolist() == [[2, 3], [4, 1]]
    for twin in (copy.copy(batch), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch)), batch.to("cpu")):
        assert twin.mask("x").tolist() == [[True, True], [True, False]] and twin.record_ids.tolist() == [0, 1]
    assert type(batch)({"x": 1}).x == 1
    batch.labels, batch.skipped = batch.x, 1
    assert batch.keys() == {"x", "mask", "labels"} and batch.skipped == 1
    with pytest.raises(KeyError, match="'mask' is not an array field"):
        batch.mask("mask")


def test_json_that_a_transform_leaves_alone_stays_a_list(tmp_path):
    values = [[[1], [1, 2]], [[1], [2]], [], None, 3]
    write(tmp_path, ({"spans": value} for value in values))
    for transform in (None, dict):
        assert [batch.spans[0] for batch in sb.BatchStream(tmp_path, 1, shuffle=False, transform=transform)] == values
    stream = sb.BatchStream(tmp_path, 5, transform=lambda record: {"spans": [1, 2]})
    assert next(iter(stream)).spans.shape == (5, 2)
