"""Holds a batch to the shape that was planned for it: its budget, its bucket's width, its packed rows."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from streambatch.collate.arrange import INDEX_MADE_LENGTHS
from streambatch.collate.collate import Collate, CollateHints
from streambatch.collate.values import Describe, Prepared, Record
from streambatch.core.columns import Array, Ints, Ragged
from streambatch.core.paged_lengths import Lengths
from streambatch.core.schema import Field
from streambatch.core.values import classify, is_array
from streambatch.formats.codecs import media_kind
from streambatch.plan.settings import LengthField, Settings
from streambatch.run.pieces import PieceCutter
from streambatch.run.sample import LengthAxes, Sample
from streambatch.sources.subset import Subsets


class Shaper:
    """`lengths` and `planned` have an array for each length field: of all records, and of those at hand."""

    def __init__(
        self, subsets: Subsets, settings: Settings, lengths: Sequence[Lengths], sample: Sample, collate: Collate
    ) -> None:
        self.settings, self.collate = settings, collate
        self.axes = LengthAxes(sample, {field.name: field.axis for field in settings.length_fields})
        size, self._splits = settings.size, settings.splits
        self.packed_shape = size.packed_shape
        self._cutter = PieceCutter(size, settings.length_fields[0].name) if settings.length_fields else None
        fields, transformed = sample.decoder.fields, sample.decoder.transform is not None
        # A user's dataset may crop or stretch records at random. Lengths with fractions are not sizes of its arrays.
        may_vary = any(source.random_access and source.runs_user_code for source in sample.decoder.sources)
        may_vary &= all(isinstance(measured.longest, int) for measured in settings.length_fields)
        self._transformed = transformed
        self.checks_budget = (transformed or may_vary) and settings.size.limits_transforms
        self._top_rates = _top_rates(subsets, fields) if self.checks_budget and transformed else {}

        self._fields = fields
        self._unlike: dict[str, set[str]] = {}
        if self.packed_shape or settings.pad_to_bucket:
            self.compare_lengths(subsets, lengths)

    def compare_lengths(self, subsets: Subsets, lengths: Sequence[Lengths]) -> None:
        """Learn from the index which fields are not as long as a length field, though in one batch they may be."""
        for measured, column in zip(self.settings.length_fields, lengths, strict=True):
            if measured.name not in self._unlike:
                axes = self._stored_axes(measured.name)
                self._unlike[measured.name] = {n for n in axes if not subsets.has_lengths(n, axes[n], column)}

    def _stored_axes(self, measured: str) -> dict[str, int]:
        """The length axes of the other array fields, unless a transform may have changed their lengths."""
        axes = {}
        for name, field in self._fields.items():
            if field.shape and name != measured and not (self._transformed and None in field.shape):
                stated = None if self._transformed else self.collate.stated_axis(name, len(field.shape))
                varying = field.shape.index(None) if None in field.shape else 0
                axes[name] = varying if stated is None else stated
        return axes

    def cuts(self, pieces: Ints) -> bool:
        """Whether some of the records with these piece numbers may not be whole."""
        return self._cutter is not None and (self._splits or bool(pieces.any()))

    def axis(self, name: str, shapes: Ints, describe: Describe) -> int:
        stated = self.collate.stated_axis(name, shapes.shape[1])
        return self.axes.of(name, shapes, describe) if stated is None else stated

    def hints(self, columns: Mapping[str, Prepared], describe: Describe) -> CollateHints:
        """How to collate these columns, apart from buckets and packing."""
        axes = {}
        for name, column in columns.items():
            if (shapes := getattr(column, "shapes", None)) is not None and shapes.shape[1] > 1:
                axes[name] = self.axis(name, shapes, describe)
        return CollateHints(describe, axes, self.axes.fixed)

    def shaped(
        self, columns: dict[str, Prepared], pieces: Ints, planned: list[Array], describe: Describe
    ) -> tuple[dict[str, Prepared], CollateHints]:
        """The columns to collate, cut to their pieces if records were split, and how to collate them."""
        hints = self.hints(columns, describe)
        if self.packed_shape or self.cuts(pieces):
            assert self._cutter is not None
            arrays, lengths = _arrays_and_lengths(columns, hints)
            whole = {name: arrays[name] for name in self._alike(self.settings.length_fields[0], lengths)}
            cut, hints.endings = self._cutter.columns(whole, hints.axes, pieces, planned[0], describe)
            columns = {**columns, **cut}
            if self.packed_shape:
                hints.packed = dict.fromkeys(whole, self.packed_shape)
        if self.settings.pad_to_bucket:
            _, lengths = _arrays_and_lengths(columns, hints)
            own = {}  # each length field has its own width, however long the other is
            for measured in self.settings.length_fields:
                alike = self._alike(measured, lengths)
                longest = lengths[measured.name].max(keepdims=True)
                own[measured.name] = width = int(self.settings.bucket_width(measured, longest).item())
                hints.widths = {**hints.widths, **dict.fromkeys(alike, width), **own}
        return columns, hints

    def cut_records(
        self, records: list[Record], pieces: Ints, planned: list[Array], describe: Describe
    ) -> list[Record]:
        """The pieces of these records, for a user's collate function."""
        measured, cutter, cut = self.settings.length_fields[0], self._cutter, []
        assert cutter is not None
        for row, record in enumerate(records):

            def this(_: int, row: int = row) -> str:
                return describe(row)

            shapes = {name: np.array([shape]) for name, value in record.items() if (shape := shape_of(value))}
            axes = {name: self.axis(name, shape, this) for name, shape in shapes.items()}
            lengths = {name: shape[:, axes[name]] for name, shape in shapes.items()}
            alike, mine = self._alike(measured, lengths), slice(row, row + 1)
            last = cutter.last_token(record[measured.name])
            spans = cutter.spans(lengths[measured.name], last, pieces[mine], planned[0][mine], this)
            span: list[Any] = [numbers.item() for numbers in spans]
            cut.append(record | {name: cutter.value(name, record[name], axes[name], *span) for name in alike})
        return cut

    def _alike(self, measured: LengthField, lengths: Mapping[str, Ints]) -> list[str]:
        """The fields that are as long as the measured one in every record."""
        if measured.name not in lengths:
            raise ValueError(
                f"Pack and pad_to_bucket need the length field {measured.name!r} to be an array in the batch; "
                "name an array field, or have a transform make one of that name"
            )
        others = lengths.keys() - self._unlike[measured.name]
        return [name for name in others if np.array_equal(lengths[name], lengths[measured.name])]

    def check_budget(self, stored: list[Record], made: list[Record], planned: list[Array], describe: Describe) -> None:
        """Refuse transformed records that no longer fit."""
        for measured, lengths in zip(self.settings.length_fields, planned, strict=True):
            rows = zip(stored, made, lengths.tolist(), strict=True)
            actual = np.array([self._length_after(measured, *row) for row in rows], np.float64)
            self._refuse_overrun(measured, actual, lengths, describe)

    def check_budget_of_columns(
        self, columns: Mapping[str, Prepared], planned: list[Array], describe: Describe
    ) -> None:
        for measured, lengths in zip(self.settings.length_fields, planned, strict=True):
            column = columns.get(measured.name)
            if isinstance(column, Ragged) and -column.shapes.shape[1] <= measured.axis < column.shapes.shape[1]:
                actual = column.shapes[:, self.axis(measured.name, column.shapes, describe)]
                self._refuse_overrun(measured, actual.astype(np.float64), lengths, describe)

    def _refuse_overrun(self, measured: LengthField, actual: Array, planned: Array, describe: Describe) -> None:
        if not (actual > planned).any():
            return
        if (total := self.settings.size.overrun(self.settings, measured, actual)) is not None:
            row = int(np.argmax(actual - planned))
            who = "transform" if self._transformed else "dataset"
            remedy = INDEX_MADE_LENGTHS if self._transformed else "give the greatest lengths with Records(lengths=...)"
            raise ValueError(
                f"the {who} made {measured.name!r} of {describe(row)} {actual[row]:,.10g} long instead of "
                f"{planned[row]:,}, which takes its batch to {total:,.10g}, above {self.settings.size}; "
                f"{remedy}; or pass strict=False"
                + ("; to resample audio, decode it with sb.Audio(rate=...)" if self._top_rates else "")
            )

    def _length_after(self, measured: LengthField, stored: Record, made: Record, planned: float) -> float:
        value = made.get(measured.name)
        if type(value) is np.ndarray and value.ndim == 1:
            return len(value)
        if shape := shape_of(value):
            return shape[self.axis(measured.name, np.array([shape]), str) if len(shape) > 1 else 0]
        # Text or a number is the length only if the index measured it that way, not with a user's function.
        new = size_of(value) if size_of(stored.get(measured.name)) == planned else None
        if new is not None and new != planned:
            return new
        for name, audio in stored.items():
            # The length is in seconds of this audio if it matches them, whether a header or a column gave it.
            rate = getattr(audio, "sample_rate", 0)
            if rate and len(audio) and math.isclose(len(audio) / rate, planned, rel_tol=0.02, abs_tol=0.1):
                return planned * self._stretch(name, audio, successor(name, stored, made))
        return planned

    def _stretch(self, name: str, before: Any, after: Any) -> float:
        """How many times as long audio has become. A plain array may have been resampled to any rate of the data."""
        if after is None or max(after.shape) == max(before.shape):
            return 1.0
        rate = getattr(after, "sample_rate", 0) or self._top_rates.get(name, before.sample_rate)
        stretch: float = max(after.shape) * before.sample_rate / (len(before) * rate)
        # Resampling rounds to whole frames.
        return 1.0 if abs(stretch - 1) * max(after.shape) <= 2 else stretch


