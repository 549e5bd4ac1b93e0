import gzip
import io
import pickle

import numpy as np
import pytest
import soundfile
from support import tars
from support.tars import npy, tar

from streambatch import DataError
from streambatch.formats import codecs


def decode(field, data):
    return codecs.decoder(field)(data)


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


class Touch:
    """Leaves a file behind when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("txt", "größe"),
        ("label.cls", 3),
        ("json", {"a": [1, None]}),
        ("json.gz", [1, 2]),
        ("mp", {"a": 1}),
        ("npy.gz", np.arange(3)),
        ("npz", {"a": np.eye(2), "b": np.arange(0)}),
        ("ten", [np.eye(3, dtype="f4"), np.arange(20, dtype="u1")]),
        ("png", np.arange(24, dtype=np.uint8).reshape(2, 4, 3)),
        ("mp4", b"as it is"),
    ],
)
def test_what_webdataset_encodes_comes_back(field, value):
    from webdataset.writer import default_handlers, encode_based_on_extension1

    data = bytes(encode_based_on_extension1(value, field, default_handlers))
    np.testing.assert_equal(pickle.loads(pickle.dumps(codecs.decoder(field)))(data), value)


def test_kinds_go_by_the_name():
    fields = ["x.npy", "cls.gz", "transcript", "jsn", "jpg", "flac", "pkl", "mp4", "gz"]
    kinds = ["array", "number", "text", "json", "other", "other", "bytes", "bytes", "bytes"]
    assert [codecs.kind(field) for field in fields] == kinds


def test_text_with_a_byte_order_mark_and_json_null():
    assert decode("txt", b"\xef\xbb\xbfhi") == "hi"
    assert decode("json", b"\xef\xbb\xbfnull") is None


@pytest.mark.parametrize("field", ["pkl", "pickle", "x.pyd", "pth", "pkl.gz"])
def test_pickles_stay_bytes_unless_their_field_is_named(tmp_path, field):
    import torch

    trace = tmp_path / "unpickled"
    data = saved(lambda file: (torch.save if field == "pth" else pickle.dump)([1, Touch(trace)], file))
    data = gzip.compress(data) if field.endswith(".gz") else data
    shard = tars.shard_at(tmp_path / "a.tar", tar({f"a.{field}": data}))
    assert tars.read(shard)[0][field] == tars.read(shard, unpickle=("other.pkl",))[0][field] == data
    assert not trace.exists()
    assert tars.read(shard, unpickle=(field,))[0][field] == [1, None]
    assert trace.exists()


def test_pickles_inside_npy_and_npz_are_never_loaded(tmp_path):
    objects = np.array([Touch(tmp_path / "unpickled")])
    for field, data in {"npy": npy(objects), "npz": saved(np.savez, objects)}.items():
        with pytest.raises(DataError, match="pickled"):
            codecs.decoder(field, unpickle=True)(data)
    assert not (tmp_path / "unpickled").exists()


def test_inflation_is_bounded(monkeypatch):
    monkeypatch.setattr(codecs, "MAX_INFLATED", 100_000)
    assert decode("bin.gz", gzip.compress(bytes(100_000))) == bytes(100_000)
    too_large = {"bin.gz": gzip.compress(bytes(100_001)), "npz": saved(np.savez_compressed, np.zeros(20_000))}
    for field, data in too_large.items():
        with pytest.raises(DataError, match="limit of 100,000"):
            decode(field, data)


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("txt", b"\xff"),
        ("json", b"[" * 100_000),
        ("txt.gz", gzip.compress(b"hello")[:-2]),
        ("npy", npy([1]).replace(b"(1,), }" + b" " * 12, b"(1000000000000,), }")),
        ("ten", b"~TenBin~" + (-64).to_bytes(8, "little", signed=True)),
        ("jpg", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n"),
        ("wav", b"RIFF"),
        ("flac", saved(soundfile.write, np.sin(np.arange(50_000)), 8000, format="flac")[:-5000]),
    ],
    ids=range(8),
)
def test_bad_members_name_the_field_and_the_remedy(field, data):
    with pytest.raises(DataError, match=f"field '{field}' cannot be decoded.*: False"):
        decode(field, data)
