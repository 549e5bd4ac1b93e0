"""What `Collate.causal_lm` returns: it makes the arguments of a causal language model of transformers."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from streambatch.collate.batch import Batch, Placement, placements_of, with_placements
from streambatch.collate.collate import Collate, CollateHints
from streambatch.collate.options import IGNORED_LABEL
from streambatch.collate.values import Prepared
from streambatch.core.arguments import listed, whole_number
from streambatch.core.columns import Ints, Ragged
from streambatch.core.ranges import edges_of

_TOKENS = ("input_ids", "tokens")
_TRAINED_ON = ("assistant_masks", "completion_mask")
"""What chat templates and TRL call the masks that are 1 on the tokens to learn."""
FLASH_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""How transformers tells flash attention where records end. It reads position ids only in a batch of one row."""


class CausalLM(Collate):
    def __init__(self, pad_id: int, **options: Any) -> None:
        if pad_id is None:
            raise TypeError("pad_id is None, as the tokenizer has no padding token; pass its eos_token_id instead")
        super().__init__(**options)
        self.pad_id = whole_number("pad_id", pad_id, least=0)

    def used(self, names: Collection[str]) -> list[str]:
        """The token field comes first."""
        found = {_plain(name): name for name in names}
        tokens = [found[name] for name in _TOKENS if name in found]
        if not tokens:
            raise ValueError(
                f"Collate.causal_lm needs token ids in a field named {' or '.join(map(repr, _TOKENS))}, but the "
                f"records have only {listed(names)}; make them with a transform, or use records.rename(...)"
            )
        others = ("labels", "attention_mask") if "labels" in found else (*_TRAINED_ON, "attention_mask")
        return [tokens[0], *(found[name] for name in others if name in found)]

    def arrange(
        self, columns: Mapping[str, Prepared], batch_slices: list[slice], hints: CollateHints
    ) -> Iterator[Batch]:
        columns = {name: columns[name] for name in self.used(columns)}
        tokens = next(iter(columns))
        lengths = _lengths(tokens, columns[tokens], hints)
        for name, column in columns.items():
            for row in np.flatnonzero(_lengths(name, column, hints) != lengths)[:1].tolist():
                raise ValueError(
                    f"Collate.causal_lm needs an entry of {name!r} for each token, but it and {tokens!r} differ "
                    f"in length in {hints.describe(row)}; mend or drop it with a transform"
                )
        return (self._for_model(batch, tokens) for batch in super().arrange(columns, batch_slices, hints))

    def _for_model(self, batch: Batch, tokens: str) -> Batch:
        placement = placements_of(batch)[tokens]
        if placement.mode == "concat":  # the model takes it as one packed row
            starts = edges_of(np.frombuffer(placement.lengths, np.int64))[:-1].tobytes()
            placement = Placement("pack", 1, placement.total, placement.total, placement.lengths, starts)
        own = {_plain(name): values.reshape(placement.rows, placement.width).long() for name, values in batch.items()}
        made = with_placements({}, {"input_ids": placement}, Batch)
        ids, real, shares_rows = own[_plain(tokens)], made.mask("input_ids"), placement.mode == "pack"

        if "attention_mask" in own:  # a tokenizer may have padded the records already
            if shares_rows and not own["attention_mask"][real].all():
                raise ValueError("records that a tokenizer has padded cannot share rows; tokenize without padding=")
            real &= own["attention_mask"].bool()
        positions = made.positions("input_ids") if shares_rows else (real.cumsum(1) - 1) * real
        # Position 0 is padding or a record's first token, which would be predicted from whatever lies before it.
        ignored = positions == 0
        for name in own.keys() & _TRAINED_ON:
            ignored |= own[name] == 0

        made["input_ids"] = torch.where(real, ids, self.pad_id)
        made["labels"] = own.get("labels", ids).masked_fill(ignored, IGNORED_LABEL)
        if not shares_rows:
            made["attention_mask"] = real.long()
        if placement.mode != "right":
            made["position_ids"] = positions
        if shares_rows:  # With a cache, which is their default, models let the records of a row see each other.
            made["use_cache"] = False
            made.update(_flash_bounds(made.segments("input_ids")))
        return made


def _flash_bounds(segments: torch.Tensor) -> dict[str, Any]:
    """The edges of the records, counted through all rows. Each row's runs of padding count as records too."""
    is_start = segments.diff(prepend=segments.new_full((len(segments), 1), -1)) != 0
    edges = np.append(np.flatnonzero(is_start.numpy()), segments.numel())
    bounds, longest = torch.from_numpy(edges.astype(np.int32)), int(np.diff(edges).max(initial=0))
    return dict(zip(FLASH_BOUNDS, (bounds, bounds, longest, longest), strict=True))


def _plain(name: str) -> str:
    """In a tar, a field's name has an extension."""
    return name.removesuffix(".npy")


def _lengths(name: str, column: Prepared, hints: CollateHints) -> Ints:
    flat = column if isinstance(column, Ragged) and column.shapes.shape[1] == 1 else None
    # Empty lists have no dtype, and a mask may be of any.
    if flat is not None and (flat.dtype.kind in "iu" or not flat.shapes.any() or "mask" in name):
        return flat.shapes[:, 0] + (hints.endings[name].where if name in hints.endings else 0)
    raise ValueError(
        f"Collate.causal_lm needs {name!r} to be a flat list or array of whole numbers, which it is not in "
        f"{hints.describe(0)}; mend it with a transform, and call a tokenizer without return_tensors="
    )