def _arrays_and_lengths(
    columns: Mapping[str, Prepared], hints: CollateHints
) -> tuple[dict[str, Ragged], dict[str, Ints]]:
    arrays = {name: column for name, column in columns.items() if isinstance(column, Ragged) and column.shapes.shape[1]}
    return arrays, {name: column.shapes[:, hints.axes.get(name, 0)] for name, column in arrays.items()}


def successor(name: str, stored: Record, made: Record) -> Any:
    """What a transform has made of a field's array: that of the same name, or else the longest under a new name."""
    names = [name] if name in made else made.keys() - stored.keys()
    arrays = [made[other] for other in sorted(names) if is_array(made[other]) and made[other].ndim]
    return max(arrays, key=lambda array: max(array.shape), default=None)


def _top_rates(subsets: Subsets, fields: Mapping[str, Field]) -> dict[str, float]:
    """The highest sample rate of each audio field whose rates are in the index."""
    rates = {}
    for name in (name for name, field in fields.items() if media_kind(field.codec) == "audio"):
        with suppress(ValueError):
            known = np.concatenate([part.values(f"{name}.sample_rate") for part in subsets.parts])
            rates[name] = float(np.nanmax(known))
    return rates


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array or a list. A list of anything but numbers has one axis."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
        value = classify(value)[1]
    return (len(value),) if isinstance(value, list | tuple) else tuple(value.shape) if is_array(value) else ()


def size_of(value: Any) -> float | None:
    """The length that the index gives text, bytes or a number."""
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return len(value)
    return float(value) if isinstance(value, int | float | np.number) or (is_array(value) and not value.ndim) else None
