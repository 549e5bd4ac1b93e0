"""Audio as arrays, whole or not at all, through soundfile and soxr."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
"""The most samples in an audio file, over all channels: three hours of stereo at 48 kHz."""

_BEYOND_FLOAT32 = ("PCM_32", "DOUBLE", "ALAC_32")
_SIZE_IN_LOG = re.compile(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_SIZE = 0x7F000000
"""A program that writes to a pipe cannot go back to its header, and states a size of at least this."""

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
        parts = []
        for sound, frames in streams:
            parts.append(sound.read(frames, dtype="float64" if sound.subtype in _BEYOND_FLOAT32 else "float32"))
            if len(parts[-1]) < frames:
                raise ValueError(f"it is cut short, with {len(parts[-1]):,} of {frames:,} frames")
        return _samples(parts[0] if len(parts) == 1 else np.concatenate(parts), streams[0][0].samplerate)


def measure(file: IO[bytes]) -> dict[str, Any]:
    with _streams(file) as streams:
        first, frames = streams[0][0], sum(frames for _, frames in streams)
        rate = first.samplerate
        return {"frames": frames, "sample_rate": rate, "channels": first.channels, "duration": frames / rate}


def check_is_audio(data: bytes) -> None:
    """Raise unless a file begins as audio does, whatever may be wrong with it further on."""
    with _soundfile().SoundFile(io.BytesIO(data)) as sound:
        _check_size(sound.frames * sound.channels)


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
        _check_size(sum(frames * sound.channels for sound, frames in streams))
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
        raise ValueError(f"it does not state its length, or has more than the limit of {MAX_SAMPLES:,} samples")


def _samples(array: Array, sample_rate: int) -> Samples:
    samples: Samples = array.view(Samples)
    samples.sample_rate = sample_rate
    return samples


def _soundfile() -> ModuleType:
    return import_extra("soundfile", "audio", "decoding audio")


def _soxr() -> ModuleType:
    return import_extra("soxr", "audio", "resampling audio")
