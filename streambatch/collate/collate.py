"""`Collate`: pads, stacks, concatenates or packs a batch's fields."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from streambatch.collate.arrange import Arranger, Endings, ValuesAndPlacements, checked_axis, unpadded
from streambatch.collate.batch import Batch, nested
from streambatch.collate.options import Options, bare_name, for_arrays
from streambatch.collate.values import Describe, Prepared, Stacked, by_field, flattened, prepare
from streambatch.core.arguments import listed, suggestion
from streambatch.core.columns import Arrays, Ints, Scalars

T = TypeVar("T")

stream_axis: ContextVar[Callable[[str, Ints], int | None]] = ContextVar("stream_axis")
"""While a stream runs a user's collate function: the length axis that it knows for a field of these shapes."""


@dataclass(slots=True)
class CollateHints:
    """What a stream knows about batches that their records do not show.

    Attributes:
        axes: The length axis of fields that have several axes.
        fixed: The fields whose arrays all have one shape.
        widths: The least padded length of some fields.
        packed: The fields whose records share rows, each with the number of rows and their length.
        endings: What to append to the records of some packed fields.
    """

    describe: Describe = "record {} of the batch".format
    axes: Mapping[str, int] = field(default_factory=dict)
    fixed: Collection[str] = ()
    widths: Mapping[str, int] = field(default_factory=dict)
    packed: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    endings: Mapping[str, Endings] = field(default_factory=dict)


