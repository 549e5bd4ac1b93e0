"""Which source reads a Python object that a user gives in the place of a path."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streambatch.core.arguments import listed, suggestion
from streambatch.core.values import is_array
from streambatch.sources.arrays import ArraySource, column_of_series, columns_of_frame
from streambatch.sources.base import Source
from streambatch.sources.map_style import MapStyleSource

_TABLE_FORMATS = (None, "arrow", "pandas", "polars")
"""The formats of a Hugging Face dataset that leave its values as they are stored."""


def is_path(what: Any) -> bool:
    """Whether this is a path, a URL or a pattern, or several of them, rather than a dataset."""
    if isinstance(what, str | bytes | os.PathLike | set | frozenset):
        return True
    if isinstance(what, list | tuple | np.ndarray) or _is(what, "pandas", "Series", "Index"):
        return bool(getattr(what, "ndim", 1)) and all(isinstance(item, str | os.PathLike) for item in what)
    is_dataset = isinstance(what, Source) or hasattr(what, "__getitem__") or _is(what, "datasets", "IterableDataset")
    return not is_dataset


def source_of_object(what: Any, split: str | None) -> Source:
    if _is(what, "datasets", "DatasetDict"):
        if split not in what:
            problem = "give one" if split is None else f"{split!r} is none of them{suggestion(split, what)}; give one"
            raise ValueError(f"this DatasetDict has the splits {listed(what)}; {problem} with split=")
        what = what[split]
    elif split is not None:
        raise ValueError(f"split={split!r} picks from a folder or a DatasetDict, and this is a {type(what).__name__}")
    if isinstance(what, Source):
        return what
    if _is(what, "pyarrow", "Table", "RecordBatch") or _is_plain_hugging_face_dataset(what):
        from streambatch.sources.arrow_table import ArrowSource  # Reading tars never waits for pyarrow.

        return ArrowSource(sys.modules["pyarrow"].table(what) if _is(what, "pyarrow", "RecordBatch") else what)
    if _is(what, "polars", "DataFrame"):
        return source_of_object(what.to_arrow(), None)
    if (arrays := _arrays_in(what)) is not None:
        return ArraySource(*arrays)
    return MapStyleSource(_checked_map_style(what))


def _is(what: Any, module: str, *classes: str) -> bool:
    """An object cannot be of a class whose module nobody has imported, so nothing is imported here."""
    return module in sys.modules and isinstance(what, tuple(getattr(sys.modules[module], name) for name in classes))


def _is_exactly(what: Any, name: str) -> bool:
    """Whether it reads records as torch's class of this name does, and not in a way of its own."""
    torchs = getattr(sys.modules.get("torch.utils.data"), name, None)
    return torchs is not None and isinstance(what, torchs) and type(what).__getitem__ is torchs.__getitem__


def _is_plain_hugging_face_dataset(what: Any) -> bool:
    """With a format, a transform or a decoder of its own, its records are not what its Arrow columns hold."""
    if not _is(what, "datasets", "Dataset") or type(what).__module__ != "datasets.arrow_dataset":
        return False
    decoded = [name for name, needs_it in what.features._column_requires_decoding.items() if needs_it]
    decodes = not all(_holds_media_files(what, name) for name in decoded)
    return what.format["type"] in _TABLE_FORMATS and not what.format["output_all_columns"] and not decodes


def _holds_media_files(dataset: Any, name: str) -> bool:
    """Whether a column has images or audio that we decode as `datasets` would: with no conversion set."""
    feature = dataset.features[name]
    converts = any(getattr(feature, option, None) for option in ("mode", "sampling_rate", "num_channels"))
    return type(feature).__name__ in ("Image", "Audio") and not converts


def _arrays_in(what: Any) -> tuple[Any, Any] | None:
    """The arguments of an `ArraySource`, if the object is arrays with a row for each record."""
    if _is_exactly(what, "TensorDataset") and all(tensor.is_cpu for tensor in what.tensors):
        return tuple(what.tensors), None
    if (
        _is_exactly(what, "Subset")
        and _is_exactly(what.dataset, "TensorDataset")
        and (inner := _arrays_in(what.dataset))
    ):
        return inner[0], np.arange(len(what.dataset))[np.asarray(what.indices, np.int64)]
    if _is(what, "pandas", "DataFrame"):
        return columns_of_frame(what), None
    if _is(what, "pandas", "Series"):
        return column_of_series(what), None
    if is_array(what):
        names = getattr(what.dtype, "names", None)
        return {name: what[name] for name in names} if names else what, None
    if isinstance(what, tuple) and all(map(is_array, what)):
        raise TypeError(
            "a tuple of arrays could be records or columns; pass a list of records, or the columns in a dict or a "
            "TensorDataset"
        )
    if isinstance(what, Mapping) and all(isinstance(name, str) for name in what):
        return {name: _column(name, column) for name, column in what.items()}, None
    return None


def _column(name: str, column: Any) -> Any:
    if _is(column, "pandas", "Series"):
        return column_of_series(column)
    if isinstance(column, Mapping):
        return {key: _column(key, inner) for key, inner in column.items()}
    if isinstance(column, Sequence) and not isinstance(column, list | str | bytes):
        return list(column)
    if not (is_array(column) or isinstance(column, list)):
        raise TypeError(
            f"a dict is taken for columns, but {name!r} is a {type(column).__name__} and not an array or a list; "
            "to read several datasets, give a list of paths or use mix"
        )
    return column


def _checked_map_style(what: Any) -> Any:
    # Every torch Dataset inherits a __getitem__ that only raises, and that of Hugging Face's iterable gives columns.
    inherited = getattr(getattr(sys.modules.get("torch.utils.data"), "Dataset", None), "__getitem__", None)
    if not hasattr(what, "__len__") or getattr(type(what), "__getitem__", inherited) is inherited:
        raise TypeError(
            f"a {type(what).__name__} can only be iterated, and exact epochs need to reach any record; name its files "
            "instead, or store its records once with `with ShardWriter(folder) as writer: writer.write_all(dataset)`"
        )
    if isinstance(what, list | tuple) and any(isinstance(item, str | os.PathLike) for item in what):
        raise TypeError("the source is a list of both paths and other things; give either paths or records")
    if isinstance(what, list | tuple) and type(what[0]).__name__ in ("Records", "Dataset", "DataFrame", "Table"):
        raise TypeError("the source is a list of datasets; combine them with mix([...])")
    return what
