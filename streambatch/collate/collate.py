"""`Collate`: pads, stacks, concatenates or packs a batch's fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from streambatch.arguments import listed
from streambatch.collate.arrange import Arranger
from streambatch.collate.batch import Batch
from streambatch.collate.options import Options
from streambatch.collate.values import Prepared, by_field, prepare
from streambatch.columns import Ints, Scalars


@dataclass(slots=True)
class Guide:
    """What a stream knows about a batch that its records do not show.

    `axes` has the length axis of fields for which it is settled, and `usual_axes` the one to assume when no axis
    varies within this batch. `widths` is the least padded length of fields, and `packed` the fields that share rows.
    """

    describe: Callable[[int], str] = "record {} of the batch".format
    axes: Mapping[str, int] = field(default_factory=dict)
    usual_axes: Mapping[str, int] = field(default_factory=dict)
    widths: Mapping[str, int] = field(default_factory=dict)
    packed: Sequence[str] = ()
    packing: tuple[Ints, int, int] | None = None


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
        return self.arrange({n: prepare(n, v, None, guide.describe) for n, v in by_field(records).items()}, guide)

    def options(self, name: str) -> Options:
        return self._fields.get(name, self._options)

    def check_fields(self, names: Sequence[str]) -> None:
        """Refuse options for fields that the records do not have."""
        for name in [*self._fields, *(of for _, _, of in self._added)]:
            if name not in names:
                raise ValueError(f"Collate names the field {name!r}, but the records have only {listed(names)}")

    def arrange(self, columns: Mapping[str, Prepared], guide: Guide) -> Batch:
        batch = Batch()
        for name, column in columns.items():
            if isinstance(column, list):
                batch[name] = column
            elif isinstance(column, Scalars):
                numbers = torch.from_numpy(column.data.copy())
                batch[name] = numbers.to(self.options(name).dtype) if name in self._casts else numbers
            elif not column.shapes.shape[1]:
                options = self.options(name) if name in self._casts else replace(self._options, dtype=None)
                batch[name] = Arranger(name, column, options, guide.describe).scalars()
            else:
                self._add_array(batch, Arranger(name, column, self.options(name), guide.describe), guide)
        for name, method, of in self._added:
            if name in batch:
                raise ValueError(f"Collate is to add {name!r}, but the records already have a field of that name")
            made = getattr(batch, method)(of)
            batch[name] = made.int() if method == "offsets" else made
        return batch

    def _add_array(self, batch: Batch, arranger: Arranger, guide: Guide) -> None:
        name, options = arranger.name, arranger.options
        axis = options.axis if options.mode == "concat" else guide.axes.get(name)
        axis = arranger.varying_axis() if axis is None else axis
        if axis is None:
            axis = min(guide.usual_axes.get(name, 0), len(arranger.low) - 1)
        axis = arranger.axis(axis, len(arranger.low))
        if options.mode == "concat":
            batch[name], batch._placements[name] = arranger.concatenated(axis)
        elif guide.packing and name in guide.packed:
            batch[name], batch._placements[name] = arranger.packed(axis, *guide.packing)
        else:
            batch[name], batch._placements[name] = arranger.stacked(axis, guide.widths.get(name, 0))
        batch.lengths[name] = torch.from_numpy(arranger.column.shapes[:, axis].copy())
