"""The source for an Arrow table, such as the memory-mapped one inside a Hugging Face `Dataset`."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streambatch.core.columns import Ints, Table, take
from streambatch.core.ranges import changes, edges_of
from streambatch.core.schema import Field
from streambatch.formats.arrow_tables import fields_of, to_table
from streambatch.plan.draw import stable_order
from streambatch.sources.in_memory import InMemory


class ArrowSource(InMemory):
    """`holder` is a pyarrow table or a `datasets.Dataset`. A mapped `Dataset` is pickled as the names of its files."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        features = {} if isinstance(holder, pa.Table) else holder.features
        self._media = {name: feature for name, feature in features.items() if getattr(feature, "decode", False)}
        self._unpack()
        super().__init__(len(holder), fields_of(self._table))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_table", "_chunks", "_rows")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._unpack()

    def _unpack(self) -> None:
        holder = self._holder
        self._table, self._rows = holder, None
        if not isinstance(holder, pa.Table):
            self._table = holder.data.table.select(holder.format["columns"])
            # After select, filter or shuffle, a Dataset still has the whole table, and a list of its rows beside it.
            self._rows = None if holder._indices is None else holder._indices.column(0).to_numpy().astype(np.int64)
        self._chunks = self._table.to_batches()
        self._edges = edges_of(np.array([len(chunk) for chunk in self._chunks], np.int64))

    def read(self, ids: Ints, fields: Mapping[str, Field]) -> Table:
        # Rows are taken chunk by chunk, because pyarrow's take on a table first copies all its chunks into one.
        rows = ids if self._rows is None else self._rows[ids]
        order = stable_order(rows)
        chunks = np.searchsorted(self._edges, rows[order], "right") - 1
        within = rows[order] - self._edges[chunks]
        columns = list(dict.fromkeys(str(field.path[0]) if field.path else name for name, field in fields.items()))
        taken = []
        for start, stop in pairwise(changes(chunks).tolist()):
            chunk = self._chunks[chunks.item(start)]
            chunk = chunk if len(columns) == chunk.num_columns else chunk.select(columns)
            taken.append(chunk.slice(within.item(start), 1) if stop == start + 1 else chunk.take(within[start:stop]))
        return take(to_table(self._with_files(pa.Table.from_batches(taken)), fields), stable_order(order))

    def _with_files(self, table: pa.Table) -> pa.Table:
        """A `Dataset` that was made from a folder has only the paths of its images and audio, and can fetch them."""
        for name, feature in self._media.items():
            if name in table.column_names and pc.struct_field(table[name], "bytes").null_count:
                embedded = feature.embed_storage(table[name].combine_chunks())
                table = table.set_column(table.column_names.index(name), name, embedded)
        return table
