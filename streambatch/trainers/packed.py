"""Keeps the records that share a row from seeing each other in a model of transformers, or refuses the model.

Such models tell records apart by position ids that restart, but only without an attention mask and without a cache.
Some never do, so the model is tried once on a small row.
"""

import inspect
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.trainer_utils import unwrap_peft_model

from streambatch.collate.batch import Batch, BatchBase, assembled, placements_of
from streambatch.collate.causal_lm import FLASH_BOUNDS
from streambatch.collate.options import IGNORED_LABEL
from streambatch.stream import BatchStream

_PAD_INSTEAD = "pad the records instead, with sb.TokenBudget and sb.Collate.causal_lm(pad_id)"


def shares_rows(batch: Any, field: str) -> bool:
    """Whether `Collate` has packed or concatenated this field."""
    placement = placements_of(batch).get(field) if isinstance(batch, BatchBase) else None
    return placement is not None and placement.mode in ("pack", "concat")


def is_packed(stream: BatchStream) -> bool:
    """Whether the stream's plan has records share rows, at any step."""
    planner = stream.pipeline.planner
    packs = any(recipe.settings.size.packed_shape for recipe in planner.timeline.recipes)
    return packs or any(field.concat for field in planner.settings.length_fields)


class PackedRows:
    """For one trainer's model. All ranks must use it at the same steps, because it may run the model."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._model = unwrap_peft_model(trainer.accelerator.unwrap_model(trainer.model))  # type: ignore[no-untyped-call]
        self._parameters = inspect.signature(self._model.forward).parameters
        self._is_stock = isinstance(self._model, transformers.PreTrainedModel)
        self._is_tried = False
        self.field: str = getattr(self._model, "main_input_name", "input_ids")

    def kept_apart(self, batch: Any, stream: BatchStream, model: Any) -> Any:
        """The inputs for a batch of the stream, which stays as it is if its records have rows of their own."""
        if self.field not in batch or getattr(batch.get("attention_mask"), "ndim", 0) > 2:  # the user's own mask
            return batch
        if shares_rows(batch, self.field):
            if self._model_gets_boundaries(batch):
                return batch
            positions = batch.positions(self.field)
        elif self._has_own_positions(batch, stream):
            positions = batch["position_ids"]
        else:
            return batch
        inputs = self._with_positions(batch, positions)
        if not self._is_tried:
            self._check_model(model, with_labels="labels" in inputs and not self._is_stock)
            self._is_tried = True
        return inputs

    def _model_gets_boundaries(self, batch: Batch) -> bool:
        """A model that takes `segments` or `offsets` under some name was written for shared rows."""
        known = [batch[name] for name in batch if name in self._parameters and name != "attention_mask"]
        given = [value.long() for value in known if torch.is_tensor(value)]
        own = [batch.segments(self.field), batch.offsets(self.field)]
        return "position_ids" not in self._parameters and any(torch.equal(a, b) for a in given for b in own)

    def _has_own_positions(self, batch: Any, stream: BatchStream) -> bool:
        """Whether a user's collate function has joined the records."""
        if stream.pipeline.assembler.maker.function is None or not self._is_stock:
            return False
        if is_packed(stream) and "position_ids" not in batch:
            raise ValueError(
                "this stream packs records, but its collate function gives no position_ids, so the records of a row "
                "would attend to each other; use collate=sb.Collate.causal_lm(pad_id)"
            )
        is_joined = is_packed(stream) or (self._trainer._loss_shifts_labels and "attention_mask" not in batch)
        return is_joined and "position_ids" in batch

    def _with_positions(self, batch: Any, positions: torch.Tensor) -> Batch:
        inputs = assembled(batch, vars(batch), Batch) if isinstance(batch, Batch) else Batch(batch)
        inputs.pop("attention_mask", None)
        if shares_rows(batch, self.field) and inputs.keys() >= set(FLASH_BOUNDS):
            # The trial shows that position ids suffice, and unlike these bounds they can be split among devices.
            for name in FLASH_BOUNDS:
                del inputs[name]
        inputs["position_ids"] = positions
        if self._is_stock:
            inputs["use_cache"] = False
        shape = inputs[self.field].shape
        if self._trainer._loss_shifts_labels and "labels" in inputs:  # or a record would predict the next one's start
            inputs["labels"] = inputs["labels"].masked_fill(positions == 0, IGNORED_LABEL)
        if len(shape) == 1 or self._needs_one_row:
            alike = [name for name, value in inputs.items() if getattr(value, "shape", None) == shape]
            inputs.update({name: inputs[name].reshape(1, shape.numel()) for name in alike})
        return inputs

    @property
    def _needs_one_row(self) -> bool:
        """Flash attention looks at position ids only in a batch of one row."""
        return self._is_stock and "flash" in (self._model.config._attn_implementation or "")

    def _check_model(self, model: Any, with_labels: bool) -> None:
        name = type(self._model).__name__
        if self._trainer.get_cp_size() > 1:
            raise ValueError(f"context parallelism lets the records of a packed row see each other; {_PAD_INSTEAD}")
        takes_any = not self._is_stock and any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        if "position_ids" not in self._parameters and not takes_any:
            raise ValueError(
                f"{name} takes no position_ids, so it cannot tell apart the records that share a row; {_PAD_INSTEAD}"
            )
        was_training = model.training
        model.eval()
        try:
            before, after = (self._outputs(model, first, with_labels) for first in (0, 1))
        finally:
            model.train(was_training)
        args = self._trainer.args
        is_exact = not (args.bf16 or args.fp16 or args.device.type != "cpu")
        for old, new in zip(before, after, strict=True):
            # Rounding can differ a little where tokens are regrouped, as among experts.
            rounding = 1e-5 if is_exact and old.element_size() >= 4 else 2e-2
            change = (old.float() - new.float()).abs()
            if change[:, 3:].max() > rounding * change[:, :3].max():
                raise ValueError(
                    f"{name} lets the records of a packed row see each other in spite of position_ids: changing one "
                    f"record of a trial row changed its outputs for the next; {_PAD_INSTEAD}"
                )

    def _outputs(self, model: Any, first: int, with_labels: bool) -> list[torch.Tensor]:
        """The outputs for each token of rows with two records of three tokens. The first record repeats `first`."""
        rows, device = 1 if self._needs_one_row else 2, self._trainer.args.device
        ids = torch.tensor([[first, first, first, 1, 0, 1]] * rows, device=device)
        inputs: dict[str, Any] = {self.field: ids, "position_ids": torch.arange(3, device=device).repeat(rows, 2)}
        if with_labels:
            inputs["labels"] = ids
        if self._is_stock or "use_cache" in self._parameters or self._trainer.model_accepts_loss_kwargs:
            inputs["use_cache"] = False
        with torch.no_grad():
            outputs = model(**inputs)
        return [leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.shape[:2] == ids.shape]
