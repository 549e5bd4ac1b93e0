"""`Collate`: pads, stacks, concatenates or packs a batch's fields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, Literal

import numpy as np
import torch

from streambatch.collate.arrange import Arranger, Made
from streambatch.collate.batch import Batch
from streambatch.collate.options import Options
from streambatch.collate.values import Prepared, by_field, prepare
from streambatch.core.arguments import listed
from streambatch.core.columns import Scalars
from streambatch.plan.sizes import Pack


@dataclass(slots=True)
class Guide:
    """What a stream knows about batches that their records do not show.

    `axes` has the length axis of fields for which it is settled, and `usual_axes` the one to assume when no axis
    varies within them. `widths` is the least padded length of fields, and `packed` the fields that share rows.
    """

    describe: Callable[[int], str] = "record {} of the batch".format
    axes: Mapping[str, int] = field(default_factory=dict)
    usual_axes: Mapping[str, int] = field(default_factory=dict)
    widths: Mapping[str, int] = field(default_factory=dict)
    packed: Sequence[str] = ()
    pack: Pack | None = None


class Collate:
    """Makes a `Batch` of records. Numbers become `[B]`; text, bytes and JSON become lists.

    Args:
        axis: Where the batch axis goes (`"stack"`), or the axis to join along (`"concat"`).
        mode: `"stack"` pads every axis that varies; `"concat"` joins records with no new axis and no padding.
        pad_value, pad_side, pad_to_multiple: How to pad. The multiple applies to the length axis.
        dtype: What to cast arrays to. Numbers are cast only by an entry in `fields`.
        fields: Other options for some fields, as in `{"labels": {"pad_value": -100}}`.
        masks, positions, segments, offsets: Add what the `Batch` method of that name gives as a field of its own, as
            in `masks={"attention_mask": "input_ids"}`. Offsets are added as int32, for attention kernels.
    """

    def __init__(
        self,
        *,
        axis: int = 0,
        mode: Literal["stack", "concat"] = "stack",
        pad_value: float = 0,
        pad_side: Literal["right", "left"] = "right",
        pad_to_multiple: int = 1,
        dtype: Any = None,
        fields: Mapping[str, Mapping[str, Any]] | None = None,
        masks: Mapping[str, str] | None = None,
        positions: Mapping[str, str] | None = None,
        segments: Mapping[str, str] | None = None,
        offsets: Mapping[str, str] | None = None,
    ) -> None:
        self._options = Options(axis, mode, pad_value, pad_side, pad_to_multiple, dtype)
        self._fields = {name: self._options.overridden(name, changes) for name, changes in (fields or {}).items()}
        self._casts = {name for name, changes in (fields or {}).items() if changes.get("dtype") is not None}
        added = {"mask": masks, "positions": positions, "segments": segments, "offsets": offsets}
        self._added = [(name, method, of) for method, names in added.items() for name, of in (names or {}).items()]

    def __call__(self, records: Sequence[Mapping[str, Any]]) -> Batch:
        guide = Guide()
        columns = {name: prepare(name, values, None, guide.describe) for name, values in by_field(records).items()}
        return next(self.arrange(columns, [slice(0, len(records))], guide))

    def options(self, name: str) -> Options:
        return self._fields.get(name, self._options)

    def check_fields(self, names: Sequence[str]) -> None:
        """Refuse options for fields that the records do not have."""
        for name in [*self._fields, *(of for _, _, of in self._added)]:
            if name not in names:
                raise ValueError(f"Collate names the field {name!r}, but the records have only {listed(names)}")

    def arrange(self, columns: Mapping[str, Prepared], spans: list[slice], guide: Guide) -> Iterator[Batch]:
        """A batch for each span of the columns' rows."""
        makers = [(name, self._made(name, column, spans, guide)) for name, column in columns.items()]
        for _ in spans:
            batch = Batch()
            placements = batch.__dict__["_placements"] = {}
            for name, maker in makers:
                batch[name], placement = next(maker)
                if placement:
                    placements[name] = placement
            for name, method, of in self._added:
                if name in batch:
                    raise ValueError(f"Collate is to add {name!r}, but the records already have a field of that name")
                made = getattr(batch, method)(of)
                batch[name] = made.int() if method == "offsets" else made
            yield batch

    def _made(self, name: str, column: Prepared, spans: list[slice], guide: Guide) -> Made:
        options, cast = self.options(name), name in self._casts
        if isinstance(column, list):
            return ((column[span], None) for span in spans)
        if isinstance(column, Scalars):
            numbers = map(torch.from_numpy, map(np.ndarray.copy, map(column.data.__getitem__, spans)))
            return zip((tensor.to(options.dtype) for tensor in numbers) if cast else numbers, repeat(None))
        if not column.shapes.shape[1]:
            options = options if cast or options.dtype is None else replace(options, dtype=None)
            return Arranger(name, column, spans, options, guide.describe).scalars()

        arranger = Arranger(name, column, spans, options, guide.describe)
        axis = options.axis if options.mode == "concat" else guide.axes.get(name)
        axis = arranger.varying_axis() if axis is None else axis
        if axis is None:
            axis = min(guide.usual_axes.get(name, 0), arranger.dimensions - 1)
        axis = arranger.axis(axis, arranger.dimensions)
        if options.mode == "concat":
            return arranger.concatenated(axis)
        if guide.pack and name in guide.packed:
            return arranger.packed(axis, guide.pack.rows, guide.pack.length)
        return arranger.stacked(axis, guide.widths.get(name, 0))
