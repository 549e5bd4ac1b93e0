"""Images and audio as arrays, through the `images` and `audio` extras."""

import io
from typing import Any

import numpy as np

from streambatch.core.arguments import import_extra
from streambatch.core.columns import Array

IMAGES = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "avif", "gif", "bmp"),
    *("tif", "tiff", "jp2", "j2k", "pbm", "pgm", "ppm", "pnm"),
)
AUDIO = ("wav", "flac", "mp3", "ogg", "oga", "opus", "aif", "aiff", "au", "sph")

MAX_SAMPLES = 1 << 30
"""The most samples in an audio member, over all channels: three hours of stereo at 48 kHz."""

# A member's content picks the reader, whatever its name says, and some of Pillow's others start programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")


class Audio(np.ndarray[Any, Any]):
    """Samples in [-1, 1] with time first. Slices and copies keep `sample_rate`; arithmetic gives plain arrays."""

    sample_rate: int

    def __array_finalize__(self, source: Any) -> None:
        self.sample_rate = getattr(source, "sample_rate", 0)

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array) if array.ndim else array[()]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _audio, (np.asarray(self), self.sample_rate)


def read_image(data: bytes) -> Array:
    """uint8 [height, width, 3] in RGB, as stored: like webdataset, this does not apply an EXIF rotation."""
    pillow = import_extra("PIL.Image", "images", "decoding images")
    pillow.init()
    with pillow.open(io.BytesIO(data), formats=[name for name in _IMAGE_FORMATS if name in pillow.OPEN]) as image:
        # Pillow's own conversion would turn all but the darkest of these pixels white.
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
            return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
        if image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no fixed range to turn into RGB")
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def open_audio(data: bytes) -> Any:
    file = import_extra("soundfile", "audio", "decoding audio").SoundFile(io.BytesIO(data))
    if file.frames * file.channels > MAX_SAMPLES:
        with file:
            raise ValueError(f"it does not state its length, or has more than the limit of {MAX_SAMPLES:,} samples")
    return file


def read_audio(data: bytes) -> Audio:
    """float32 [frames] for one channel, and [frames, channels] for more."""
    with open_audio(data) as file:
        samples = file.read(file.frames, dtype="float32")
        # An MP3 file's length may be only an estimate.
        if len(samples) < file.frames and file.format != "MP3":
            raise ValueError(f"it is cut short, with {len(samples):,} of {file.frames:,} frames")
        return _audio(samples, file.samplerate)


def _audio(samples: Array, sample_rate: int) -> Audio:
    audio: Audio = samples.view(Audio)
    audio.sample_rate = sample_rate
    return audio
