"""Joins the predictions that ranks have made for batches of any shape, and puts them in the order of the records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from streambatch.collate.batch import Batch
from streambatch.collate.options import IGNORED_LABEL
from streambatch.core.columns import Ints
from streambatch.stream import BatchStream


@dataclass(frozen=True)
class Predictions:
    """`values` has the arguments of an `EvalPrediction`. Each is a tensor, tensors in tuples or dicts, or `None`."""

    ids: Ints
    sources: Ints
    values: dict[str, Any]

    @classmethod
    def of(cls, batch: Batch, values: dict[str, Any]) -> Self:
        assert batch.record_ids is not None
        ids = batch.record_ids.cpu().numpy()
        sources = np.zeros_like(ids) if batch.sources is None else batch.sources.cpu().numpy()
        return cls(ids, sources, values).mapped(lambda tensor: torch.atleast_1d(tensor.detach().cpu()))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        ids, sources = np.concatenate([part.ids for part in parts]), np.concatenate([part.sources for part in parts])
        return cls(ids, sources, tree_map(_padded_and_joined, *(part.values for part in parts)))

    def mapped(self, function: Callable[[torch.Tensor], Any]) -> Self:
        return replace(self, values=tree_map_only(torch.Tensor, function, self.values))

    def odd_rows(self) -> int | None:
        """The rows of a tensor that does not have one for each record, if there is such a tensor."""
        rows = (len(leaf) for leaf in tree_leaves(self.values) if torch.is_tensor(leaf))
        return next((count for count in rows if count != len(self.ids)), None)

    def in_order(self, stream: BatchStream, *, with_gaps: bool) -> Self:
        """In the order of the stream's records. `with_gaps` gives rows of -100 to those that were left out."""
        order = np.lexsort((self.ids, self.sources))
        missing = np.zeros(len(order), bool)
        if stream.records is not None and not why_not_a_row_each(stream):
            wanted = stream.records.subset.ids(np.arange(len(stream.records)))
            order = order[np.searchsorted(self.ids[order], wanted).clip(max=len(order) - 1)]
            missing = self.ids[order] != wanted
            if not with_gaps:
                order, missing = order[~missing], missing[~missing]

        def reordered(tensor: torch.Tensor) -> torch.Tensor:
            if len(tensor) != len(self.ids):
                return tensor
            tensor = tensor[torch.from_numpy(order)]
            if missing.any():
                tensor[torch.from_numpy(missing)] = IGNORED_LABEL
            return tensor

        return replace(self.mapped(reordered), ids=self.ids[order], sources=self.sources[order])


def why_not_a_row_each(stream: BatchStream) -> str | None:
    """If a pass may not have each record whole and at most once: the cause, and the remedy."""
    planner = stream.pipeline.planner
    if stream.records is None:
        return "a mixture may repeat records; predict each of its sources by itself"
    if planner.timeline.steps:
        return "steps= may repeat records; leave it out"
    if planner.settings.splits:
        return "its Pack splits records; use sb.TokenBudget, or a Pack that keeps them whole"
    return None


def unpacked(values: Any, batch: Batch, field: str) -> Any:
    """Give each record a padded row of its own, in the tensors that have an entry for each position of shared rows."""
    real, lengths = batch.segments(field).flatten() > 0, batch.lengths[field].tolist()

    def by_record(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim < 2 or tensor.shape[:2].numel() != len(real):
            return tensor
        records = tensor.flatten(0, 1)[real.to(tensor.device)].split(lengths)
        return pad_sequence(list(records), batch_first=True, padding_value=IGNORED_LABEL)

    return tree_map_only(torch.Tensor, by_record, values)


def _padded_and_joined(*tensors: Any) -> Any:
    """Pad with -100, as the stock trainer does."""
    if not torch.is_tensor(tensors[0]):
        return tensors[0]
    widest = np.max([tensor.shape for tensor in tensors], axis=0)[1:].tolist()
    joined = tensors[0].new_empty([sum(map(len, tensors)), *widest])
    for rows, tensor in zip(joined.split([len(tensor) for tensor in tensors]), tensors, strict=True):
        if rows.shape != tensor.shape:
            rows.fill_(IGNORED_LABEL)
        rows[tuple(map(slice, tensor.shape))] = tensor
    return joined
