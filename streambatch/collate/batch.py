"""`Batch` and `TupleBatch`: the fields of some records, which also know where each record's data lies."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from copy import copy
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, NoReturn, Self, TypeAlias, TypeVar

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from streambatch.collate.handover import reduce_for_queue
from streambatch.core.arguments import listed
from streambatch.core.columns import Ints
from streambatch.core.paths import Paths, nest

Numbers: TypeAlias = bytes
"""The bytes of an int64 array. A tensor, and even a list, is slow to make, send and free for every small batch."""

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})


def each_slice(numbers: Ints, batch_slices: Iterable[slice]) -> Iterator[Numbers]:
    return map(np.ndarray.tobytes, map(numbers.__getitem__, batch_slices))


class Placement(NamedTuple):
    """How a field's records, of these `lengths` that add up to `total`, lie in `rows` x `width` positions.

    For packed rows, `starts` gives each record's first position, counted through all the rows.
    """

    mode: Literal["right", "left", "concat", "pack"]
    rows: int
    width: int
    total: int = 0
    lengths: Numbers = b""
    starts: Numbers = b""

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, tuple(self)


class _Lengths(dict[str, torch.Tensor]):
    """The fields of tuples are named "0", "1" and so on, and can be asked for by position too."""

    def __missing__(self, name: str | int) -> torch.Tensor:
        if str(name) not in self:
            raise KeyError(f"{name!r} has no lengths in this batch; those that have are {listed(self)}")
        return self[str(name)]


class BatchBase:
    """What a batch knows besides its fields. Methods take a nested field's dotted name, and a tuple's position."""

    skipped: int = 0
    """How many records `on_error="skip"` left out of this batch."""

    # These become tensors only when they are asked for, since most loops never use them.
    _placements: Mapping[str, Placement] = MappingProxyType({})
    _other_lengths: Mapping[str, list[float]] = MappingProxyType({})
    _record_ids: Numbers | None = None
    _sources: Numbers | None = None
    _source_names: Sequence[str] = ()

    @cached_property
    def lengths(self) -> dict[str, torch.Tensor]:
        """The records' lengths before padding, for each array field and the `length` field. They stay on the CPU."""
        others = {name: torch.from_numpy(np.array(lengths)) for name, lengths in self._other_lengths.items()}
        return _Lengths(others | {name: _tensor(placement.lengths) for name, placement in self._placements.items()})

    @cached_property
    def record_ids(self) -> torch.Tensor | None:
        """Each record's position in its unsliced dataset."""
        return None if self._record_ids is None else _tensor(self._record_ids)

    @cached_property
    def sources(self) -> torch.Tensor | None:
        """In a mixture, the number of the source that each record came from."""
        return None if self._sources is None else _tensor(self._sources)

    @property
    def source_names(self) -> list[str] | None:
        """In a mixture of named sources, the name of the one that each record came from."""
        if self._sources is None or not self._source_names:
            return None
        return [self._source_names[source] for source in _tensor(self._sources).tolist()]

    def __reduce__(self) -> tuple[Any, ...]:
        return assembled, (self._plain(), vars(self), type(self))

    def _plain(self) -> Any:
        """The fields alone, as a plain dict or tuple."""
        raise NotImplementedError

    def mask(self, field: str | int) -> torch.Tensor:
        """True where there is data: `[B, T]` whatever the batch axis, or `[rows, length]` for packed rows."""
        lengths, placement = self._placed(field)
        if placement.mode == "pack":
            return self.segments(field) > 0
        steps = torch.arange(placement.width, device=lengths.device)
        return steps >= placement.width - lengths[:, None] if placement.mode == "left" else steps < lengths[:, None]

    def offsets(self, field: str | int) -> torch.Tensor:
        """The B + 1 cumulative lengths: record i is `[offsets[i], offsets[i + 1])` of the data without padding."""
        return torch.nn.functional.pad(self._placed(field)[0].cumsum(0), (1, 0))

    def segments(self, field: str | int) -> torch.Tensor:
        """For every position, which record of the batch it belongs to, counting from 1. Padding is 0."""
        lengths, placement = self._placed(field)
        numbers = torch.arange(1, len(lengths) + 1, device=lengths.device)
        if placement.mode == "concat":
            return numbers.repeat_interleave(lengths)
        if placement.mode != "pack":
            return self.mask(field) * numbers[:, None]
        starts = _tensor(placement.starts).to(lengths.device)
        steps = lengths.new_zeros(placement.rows * placement.width + 1)
        steps.index_add_(0, starts, numbers).index_add_(0, starts + lengths, -numbers)
        return steps[:-1].cumsum(0).view(placement.rows, placement.width)

    def positions(self, field: str | int) -> torch.Tensor:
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
        """A new batch with `function` applied to every tensor, `record_ids` and `sources` too, but not `lengths`."""
        attributes = {**vars(self), **_mapped(function, {"record_ids": self.record_ids, "sources": self.sources})}
        return assembled(_mapped(function, self._plain()), attributes, type(self))

    def _placed(self, field: str | int) -> tuple[torch.Tensor, Placement]:
        if (name := str(field)) not in self._placements:
            raise KeyError(f"{field!r} is not an array field of this batch; those are {listed(self._placements)}")
        device = next((tensor.device for tensor in _tensors_in(self._plain())), "cpu")
        return self.lengths[name].to(device, non_blocking=True), self._placements[name]


