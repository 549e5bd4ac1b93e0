"""The lengths of decoded images, audio and video, worked out from what their files' headers say."""

import io
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np

from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.core.schema import FieldPath
from streambatch.formats import codecs
from streambatch.media.audio import Audio
from streambatch.media.images import Image
from streambatch.sources.base import Source
from streambatch.sources.decoders import Choice

_EXTRAS = {"image": "images", "audio": "audio", "video": "video"}
_LENGTHS = ("frames", "duration", "height", "width")


class MediaLengths:
    """The lengths of one field of `source`, whose files are of this `kind` of media and get the decoder `choice`.

    What a user's own function does is not known, so with one the lengths are those of the stored files.
    """

    def __init__(self, source: Source, field: str, kind: str, choice: Choice) -> None:
        self._source, self._field, self._kind, self._choice = source, field, kind, choice
        self.names = codecs.MEASURES[kind]
        self._read: dict[str, Source] = {}

    def lengths(self, axis: int) -> Array:
        if self._kind == "image" and axis in (0, 1):
            return self._image_axis(axis)
        if self._kind != "image" and axis == 0:
            return self.values("frames")
        if self._kind == "audio" and axis in (-1, 1):
            channels = self.values("channels")
            if axis == -1 or (channels > 1).all():  # Audio with one channel has no second axis.
                return np.where(channels > 1, channels, self.values("frames"))
        choices = "0 for its height, or 1 for its width" if self._kind == "image" else "0 for its frames"
        raise ValueError(f"{self._field!r} has no length along axis {axis}; choose {choices}")

    def values(self, measure: str) -> Array:
        if (fixed := self._fixed().get(measure)) is not None:
            return np.full(len(self._source), fixed)
        if isinstance(self._choice, Audio) and self._choice.rate and measure in ("frames", "duration"):
            frames = self._choice.frames(self._stored("frames"), self._stored("sample_rate"))
            return frames if measure == "frames" else frames / self._choice.rate
        # Measures that are not lengths serve only for checks, which are not worth a pass over the data.
        return self._stored(measure, may_read=measure in _LENGTHS)

    def _fixed(self) -> dict[str, int | None]:
        """The measures that the decoder settles."""
        choice = self._choice
        if isinstance(choice, Image):
            height, width = choice.sides or (None, None)
            return {"height": height, "width": width, "bits": 8 if choice.mode else None}
        if isinstance(choice, Audio):
            return {"sample_rate": choice.rate, "channels": 1 if choice.mono else None}
        return {}

    def _image_axis(self, axis: int) -> Array:
        sides = [self.values(side) for side in ("height", "width")[: axis + 1]]
        if not isinstance(self._choice, Image) or self._choice.mode:
            return sides[axis]
        frames = self.values("frames")
        return np.where(frames > 1, [frames, *sides][axis], sides[axis])

    def _stored(self, measure: str, may_read: bool = True) -> Array:
        """A measure of the files as they are stored, in a dtype on which arithmetic is safe."""
        name = f"{self._field}.{measure}"
        if self._source.random_access and not may_read:
            raise ValueError(f"{name!r} is not known without reading the records")
        try:
            found = self._source.values(name)
        except DataError:
            raise
        except ValueError as error:
            if self._source.fields[self._field].codec and not self._source.random_access:
                raise ValueError(
                    f"{error}; if the index lacks the {measure} of {self._field!r}, make sure that the "
                    f"{_EXTRAS[self._kind]!r} extra is installed, and run `streambatch index --force` on the data"
                ) from None
            if not may_read:
                raise
            found = self._from_headers(name, measure)
        return found if found.dtype.kind == "f" else found.astype(np.int64)

    def _from_headers(self, name: str, measure: str) -> Array:
        """Files whose headers are in no index are measured once, as by a length function."""
        from streambatch.sources.lengths import with_lengths  # It imports this module.

        if name not in self._read:
            function = partial(
                _measure, self._source.fields[self._field].path or (self._field,), f"{self._kind}/*", measure
            )
            self._read[name] = with_lengths(self._source, {name: function})
        return self._read[name].lengths(name)


def _measure(path: FieldPath, codec: str, measure: str, record: Any) -> Any:
    return codecs.measure(codec, io.BytesIO(codecs.stored_bytes(reduce(getitem, path, record)) or b""))[measure]
