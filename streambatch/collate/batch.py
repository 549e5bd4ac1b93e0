"""`Batch`: a dict of fields that also knows where each record's data lies."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, NamedTuple, NoReturn, Self

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from streambatch.arguments import listed
from streambatch.collate.handover import as_bytes_if_small


class Placement(NamedTuple):
    """How a field's records lie in `rows` x `width` positions, of which `real` hold data.

    For packed rows, `starts` gives each record's first position, counted through all the rows.
    """

    mode: Literal["right", "left", "concat", "pack"]
    rows: int
    width: int
    real: int
    starts: tuple[int, ...] = ()


class Batch(dict[str, Any]):
    """A dict of just the records' fields, so that `model(**batch)` works. `batch.tokens` is `batch["tokens"]`.

    Attributes:
        lengths: For each array field, the records' lengths before padding.
        record_ids: Each record's position in its unsliced dataset.
        sources: In a mixture, the number of the source that each record came from.
        skipped: How many records `on_error="skip"` left out of this batch.
    """

    record_ids: torch.Tensor | None = None
    sources: torch.Tensor | None = None
    skipped: int = 0

    def __init__(self, *args: Any, **fields: Any) -> None:
        super().__init__(*args, **fields)
        vars(self).update(lengths={}, _placements={})

    lengths: dict[str, torch.Tensor]
    _placements: dict[str, Placement]

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"the batch has no field {name!r}; its fields are {listed(self)}")

    def __setattr__(self, name: str, value: Any) -> None:
        (self if name in self and name not in vars(self) and not hasattr(Batch, name) else vars(self))[name] = value

    def __copy__(self) -> Self:
        twin = type(self)(self)
        vars(twin).update(vars(self))
        return twin

    def copy(self) -> Self:
        return self.__copy__()

    def mask(self, field: str) -> torch.Tensor:
        """True where there is data: `[B, T]` whatever the batch axis, or `[rows, length]` for packed rows."""
        lengths, placement = self._placed(field)
        if placement.mode == "pack":
            return self.segments(field) > 0
        steps = torch.arange(placement.width, device=lengths.device)
        return steps >= placement.width - lengths[:, None] if placement.mode == "left" else steps < lengths[:, None]

    def offsets(self, field: str) -> torch.Tensor:
        """The B + 1 cumulative lengths: record i is `[offsets[i], offsets[i + 1])` of the data without padding."""
        return torch.nn.functional.pad(self._placed(field)[0].cumsum(0), (1, 0))

    def segments(self, field: str) -> torch.Tensor:
        """For every position, which record of the batch it belongs to, counting from 1. Padding is 0."""
        lengths, placement = self._placed(field)
        numbers = torch.arange(1, len(lengths) + 1, device=lengths.device)
        if placement.mode == "concat":
            return numbers.repeat_interleave(lengths)
        if placement.mode != "pack":
            return self.mask(field) * numbers[:, None]
        starts = torch.tensor(placement.starts, dtype=torch.int64, device=lengths.device)
        steps = lengths.new_zeros(placement.rows * placement.width + 1)
        steps.index_add_(0, starts, numbers).index_add_(0, starts + lengths, -numbers)
        return steps[:-1].cumsum(0).view(placement.rows, placement.width)

    def positions(self, field: str) -> torch.Tensor:
        """Position ids: they count from 0 in every record, and are 0 on padding."""
        segments = self.segments(field)
        real = segments > 0
        before = real.flatten().cumsum(0).view_as(real) - 1
        return (before - self.offsets(field)[segments - 1]) * real

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        device = torch.device(device)
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self.map_tensors(torch.Tensor.pin_memory)

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """A new batch with `function` applied to every tensor, those beside the fields included."""

        def mapped(values: dict[str, Any]) -> dict[str, Any]:
            return {name: function(v) if isinstance(v, torch.Tensor) else v for name, v in values.items()}

        batch = type(self)(mapped(self))
        vars(batch).update(mapped(vars(self)), lengths=mapped(self.lengths))
        return batch

    def _placed(self, field: str) -> tuple[torch.Tensor, Placement]:
        if field not in self._placements:
            raise KeyError(f"{field!r} is not an array field of this batch; those are {listed(self._placements)}")
        return self.lengths[field], self._placements[field]


def _refuse_second_batching(batches: Any, **_: Any) -> NoReturn:
    raise TypeError(
        "a BatchStream already yields batches, and torch's DataLoader is about to batch them again; "
        "use sb.DataLoader(stream), or pass batch_size=None to torch's"
    )


default_collate_fn_map[Batch] = _refuse_second_batching
ForkingPickler.register(Batch, as_bytes_if_small)