class Batch(BatchBase, dict[str, Any]):
    """A dict of just the records' fields, so that `model(**batch)` works. `batch.tokens` is `batch["tokens"]`."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"the batch has no field {name!r}; its fields are {listed(self)}")

    def __setattr__(self, name: str, value: Any) -> None:
        is_attribute = hasattr(type(self), name) or (name.startswith("_") and name not in self)
        (vars(self) if is_attribute else self)[name] = value

    def copy(self) -> Self:
        return assembled(self, vars(self), type(self))

    __copy__ = copy

    def _plain(self) -> dict[str, Any]:
        return dict(self)


class TupleBatch(BatchBase, tuple[Any, ...]):
    """The batch of records that are tuples, so that `for X, y in loader` works."""

    def _plain(self) -> tuple[Any, ...]:
        return tuple(self)


B = TypeVar("B", bound=BatchBase)


def assembled(fields: Any, attributes: Mapping[str, Any], kind: Callable[[Any], B]) -> B:
    batch = kind(fields)
    vars(batch).update(attributes)
    return batch


def placements_of(batch: BatchBase) -> Mapping[str, Placement]:
    """How each array field's records lie. It is no attribute, because that would hide a field of the same name."""
    return batch._placements


def with_placements(fields: Any, placements: Mapping[str, Placement], kind: Callable[[Any], B]) -> B:
    batch = kind(fields)
    vars(batch)["_placements"] = placements
    return batch


def set_origin(batch: BatchBase, ids: Numbers, skipped: int, sources: Numbers | None, names: Sequence[str]) -> None:
    """Tell a batch which records it has. Only a mixture's batches have `sources`, which `names` may name."""
    attributes = vars(batch)
    attributes["_record_ids"], attributes["skipped"] = ids, skipped
    if sources is not None:
        attributes["_sources"], attributes["_source_names"] = sources, names


def set_lengths(batch: BatchBase, name: str, lengths: list[float]) -> None:
    """Give a batch the lengths of a field that is not an array."""
    vars(batch)["_other_lengths"] = {**batch._other_lengths, name: lengths}
    vars(batch).pop("lengths", None)


def nested(batch: Batch, paths: Paths) -> Any:
    """Give a flat batch the form that its records have: nested dicts, a tuple or a bare tensor."""
    if not paths:
        return batch
    if [paths.get(name) for name in batch] == [(position,) for position in range(len(batch))]:  # the usual tuple
        return assembled(batch.values(), vars(batch), TupleBatch)
    if len(batch) > len(paths) and any(not path or isinstance(path[0], int) for path in paths.values()):
        raise ValueError(
            f"records that are not dicts have no room for {listed(batch.keys() - paths.keys())}; "
            "name their fields with Records(names=[...]), or have the transform return a dict"
        )
    fields = nest(batch, paths)
    if isinstance(fields, dict | tuple):
        return assembled(fields, vars(batch), Batch if isinstance(fields, dict) else TupleBatch)
    return fields


def _mapped(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, BatchBase):
        return value.map_tensors(function)
    if next(_tensors_in(value), None) is None:
        return value
    kind: Any = type(value)
    if isinstance(value, Mapping):
        mapped = {name: _mapped(function, inner) for name, inner in value.items()}
        if not isinstance(value, MutableMapping):
            return mapped
        value = copy(value)  # which keeps its class and attributes
        value.update(mapped)
        return value
    parts = [_mapped(function, inner) for inner in value]
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        if not _PLAIN.issuperset(map(type, parts)):  # long lists of text or numbers are passed over quickly
            for part in parts:
                yield from _tensors_in(part)


def _tensor(numbers: Numbers) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(numbers, np.int64).copy())


BATCHED_AGAIN = (
    "a BatchStream already yields batches, and torch's DataLoader is about to batch them again; "
    "use sb.DataLoader(stream), or pass batch_size=None to torch's"
)


def _refuse_second_batching(batches: Any, **_: Any) -> NoReturn:
    raise TypeError(BATCHED_AGAIN)


for _kind in (Batch, TupleBatch):
    default_collate_fn_map[_kind] = _refuse_second_batching
    ForkingPickler.register(_kind, reduce_for_queue)
