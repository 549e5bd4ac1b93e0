"""Manifests whose rows stand for segments of longer recordings."""

import io
import re
import time

import numpy as np
import pandas as pd
import pytest
import soundfile
from click.testing import CliRunner
from support.media import clip, picture, sound
from support.servers import FileServer
from support.sources import put
from support.tars import npy

import streambatch as sb
from streambatch.cli import main
from streambatch.media import audio
from streambatch.storage import Location

RATE = 8000
RANDOM = np.random.default_rng(0)
WAVE = RANDOM.uniform(-0.5, 0.5, 6 * RATE)
SWEEP = np.sin(2000 * (np.arange(6 * RATE) / RATE) ** 1.5) / 2
SPANS = [(0, 0.5), (0.29, 1.13), (2.5, 1), (4.007, 0.25), (5.5, 0.5)]
ROUNDING = {"mp3": 1e-6, "opus": 0.05}
RECORDINGS = {
    "16.wav": sound(WAVE, RATE),
    "32.wav": sound(WAVE, RATE, subtype="PCM_32"),
    "stereo.flac": sound(np.stack([WAVE, -WAVE], 1), RATE, "FLAC", subtype="PCM_24"),
    "a.ogg": sound(SWEEP, RATE, "OGG"),
    "gsm.wav": sound(SWEEP, RATE, subtype="GSM610"),
    "a.opus": sound(SWEEP, RATE, "OGG", subtype="OPUS"),
    "a.mp3": sound(SWEEP, RATE, "MP3"),
    "joined.ogg": b"".join(sound(half, RATE, "OGG") for half in np.split(SWEEP, 2)),
    "joined.mp3": b"".join(sound(half, RATE, "MP3") for half in np.split(SWEEP, 2)),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "16.wav", RECORDINGS["16.wav"])


def whole(name="16.wav"):
    return sb.Records({"path": [name]}, files={"audio": "path"})[0]["audio"]


def nemo(tmp_path, spans, name="16.wav", **options):
    rows = [{"audio_filepath": name, "offset": offset, "duration": duration} for offset, duration in spans]
    return sb.Records(put(tmp_path / "manifest.jsonl", rows), files={"audio": "audio_filepath"}, **options)


def advised(error):
    return [eval(text) for text in re.findall(r"files=(\{.*?'\})", str(error.value))]


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_row_with_an_offset_is_that_part_of_its_recording(tmp_path, name):
    put(tmp_path / name, RECORDINGS[name])
    records, recording = nemo(tmp_path, SPANS, name), whole(name)
    for record, (offset, duration) in zip(records, SPANS, strict=True):
        expected = recording[round(offset * RATE) :][: round(duration * RATE)]
        assert (record["audio"].sample_rate, record["audio"].dtype) == (RATE, expected.dtype)
        np.testing.assert_allclose(record["audio"], expected, atol=ROUNDING.get(name.partition(".")[2], 0))
    assert records.column("audio.frames").tolist() == [round(duration * RATE) for _, duration in SPANS]


def test_segments_in_the_last_page_of_a_vorbis_file(tmp_path):
    put(tmp_path / "a.ogg", sound(np.tile(SWEEP, 7)[:330_000], 44_100, "OGG"))
    recording, starts = whole("a.ogg"), range(300_000, 329_000, 7000)
    for record, start in zip(
        nemo(tmp_path, [(start / 44_100, 0.01) for start in starts], "a.ogg"), starts, strict=True
    ):
        assert np.array_equal(record["audio"], recording[start : start + 441])


@pytest.mark.parametrize(("length", "budget"), [("audio", 32_000), ("audio.duration", 2), ("duration", 2)])
def test_budgets_count_the_segments(tmp_path, length, budget):
    records = nemo(tmp_path, SPANS, decode={"audio": sb.Audio(rate=16_000)})
    batches = list(sb.DataLoader(sb.BatchStream(records, sb.TokenBudget(budget), length=length), num_workers=1))
    assert all(batch.audio.numel() <= 32_000 for batch in batches) and len(batches) < len(SPANS)
    assert sorted(n for batch in batches for n in batch.lengths["audio"]) == [4000, 8000, 8000, 16_000, 18_080]


def test_segments_that_are_appended_again_later_are_not_added_twice(tmp_path):
    put(tmp_path / "a.ogg", RECORDINGS["a.ogg"])
    nemo(tmp_path, SPANS, "a.ogg")
    command = ["write", "manifest.jsonl", "out", "--files", "audio=audio_filepath", "--append"]
    assert CliRunner().invoke(main, command).exit_code == 0
    time.sleep(1.05 - time.time() % 1)  # The clock that libsndfile can put into a header counts whole seconds.
    assert "nothing was added" in CliRunner().invoke(main, command).output
    assert len(sb.Records("out")) == len(SPANS)


@pytest.mark.parametrize("name", ["16.wav", "stereo.flac", "a.ogg"])
def test_the_limit_on_samples_is_for_a_segment_and_not_for_its_recording(tmp_path, monkeypatch, name):
    put(tmp_path / name, RECORDINGS[name])
    monkeypatch.setattr(audio, "MAX_SAMPLES", 3 * RATE)
    records = nemo(tmp_path, [*SPANS, (1, 4)], name)
    assert len(records[4]["audio"]) == records.column("audio.frames")[4] == RATE / 2
    with pytest.raises(sb.DataError, match="limit of 24,000 samples"):
        records[5]


