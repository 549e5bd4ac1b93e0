"""Rows that stand for a segment of a longer recording: which columns say so, and reading the segment."""

import io
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streambatch.core.arguments import listed, one_of
from streambatch.core.columns import Array
from streambatch.core.errors import DataError
from streambatch.core.stats import Meter
from streambatch.formats import codecs
from streambatch.media import audio
from streambatch.storage import Location
from streambatch.storage.reader import RangeReader

AUDIO_CODECS = ("audio/*", codecs.ANY_MEDIA)
"""The codecs of the files that segments can be cut from."""

_OVERHANG = 0.5
"""By how many seconds a segment may pass the end of its file. Durations are rounded, or measured by other decoders."""

_UNITS = ("seconds", "ms", "frames")
_STATED = re.compile(r"#(?:whole|(\w+)=\{([^{}]+)\}(?:([,+])\{([^{}]+)\})?)\Z")
_TIME = r"(?i)((audio|video|clip|seg|segment|utt|time)[ _.-]?)?({})[ _.-]?(time|timestamp|sec|second|m|sample|frame)?s?"
_START = re.compile(_TIME.format("offset|onset|start|begin"))
_END = re.compile(_TIME.format("end|stop"))
_LENGTH = re.compile(_TIME.format("duration|length"))


@dataclass(frozen=True)
class SegmentRule:
    """The columns that say, in `unit`, where a row's segment starts, and its end or, if `by_length`, its length."""

    unit: str
    start: str
    extent: str | None
    by_length: bool

    def __str__(self) -> str:
        extent = f"{'+' if self.by_length else ','}{{{self.extent}}}" if self.extent else ""
        return f"#{self.unit}={{{self.start}}}{extent}"

    @property
    def columns(self) -> list[str]:
        return [self.start, self.extent] if self.extent else [self.start]

    def segment(self, row: Mapping[str, Any]) -> "Segment":
        return Segment(self, row.get(self.start), row.get(self.extent) if self.extent else None)

    def frames(self, start: Any, extent: Any, rate: Any, in_file: Any) -> tuple[Array, Array]:
        """The first frame and the number of frames, of one segment or of many. That number is NaN for a wrong one.

        A `start` of NaN is the start of the file, and an `extent` of NaN reaches to its end.
        """
        scale = {"seconds": rate, "ms": rate / 1000, "frames": 1}[self.unit]
        first = np.where(np.isnan(start), 0, np.rint(start * scale))
        stop = np.where(np.isnan(extent), in_file, np.rint(extent * scale) + (first if self.by_length else 0))
        count = np.minimum(stop, in_file) - first
        return first, np.where((first >= 0) & (count > 0) & (stop <= in_file + _OVERHANG * rate), count, np.nan)


_NEMO = SegmentRule("seconds", "offset", "duration", by_length=True)


class Segment(NamedTuple):
    """One row's values in the columns of `rule`."""

    rule: SegmentRule
    start: Any
    extent: Any

    def __str__(self) -> str:
        pairs = zip(self.rule.columns, (self.start, self.extent), strict=False)
        return " and ".join(f"{name}={value!r:.40}" for name, value in pairs) + f" in {self.rule.unit}"

    def numbers(self) -> tuple[float, float]:
        """NaN for a value that is missing. What is not a number gives a start that lies in no file."""
        try:
            start, extent = (math.nan if value in (None, "") else float(value) for value in (self.start, self.extent))
        except (TypeError, ValueError):
            return -1, math.nan
        return start, extent

    def read(self, location: Location, meter: Meter) -> bytes:
        """The segment as a WAV file. Only the parts of the recording that the decoder asks for are fetched."""
        failures: list[Exception] = []

        def fetched(start: int, end: int) -> bytes:
            # An error cannot pass through libsndfile, where a failing store would look like a file that is cut short.
            try:
                data = b"" if failures else location.read(start, end)
            except Exception as error:
                failures.append(error)
                return b""
            meter.add("bytes_read", len(data))
            return data

        file = io.BufferedReader(RangeReader(fetched, location.stat().size))
        try:
            return audio.cut(file, self._frames)
        except (ValueError, RuntimeError) as error:  # The errors of soundfile are RuntimeErrors.
            raise DataError(f"{location} has no segment with {self}: {error}") from None
        finally:
            if failures:
                raise failures[0]

    def _frames(self, rate: int, in_file: int) -> range:
        first, count = self.rule.frames(*self.numbers(), rate, in_file)
        if np.isnan(count):
            raise ValueError(f"the recording lasts {in_file / rate:,.2f} seconds, or {in_file:,} frames")
        return range(int(first), int(first + count))


def without_segment(text: str) -> str:
    """The part of an entry of `files=` that gives the path."""
    return _STATED.sub("", text)


def segment_rules(
    files: Mapping[str, str], field_codecs: Mapping[str, str], columns: Collection[str]
) -> dict[str, SegmentRule]:
    """The rule of each field that is cut: as `files` states it, or NeMo's. Columns that leave a doubt are refused."""
    rules = {}
    starts = list(filter(_START.fullmatch, columns))
    recordings = [name for name in files if field_codecs[name] in AUDIO_CODECS]
    for name, text in files.items():
        codec = field_codecs[name]
        if stated := _STATED.search(text):
            if stated[1]:
                rules[name] = SegmentRule(stated[1], stated[2], stated[4], by_length=stated[3] == "+")
                one_of(f"the unit in files[{name!r}]", stated[1], _UNITS)
                if name not in recordings:
                    raise ValueError(f"only audio can be cut, which {name!r} is not; {advice(name, text, None)}")
        elif starts == [_NEMO.start] and _NEMO.extent in columns and recordings == [name]:
            rules[name] = _NEMO
        elif starts and codecs.media_kind(codec) != "image" and codecs.kind(codec) not in ("text", "json", "number"):
            rule = _likely_rule(starts, columns)
            raise ValueError(
                f"the rows have {listed(rule.columns)}, so each may stand for only a part of its file in {name!r}; "
                + advice(name, text, rule if name in recordings else None)
            )
    return rules


def advice(name: str, text: str, rule: SegmentRule | None) -> str:
    """How to state what the rows mean. `rule` is the likely one, if the files can be cut."""
    path = without_segment(text)
    whole = f"files={{{name!r}: {path + '#whole'!r}}}"
    if rule is None:
        return f"pass {whole} to get whole files, and cut them in a transform if they need it"
    return (
        f"to cut the segments out, pass files={{{name!r}: {path + str(rule)!r}}} with the unit of those numbers "
        f"({', '.join(_UNITS)}), or if each file is already what its row stands for, {whole}"
    )


def _likely_rule(starts: list[str], columns: Collection[str]) -> SegmentRule:
    if {"onset", "offset"} <= set(starts):  # Lists of sound events call the end the offset.
        return SegmentRule("seconds", "onset", "offset", by_length=False)
    end, length = (next(filter(pattern.fullmatch, columns), None) for pattern in (_END, _LENGTH))
    return SegmentRule("seconds", starts[0], end or length, by_length=end is None)
