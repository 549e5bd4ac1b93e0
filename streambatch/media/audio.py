"""Audio as arrays, with nothing missing, through soundfile and soxr."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import IO, Any, TypeVar

import numpy as np

from streambatch.core.arguments import import_extra, one_of, whole_number
from streambatch.core.columns import Array
from streambatch.media import audio_streams

EXTENSIONS = ("wav", "flac", "mp3", "ogg", "oga", "opus", "aif", "aiff", "au", "sph")
MAGIC = rb"(RIFF|RF64)....WAVE|fLaC|OggS|ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|FORM....AIF|\.snd|NIST_1A"

MAX_SAMPLES = 1 << 30
"""The most samples that are decoded at once, over all channels: three hours of stereo at 48 kHz."""

_MOST_FRAMES = 1 << 36
"""No FLAC file can state more. libsndfile gives a larger number for a length that it does not know."""
_BEYOND_FLOAT32 = ("PCM_32", "DOUBLE", "ALAC_32")
_SIZE_IN_LOG = re.compile(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_SIZE = 0x7F000000
"""A program that writes to a pipe cannot go back to its header, and states a size of at least this."""
_MP3_RUN_UP = 1 << 16
"""An MP3 packet keeps some of its bits in earlier ones, so this many frames after a seek may come out wrong."""
_LONGEST_VORBIS_PAGE = 255 * 4096

Count = TypeVar("Count", int, Array)


class Samples(np.ndarray[Any, Any]):
    """Decoded audio, with time first. Slices and copies keep `sample_rate`; arithmetic gives plain arrays."""

    sample_rate: int

    def __array_finalize__(self, source: Any) -> None:
        self.sample_rate = getattr(source, "sample_rate", 0)

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array) if array.ndim else array[()]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _samples, (np.asarray(self), self.sample_rate)


@dataclass(frozen=True)
class Audio:
    """Decodes audio to float32 `[frames]`, or `[frames, channels]` for several channels, with a `.sample_rate`.

    Args:
        rate: The frames per second to resample to. Lengths in frames follow.
        mono: Whether to average the channels.
    """

    rate: int | None = None
    mono: bool = False

    def __post_init__(self) -> None:
        one_of("mono", self.mono, (False, True))
        _soundfile()
        if self.rate is not None:
            object.__setattr__(self, "rate", whole_number("rate", self.rate))
            _soxr()

    def __call__(self, data: bytes) -> Samples:
        stored = read_audio(data)
        samples = np.asarray(stored, np.float32)
        if self.mono and samples.ndim > 1:
            samples = samples.mean(axis=1)
        if self.rate in (None, stored.sample_rate):
            return _samples(samples, stored.sample_rate)
        # The index has promised this length, so it must not depend on how soxr rounds.
        shape = self.frames(len(samples), stored.sample_rate), *samples.shape[1:]
        _check_size(int(np.prod(shape)))
        resampled = _soxr().resample(samples, stored.sample_rate, self.rate)[: shape[0]]
        exact = np.zeros(shape, np.float32)
        exact[: len(resampled)] = resampled
        return _samples(exact, self.rate or 0)

    def frames(self, stored: Count, stored_rate: Count) -> Count:
        """How many frames this gives for so many at another rate."""
        return stored if self.rate is None else (2 * self.rate * stored + stored_rate) // (2 * stored_rate)


def read_audio(data: bytes) -> Samples:
    """`[frames]` or `[frames, channels]` in float32, or in float64 where the file has more bits than that holds."""
    audio_streams.check_one_flac(data)
    with _streams(io.BytesIO(data)) as streams:
        first, frames = streams[0][0], range(sum(count for _, count in streams))
        dtype = "float64" if first.subtype in _BEYOND_FLOAT32 else "float32"
        return _samples(_read(streams, frames, dtype), first.samplerate)


def cut(file: IO[bytes], wanted: Callable[[int, int], range]) -> bytes:
    """A WAV file of the frames that `wanted` picks, given the rate and the number of frames. It seeks to them."""
    if file.read(4) == b"OggS":  # Finding joined recordings takes all of an Ogg file, so the first is tried alone.
        with suppress(ValueError), _open(file) as first:
            frames = wanted(first.samplerate, first.frames)
            if frames.stop < first.frames <= _MOST_FRAMES:
                return _as_wav([(first, first.frames)], frames)
    with _streams(file) as streams:
        return _as_wav(streams, wanted(streams[0][0].samplerate, sum(count for _, count in streams)))


def measure(file: IO[bytes]) -> dict[str, Any]:
    with _streams(file) as streams:
        first, frames = streams[0][0], sum(frames for _, frames in streams)
        rate = first.samplerate
        return {"frames": frames, "sample_rate": rate, "channels": first.channels, "duration": frames / rate}


def check_is_audio(data: bytes) -> None:
    """Raise unless a file begins as audio does, whatever may be wrong with it further on."""
    with _soundfile().SoundFile(io.BytesIO(data)) as sound:
        _check_size(sound.frames * sound.channels)


def _read(streams: list[tuple[Any, int]], frames: range, dtype: str) -> Array:
    """Some frames, counted through recordings that follow one another."""
    first, parts, passed = streams[0][0], [], 0
    _check_size((len(frames) if first.seekable() else frames.stop) * first.channels)
    for sound, count in streams:
        start, stop = max(frames.start - passed, 0), min(frames.stop - passed, count)
        passed += count
        if start < stop or not count:
            if position := _safe_position(sound, start):
                sound.seek(position)
            parts.append(sound.read(stop - position, dtype=dtype)[start - position :])
            if len(parts[-1]) < stop - start:
                raise ValueError(f"it is cut short, with {start + len(parts[-1]):,} of {count:,} frames")
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _safe_position(sound: Any, start: int) -> int:
    """Where decoding must begin for the frames from `start` on to be right."""
    if sound.format == "MP3":
        return max(start - _MP3_RUN_UP, 0)
    if sound.subtype == "VORBIS":  # libsndfile lands in the wrong place when it seeks into the last page.
        return min(start, max(int(sound.frames) - _LONGEST_VORBIS_PAGE, 0))
    return start if sound.seekable() else 0


def _as_wav(streams: list[tuple[Any, int]], frames: range) -> bytes:
    """In the smallest type of sample that loses nothing."""
    first = streams[0][0]
    subtype = "DOUBLE" if first.subtype in _BEYOND_FLOAT32 else "PCM_16" if first.subtype == "PCM_16" else "FLOAT"
    samples = _read(streams, frames, {"DOUBLE": "float64", "PCM_16": "int16", "FLOAT": "float32"}[subtype])
    _soundfile().write(wav := io.BytesIO(), samples, first.samplerate, subtype, format="WAV")
    if subtype != "PCM_16":  # libsndfile notes the time beside the peak of floats, but a record must never change.
        wav.seek(wav.getvalue().index(b"PEAK") + 12)
        wav.write(bytes(4))
    return wav.getvalue()


@contextmanager
def _streams(file: IO[bytes]) -> Iterator[list[tuple[Any, int]]]:
    """The recordings that follow one another in a file, usually one, each opened and with its number of frames."""
    with ExitStack() as stack:
        streams = []
        for stream in audio_streams.split(file):
            sound = stack.enter_context(_open(stream.file))
            streams.append((sound, sound.frames if stream.frames is None else stream.frames))
        if len({(sound.samplerate, sound.channels) for sound, _ in streams}) > 1:
            raise ValueError("it joins recordings with different rates or channels; split or convert it")
        if any(frames > _MOST_FRAMES for _, frames in streams):
            raise ValueError("it does not state its length; convert it")
        yield streams


def _open(file: IO[bytes]) -> Any:
    soundfile, size = _soundfile(), file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(1024)
    file.seek(0)
    try:
        sound = soundfile.SoundFile(file)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"soundfile cannot read it: {error.error_string}") from None
    # libsndfile takes an uncompressed file to be as long as it is, and only its log says that it should be longer.
    sizes = [(int(stated), int(found)) for stated, found in _SIZE_IN_LOG.findall(sound.extra_info)]
    if sound.format == "NIST" and (count := re.search(rb"sample_count -i (\d+)", head)):
        sizes.append((int(count[1]), sound.frames))
    if any(found + 1 < stated < _UNKNOWN_SIZE for stated, found in sizes) or (not sound.frames and size > 1 << 13):
        sound.close()
        raise ValueError("it is cut short, or its header states another length than it has")
    return sound


def _check_size(samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise ValueError(f"it has more than the limit of {MAX_SAMPLES:,} samples; split it into shorter parts")


def _samples(array: Array, sample_rate: int) -> Samples:
    samples: Samples = array.view(Samples)
    samples.sample_rate = sample_rate
    return samples


def _soundfile() -> ModuleType:
    return import_extra("soundfile", "audio", "decoding audio")


def _soxr() -> ModuleType:
    return import_extra("soxr", "audio", "resampling audio")
