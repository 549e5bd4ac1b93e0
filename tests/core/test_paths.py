import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from streambatch.core.paths import fields_of, flatten, nest
from streambatch.core.schema import Field, merge_alike

KEYS = st.sampled_from("abc")
RECORDS = st.recursive(
    st.sampled_from([np.arange(2), torch.ones(1), 1, "a", None, [1, 2]]),
    lambda inner: st.dictionaries(KEYS, inner, min_size=1) | st.lists(inner, min_size=1, max_size=3).map(tuple),
    max_leaves=8,
)


@given(RECORDS)
def test_nest_undoes_flatten(record):
    assert repr(nest(*flatten(record))) == repr(record)


def test_only_what_holds_arrays_is_taken_apart():
    flat, paths = flatten({"obs": {"image": np.zeros(2), "info": {"a": 1}}, "meta": {"n": np.float64(1)}})
    assert list(flat) == ["obs.image", "obs.info", "meta"]
    assert paths == {"obs.image": ("obs", "image"), "obs.info": ("obs", "info")}
    assert flatten({"obs": {"image": None}}, paths)[0] == {"obs.image": None}
    with pytest.raises(ValueError, match=r"both named 'a\.b'"):
        flatten({"a": {"b": np.zeros(1)}, "a.b": 1})


def test_fields_of_sample_records():
    def record(n):
        return torch.zeros(n, 3), Image.new("L", (1, 1)), {"ids": [1] * n, "w": np.float32(n), "x": np.ones(2)}, n / 2

    assert fields_of([record(0), record(2)]) == {
        "0": Field("array", "float32", (None, 3), "float32", path=(0,)),
        "1": Field("other", path=(1,)),
        "2.ids": Field("array", "int64", (None,), path=(2, "ids")),
        "2.w": Field("array", "float32", (), path=(2, "w")),
        "2.x": Field("array", "float64", (2,), path=(2, "x")),
        "3": Field("number", "float64", path=(3,)),
    }
    assert fields_of(["a", None]) == {"value": Field("text", optional=True, path=())}


def test_datasets_that_share_batches_may_differ_in_width_but_not_in_kind():
    narrow, wide = fields_of([{"x": torch.zeros(2, dtype=torch.int16)}]), fields_of([{"x": [1, 2, 3]}])
    assert merge_alike(narrow, wide) == {"x": Field("array", "int64", (None,))}
    for other, stored in [(wide, True), (fields_of([{"x": [0.5]}]), False)]:
        with pytest.raises(ValueError, match="'x' is int16 tensor"):
            merge_alike(narrow, other, stored=stored)
