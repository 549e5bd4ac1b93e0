"""The source for any map-style dataset: an object with `__len__` and `__getitem__`."""

import sys
from collections.abc import Mapping
from operator import countOf, length_hint
from typing import Any

import numpy as np

from streambatch.core.arguments import listed
from streambatch.core.columns import ABSENT, Ints, Objects, Table
from streambatch.core.default_device import on_cpu
from streambatch.core.errors import DataError, is_damage
from streambatch.core.paths import fields_of, flatten, paths_of
from streambatch.core.schema import Field
from streambatch.sources.in_memory import InMemory, sample_ids

_MOST_RANKS = 1 << 17


class MapStyleSource(InMemory):
    runs_user_code = True

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        count = _number_of_records(dataset)
        records = self._sample(count)
        self.fields = fields_of(records)
        self._paths = paths_of(self.fields)
        self._are_tuples = list(self._paths.values()) == [(n,) for n in range(len(self.fields))]
        super().__init__(count, self.fields, self._table(records, np.arange(len(records))))

    def _sample(self, count: int) -> list[Any]:
        """A damaged record is passed over here. It is reported, or skipped, when its batch is due."""
        records, errors = [], []
        for ids in sample_ids(count)[:, None]:
            try:
                self._refuse_none(record := self._records(ids), ids)
                records += record
            except DataError as error:
                errors.append(error)
        if not records:
            raise errors[0]
        return records

    def identity(self, sampled: bytes) -> bytes:
        """The contents count only for a list or a tuple, since a user's code may augment records at random."""
        subset = getattr(sys.modules.get("torch.utils.data"), "Subset", ())
        dataset, chosen = self._dataset, b""
        while isinstance(dataset, subset):  # as from `random_split`, whose parts change with its seed
            dataset, chosen = dataset.dataset, chosen + np.asarray(dataset.indices, np.int64).tobytes()
        return chosen + (sampled if type(dataset) in (list, tuple) else b"")

    def read(self, ids: Ints, fields: Mapping[str, Field]) -> Table:
        return self._table(self._records(ids), ids)

    def _records(self, ids: Ints) -> list[Any]:
        # Entering `on_cpu` is slow, so it is skipped unless a torch function mode, such as a default device, is set.
        torch = sys.modules.get("torch")
        if torch is None or not torch.overrides.has_torch_function((None,)):
            return self._from_dataset(ids)
        with on_cpu():
            return self._from_dataset(ids)

    def _from_dataset(self, ids: Ints) -> list[Any]:
        dataset, wanted = self._dataset, ids.tolist()
        unread = iter(wanted)
        in_one_call = callable(getattr(dataset, "__getitems__", None)) and len(wanted) > 1
        try:
            records = dataset.__getitems__(wanted) if in_one_call else [dataset[record_id] for record_id in unread]
        except Exception as error:
            last = wanted[-1 - length_hint(unread)] if not in_one_call else None
            culprit = f"one of the records {listed(wanted, 5)}" if in_one_call else f"record {last}"
            if not is_damage(error):
                error.add_note(f"while reading {culprit} of {self._name}")
                raise
            raise DataError(f"{self._name} failed on {culprit} with {type(error).__name__}: {error}") from error
        if in_one_call and not (isinstance(records, list) and len(records) == len(wanted)):
            return [self._records(np.array([record_id]))[0] for record_id in wanted]  # It gave a finished batch.
        return records

    def _refuse_none(self, records: list[Any], ids: Ints) -> None:
        for record_id, record in zip(ids.tolist(), records, strict=True):
            if record is None:
                raise DataError(f'{self.describe(record_id)} is None; pass on_error="skip" to leave such records out')

    def _table(self, records: list[Any], ids: Ints) -> Table:
        if (table := self._plain_table(records)) is not None:
            return table
        self._refuse_none(records, ids)
        flat = [flatten(record, self._paths)[0] for record in records]
        for record_id, record in zip(ids.tolist(), flat, strict=True):
            if not record.keys() <= self.fields.keys():
                raise ValueError(
                    f"{self.describe(record_id)} has the fields {listed(record)}, but others have only "
                    f"{listed(self.fields)}; return the same fields for all records, with None for a missing value"
                )
        return {name: Objects.of([record.get(name, ABSENT) for record in flat]) for name in self.fields}

    def _plain_table(self, records: list[Any]) -> Table | None:
        """The quick way, for tuples or dicts that have every field and nothing nested."""
        fields, count = self.fields, len(records)
        kind = tuple if self._are_tuples else None if self._paths else dict
        # A record that lacks a field fails below, so if the total is right, none has a field too many.
        if countOf(map(type, records), kind) != count or sum(map(len, records)) != count * len(fields):
            return None
        try:
            if kind is tuple:  # Unlike zip(*records), this makes no object per record for the garbage collector.
                return {name: Objects.of([record[n] for record in records]) for n, name in enumerate(fields)}
            return {name: Objects.of([record[name] for record in records]) for name in fields}
        except LookupError:
            return None

    @property
    def _name(self) -> str:
        return f"the {type(self._dataset).__name__}"

    def describe(self, record_id: int) -> str:
        return f"record {record_id} of {self._name}"


def _number_of_records(dataset: Any) -> int:
    """The length of a dataset that is also iterable, as MDS's and LitData's are, may be just one rank's share.

    Such a dataset is asked for later and later records, to find its real end.
    """
    from torch.utils.data import IterableDataset

    def exists(record_id: int) -> bool:
        try:
            dataset[record_id]
        except (LookupError, ValueError):
            return False
        return True

    stated = len(dataset)
    if not isinstance(dataset, IterableDataset) or not stated:
        return stated
    present, absent = 0, stated
    while exists(absent):
        present, absent = absent, absent * 2
        if absent > stated * _MOST_RANKS:  # Every index works, so it wraps around.
            return stated
    if not present and exists(stated - 1):
        return stated
    while absent - present > 1:
        middle = (present + absent) // 2
        present, absent = (middle, absent) if exists(middle) else (present, middle)
    return absent