def test_open_and_rounded_ends(tmp_path):
    records = nemo(tmp_path, [(None, 1), (4.5, None), (5, 1.04)], decode=False)
    assert [soundfile.info(io.BytesIO(record["audio"])).frames for record in records] == [8000, 12_000, 8000]
    assert records.column("audio.frames").tolist() == [8000, 12_000, 8000]


@pytest.mark.parametrize("span", [(6, 1), (5, 3), (-1, 2), (1, 0), ("0:01", 1)])
def test_a_segment_that_is_not_in_its_file_is_damage(tmp_path, span):
    records = nemo(tmp_path, [*SPANS, span])
    with pytest.raises(sb.DataError, match=r"16\.wav has no segment with offset=.* lasts 6\.00 seconds"):
        list(sb.BatchStream(records, 2, length="duration" if span[1] else None))
    assert sum(len(batch.record_ids) for batch in sb.BatchStream(records, 1, on_error="skip")) == len(SPANS)
    assert len(records.filter(lambda r: r.length("audio") > 0)) == len(SPANS)


@pytest.mark.parametrize(
    ("columns", "unit"),
    [
        ({"start": 1, "end": 2.5}, "seconds"),
        ({"begin_time": 1, "end_time": 2.5, "duration": 1.5}, "seconds"),
        ({"onset": 1, "offset": 2.5, "duration": 6}, "seconds"),
        ({"start": 8000, "stop": 20_000}, "frames"),
        ({"Start_ms": 1000, "duration_ms": 1500}, "ms"),
        ({"offset": 1000, "duration": 1500}, "ms"),
    ],
)
def test_other_columns_are_refused_and_both_remedies_work(columns, unit):
    rows = pd.DataFrame([{"id": 16, **columns}])
    with pytest.raises(ValueError, match="to cut the segments out") as error:
        sb.Records(rows, files={"audio": "{id}.wav"})
    cutting, uncut = advised(error)
    cut = sb.Records(rows, files={"audio": cutting["audio"].replace("seconds", unit)})
    assert np.array_equal(cut[0]["audio"], whole()[8000:20_000]) and cut.column("audio.duration") == [1.5]
    assert np.array_equal(sb.Records(rows, files=uncut)[0]["audio"], whole())


def test_files_that_cannot_be_cut_or_that_share_the_columns_are_refused(tmp_path):
    row = {"offset": [1], "duration": [1], "wav": ["16.wav"]}
    for name, data in {"mp4": clip(2), "npy": npy(WAVE), "png": picture(np.zeros((2, 2), np.uint8))}.items():
        row[name] = [put(tmp_path / f"a.{name}", data).name]
    for text in ("mp4", "npy", "npy#seconds={offset}"):
        with pytest.raises(ValueError, match="cut them in a transform") as error:
            sb.Records(row, files={"x": text})
        assert len(sb.Records(row, files=advised(error)[0])[0]["x"]) > RATE / 10
    assert len(sb.Records(row, files={"x": "png", "audio": "wav"})[0]["audio"]) == RATE
    with pytest.raises(ValueError, match="only a part of its file in 'a'"):
        sb.Records(row, files={"a": "wav", "b": "wav"})
    record = sb.Records(row, files={"a": "wav#seconds={offset}", "b": "wav#whole"})[0]
    assert (len(record["a"]), len(record["b"])) == (5 * RATE, 6 * RATE)
    for text, cause in {"wav#second={offset}": "did you mean 'seconds'", "wav#ms={ofset}": "mean 'offset'"}.items():
        with pytest.raises(ValueError, match=cause):
            sb.Records(row, files={"a": text})


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG"])
def test_little_of_a_long_remote_recording_is_fetched_and_a_cache_keeps_each_segment(tmp_path, format):
    with soundfile.SoundFile(path := tmp_path / f"long.{format}", "w", RATE, 1) as file:
        for _ in range(50):
            file.write(WAVE)
    with FileServer(tmp_path) as server:
        records = nemo(tmp_path, [(100, 1), (150, 2)], f"{server.url}/{path.name}", cache=tmp_path / "kept")
        before = server.bytes_sent
        first = records[0]["audio"]
        assert server.bytes_sent - before < path.stat().st_size / 2
        assert len(records[1]["audio"]) == 2 * RATE
        server.requests.clear()
        assert np.array_equal(records[0]["audio"], first) and not server.requests


def test_a_failing_store_is_not_taken_for_damage(tmp_path, monkeypatch):
    def read(location, start=None, end=None):
        if start:
            raise sb.StorageError("the store is down")
        return working(location, start, end)

    records, working = nemo(tmp_path, SPANS), Location.read
    monkeypatch.setattr(Location, "read", read)
    with pytest.raises(sb.StorageError, match="is down"):
        list(sb.BatchStream(records, 1, on_error="skip"))
