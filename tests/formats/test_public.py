"""Files from other projects read in place as their own tools read them."""

import gzip
import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import zstandard
from support.sources import plain

import streambatch as sb


def test_json_lines_match_json(public_data):
    paths = sorted(public_data.glob("*/*.jsonl*"))
    assert len(paths) == 5
    for path in paths:
        with {".gz": gzip.open, ".zst": zstandard.open}.get(path.suffix, open)(path, "rt", encoding="utf-8") as file:
            assert plain(list(sb.Records(path))) == [json.loads(line) for line in file]


def test_parquet_matches_pyarrow(public_data):
    paths = sorted(public_data.glob("parquet/*"))
    assert len(paths) == 8
    for path in paths:
        assert plain(list(sb.Records(path))) == pq.ParquetFile(path).read().to_pylist()


def test_tars_match_webdataset(public_data):
    import webdataset

    soundfile = pytest.importorskip("soundfile")
    paths = sorted([*public_data.glob("*/*.tar"), *public_data.glob("*/*.tgz")])
    assert len(paths) == 7
    for path in paths:
        names = ["__key__", *sb.Records(path).fields]
        samples = webdataset.WebDataset(str(path), shardshuffle=False).decode(
            "rgb8",
            webdataset.handle_extension("wav", lambda data: soundfile.read(io.BytesIO(data), dtype="float32")[0]),
        )
        for ours, theirs in zip(sb.Records(path, fields=names), samples, strict=True):
            np.testing.assert_equal(ours, {k: v for k, v in theirs.items() if k == "__key__" or k[:2] != "__"})


def test_speech_is_bucketed_by_duration(public_data):
    stream = sb.BatchStream(public_data / "speech/ES2011a_sups.jsonl.gz", sb.TokenBudget(60), length="duration")
    durations = [batch["duration"] for batch in stream]
    assert sum(map(len, durations)) == 348 and max(len(d) * d.max() for d in durations) <= 60