class Collate:
    """Makes a `Batch` of records. Numbers become `[B]`; text, bytes and JSON become lists.

    Args:
        axis: Where the batch axis goes (`"stack"`), or the axis to join along (`"concat"`).
        length_axis: The axis of a record's array that lengths and masks follow, if not the one that varies.
        mode: `"stack"` pads every axis that varies; `"concat"` joins records with no new axis and no padding.
        pad_value, pad_side, pad_to_multiple: How to pad. The multiple applies to the length axis. Integer arrays
            named `labels` are padded with -100, unless their entry in `fields` says otherwise.
        dtype: What to cast arrays of its own kind to: an integer dtype leaves floats alone, and a float dtype leaves
            integers that it could round. An entry in `fields` casts anything, numbers too. Overflow is an error.
        fields: Other options for some fields, as in `{"mel": {"length_axis": -1}}`. Nested fields go by their dotted
            names, and those of tuples by position.
        masks, positions, segments, offsets: Add what the `Batch` method of that name gives as a field of its own, as
            in `masks={"attention_mask": "input_ids"}`. Offsets are added as int32, for attention kernels.
    """

    def __init__(
        self,
        *,
        axis: int = 0,
        length_axis: int | None = None,
        mode: Literal["stack", "concat"] = "stack",
        pad_value: float = 0,
        pad_side: Literal["right", "left"] = "right",
        pad_to_multiple: int = 1,
        dtype: Any = None,
        fields: Mapping[Any, Mapping[str, Any]] | None = None,
        masks: Mapping[str, str] | None = None,
        positions: Mapping[str, str] | None = None,
        segments: Mapping[str, str] | None = None,
        offsets: Mapping[str, str] | None = None,
    ) -> None:
        self._options = Options(axis, length_axis, mode, pad_value, pad_side, pad_to_multiple, dtype)
        changes = _by_name("fields", fields, '{"labels": {"pad_value": 0}}')
        self._fields = {name: self._options.overridden(name, changed) for name, changed in changes.items()}
        moves_nothing = (axis, length_axis, mode, pad_to_multiple, dtype) == (0, None, "stack", 1, None)
        self._is_plain = moves_nothing and not self._fields
        self._added: list[tuple[str, str, str]] = []
        for method, names in {"mask": masks, "positions": positions, "segments": segments, "offsets": offsets}.items():
            added = _by_name(method.removesuffix("s") + "s", names, '{"new_field": "input_ids"}')
            self._added += [(name, method, str(of)) for name, of in added.items()]
        own = [options for options in self._fields.values() if "pad_to_multiple" in options.named]
        all_joined = all(options.mode == "concat" for options in self._fields.values())
        if any(o.mode == "concat" and o.pad_to_multiple > 1 for o in own + [self._options] * all_joined):
            raise ValueError('mode="concat" does not pad, so pad_to_multiple would do nothing; drop one of the two')

    @staticmethod
    def causal_lm(
        pad_id: int,
        *,
        mode: Literal["stack", "concat"] = "stack",
        pad_side: Literal["right", "left"] = "right",
        pad_to_multiple: int = 1,
    ) -> "Collate":
        """Makes batches for `model(**batch)` with a causal language model of transformers. Other fields are left out.

        The tokens are the field "input_ids" or "tokens". The labels are the record's own "labels", or else the tokens
        (only where "assistant_masks" or "completion_mask" is 1, if the record has one). They are ignored on padding
        and at each record's start. Padded batches have `attention_mask`. Packed, cut and concatenated ones have
        `position_ids`, `use_cache=False` and flash attention's bounds, with which the model keeps records apart.
        """
        from streambatch.collate.causal_lm import CausalLM

        return CausalLM(pad_id, mode=mode, pad_side=pad_side, pad_to_multiple=pad_to_multiple)

    def __call__(self, records: Sequence[Any]) -> Any:
        flat, paths = flattened(records)
        axes: dict[str, int] = {}
        hints = CollateHints(axes=axes)
        values = by_field(flat)
        columns = {name: prepare(name, values[name], None, hints.describe) for name in self.used(values)}
        for name, column in columns.items():
            if not isinstance(column, list | Scalars) and column.shapes.shape[1] > 1:
                known = stream_axis.get(lambda name, shapes: None)(name, column.shapes)
                axes[name] = int((column.shapes != column.shapes[0]).any(axis=0).argmax()) if known is None else known
        return nested(next(self.arrange(columns, [slice(0, len(records))], hints)), paths)

    def options(self, name: str) -> Options:
        return self._fields.get(name, self._options)

    def used(self, names: Collection[str]) -> list[str]:
        """Which of the records' fields go into a batch."""
        return list(names)

    def check_fields(self, names: Collection[str]) -> None:
        """Refuse options for fields that the records do not have."""
        for name in [*self._fields, *(of for _, _, of in self._added)]:
            if name not in names:
                raise ValueError(
                    f"Collate names the field {name!r}, but the records have only {listed(names)}"
                    + suggestion(name, names)
                )

    def arrange(
        self, columns: Mapping[str, Prepared], batch_slices: list[slice], hints: CollateHints
    ) -> Iterator[Batch]:
        """A flat batch for each span of the columns' rows."""
        made = {name: self._values_and_placements(name, one, batch_slices, hints) for name, one in columns.items()}
        values = _side_by_side(Batch, {name: each for name, (each, _) in made.items()})
        placements = _side_by_side(dict, {name: each for name, (_, each) in made.items() if each})
        for _, batch, placed in zip(batch_slices, values, placements, strict=False):
            vars(batch)["_placements"] = placed
            for name, method, of in self._added:
                if name in batch:
                    raise ValueError(f"Collate is to add {name!r}, but the records already have a field of that name")
                added = getattr(batch, method)(of)
                batch[name] = added.int() if method == "offsets" else added
            yield batch

    def _values_and_placements(
        self, name: str, column: Prepared, batch_slices: list[slice], hints: CollateHints
    ) -> ValuesAndPlacements:
        options = self.options(name)
        if self._is_plain and len(batch_slices) == 1:  # the usual small batch of a user's records
            if (
                type(column) is Stacked
                and not (hints.packed or hints.widths)
                and column.shapes.size
                and bare_name(name) != "labels"
            ):
                return [column.whole], [unpadded(len(column), column.shapes.item(0, hints.axes.get(name, 0)))]
            if type(column) is Scalars:
                return [torch.from_numpy(column.data[batch_slices[0]].copy())], None
        cast = options.dtype if "dtype" in options.named else None
        if isinstance(column, list):
            if options.named and any(value is not None for value in column):
                raise ValueError(
                    f"Collate has options for {name!r}, whose values are not arrays or numbers and so stay in a list; "
                    "make arrays of them with a transform, or drop those options"
                )
            return map(column.__getitem__, batch_slices), None
        if isinstance(column, Scalars):
            if cast is None:
                return map(torch.from_numpy, map(np.ndarray.copy, map(column.data.__getitem__, batch_slices))), None
            rows = len(column)
            column = Arrays(np.ascontiguousarray(column.data), np.arange(rows), np.empty((rows, 0), np.int64))
        dimensions = column.shapes.shape[1]
        if not dimensions:
            options = options if options.dtype is cast else replace(options, dtype=cast)
            return Arranger(name, column, batch_slices, options, hints.describe).scalars()

        stretched = name in hints.packed or name in hints.widths or options.pad_to_multiple > 1
        may_pad = options.mode == "stack" and (stretched or name not in hints.fixed)
        options = for_arrays(options, name, column.tensor or column.dtype, may_pad)
        axis = self.stated_axis(name, dimensions)
        axis = hints.axes.get(name, 0) if axis is None else axis
        arranger = Arranger(name, column, batch_slices, options, hints.describe)
        if options.mode == "concat":
            return arranger.concatenated(axis)
        if name in hints.packed:
            return arranger.packed(axis, *hints.packed[name], hints.endings.get(name))
        return arranger.stacked(axis, hints.widths.get(name, 0))

    def stated_axis(self, name: str, dimensions: int) -> int | None:
        """The length axis of a field's arrays, if the options say which it is."""
        options = self.options(name)
        if options.length_axis is not None:
            return checked_axis(name, "length_axis", options.length_axis, dimensions)
        return checked_axis(name, "axis", options.axis, dimensions) if options.mode == "concat" else None


def _side_by_side(kind: Callable[[Any], T], columns: Mapping[str, Iterable[Any]]) -> Iterator[T]:
    """Dicts with the next value of each column. It runs no Python for each, which counts when batches are small."""
    rows = zip(*columns.values(), strict=True) if columns else repeat(())
    return map(kind, map(zip, repeat(tuple(columns)), rows))


def _by_name(option: str, given: Any, example: str) -> dict[str, Any]:
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(key, str | int) for key in given)):
        raise TypeError(f"{option}={given!r} must be a dict by field name, such as {example}")
    return {str(name): value for name, value in (given or {}).items()}
