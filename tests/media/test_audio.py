import gzip
import io
import pickle

import numpy as np
import pytest
from support.media import clip, noise, sound, tone

from streambatch import DataError
from streambatch.formats import codecs
from streambatch.media import audio
from streambatch.media.audio import Audio

decode = codecs.decoder("wav")
ID3 = b"ID3\4\0\0\0\0\0\x40" + b"\xff\xfb\x90\0" * 16


def measure(data, codec="wav"):
    return codecs.measure(codec, io.BytesIO(data))


def whole(data):
    samples = decode(data)
    assert measure(data)["frames"] == len(samples)
    return samples


def mp3(samples, rate):
    """The length frame and the rest."""
    data = sound(samples, rate, "MP3", bitrate_mode="VARIABLE", compression_level=0.4)
    second = data.index(data[:2], 100)
    return data[:second], data[second:]


@pytest.mark.parametrize("format", ["wav", "flac", "ogg", "mp3", "aiff", "au", "nist"])
@pytest.mark.parametrize("channels", [1, 2])
def test_audio_has_time_first_and_the_length_that_its_header_gives(format, channels):
    samples = tone(4000, channels=channels)
    data = sound(samples, format=format)
    found = decode(data)
    assert (found.shape, found.dtype, found.sample_rate) == (samples.shape, np.float32, 16_000)
    assert measure(data) == {"frames": 4000, "sample_rate": 16_000, "channels": channels, "duration": 0.25}
    assert np.abs(found - samples).mean() < 0.02


def test_every_bit_is_kept():
    ints = noise(100, dtype=np.int32)
    assert (decode(sound(ints, subtype="PCM_32")) * 2**31).tolist() == ints.tolist()
    for subtype, loud in {"DOUBLE": tone(100) * 9, "FLOAT": tone(100).astype(np.float32) * 9}.items():
        np.testing.assert_array_equal(np.asarray(decode(sound(loud, subtype=subtype))), loud, strict=True)
    assert Audio()(sound(ints, subtype="PCM_32")).dtype == np.float32


@pytest.mark.parametrize(("rate", "channels"), [(44_100, 1), (48_000, 2), (16_000, 1), (8000, 2)])
@pytest.mark.parametrize("noisy", [slice(5000), slice(5000, None)], ids=["noisy start", "quiet start"])
def test_an_mp3_without_a_length_frame_is_whole(rate, channels, noisy):
    samples = tone(40_000, rate, channels) / 10
    samples[noisy] += np.random.default_rng(0).normal(0, 0.1, samples[noisy].shape)
    length_frame, rest = mp3(samples, rate)
    expected = whole(length_frame + rest)
    for data in (rest, ID3 + rest + b"TAG" + bytes(125)):
        found = whole(data)
        # Only the length frame says how much silence the encoder has put before and after the recording.
        np.testing.assert_allclose(found[1105:41_105], expected, atol=1e-4)


def test_joined_recordings_follow_one_another():
    for format, between in {"MP3": ID3, "OGG": b""}.items():
        first, second = sound(tone(9000), format=format), sound(-tone(5000), format=format)
        np.testing.assert_allclose(whole(first + between + second), np.r_[decode(first), decode(second)], atol=1e-6)
        with pytest.raises(DataError, match="different rates"):
            decode(first + sound(tone(5000), 8000, format))
    with pytest.raises(DataError, match="several FLAC files"):
        decode(sound(tone(100), format="FLAC") * 2)


@pytest.mark.parametrize("format", ["wav", "flac", "ogg", "mp3", "aiff", "au", "nist", "rf64", "w64"])
def test_audio_that_is_cut_short_is_refused(format):
    data = sound(np.random.default_rng(0).normal(0, 0.1, 40_000), format=format)
    with pytest.raises(DataError, match="cannot be decoded"):
        decode(data[: len(data) * 3 // 4])


def test_a_wav_that_was_written_to_a_pipe_is_whole():
    data = sound(tone(9000))
    assert len(whole(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])) == 9000


@pytest.mark.parametrize("stored_rate", [8000, 16_000, 22_050, 44_100])
@pytest.mark.parametrize("frames", [0, 1, 3001, 4410])
def test_resampling_gives_the_same_tone_at_the_promised_length(stored_rate, frames):
    decoder = Audio(rate=16_000, mono=True)
    found = decoder(sound(tone(frames, stored_rate, channels=2), stored_rate))
    assert found.shape == (decoder.frames(frames, stored_rate),) and (found.sample_rate, found.dtype) == (16_000, "f4")
    assert abs(len(found) - frames * 16_000 / stored_rate) <= 0.5
    np.testing.assert_allclose(found[100:-100], 0.75 * tone(len(found))[100:-100], atol=1e-3)


def test_the_sample_rate_survives_copies_but_does_not_leak_into_results():
    found = codecs.decoder("wav.gz")(gzip.compress(sound(np.zeros(10), 8000)))
    assert [one.sample_rate for one in (found.copy(), found[2:], pickle.loads(pickle.dumps(found)))] == [8000] * 3
    assert (type(found * 2), type(found.max())) == (np.ndarray, np.float32)


def test_overlong_audio_is_refused(monkeypatch):
    monkeypatch.setattr(audio, "MAX_SAMPLES", 9)
    with pytest.raises(DataError, match="limit of 9 samples"):
        decode(sound(np.zeros(10)))
    assert codecs.headers("wav", sound(np.zeros(9))) and not codecs.headers("wav", sound(np.zeros(10)))


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
def test_video_is_measured_in_frames_and_seconds(format):
    assert measure(clip(15, format=format), "mp4") == {"frames": 15, "duration": 1.5, "height": 16, "width": 32}
