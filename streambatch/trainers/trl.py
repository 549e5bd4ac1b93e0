"""TRL's `SFTTrainer` and `DPOTrainer`, taking streams as their datasets."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from streambatch.collate.batch import Batch, placements_of
from streambatch.collate.options import IGNORED_LABEL
from streambatch.core.arguments import import_extra, listed
from streambatch.stream import BatchStream

trl: Any = import_extra("trl", "trl", "streambatch.trainers.trl")
datasets = import_extra("datasets", "trl", "streambatch.trainers.trl")

# This comes last, so that the error for a missing library names the extra for TRL.
from streambatch.trainers.transformers import StandIn, Trainer, has_no_records  # noqa: E402

_PAIR = ("prompt_ids", "chosen_ids", "rejected_ids")
_CHAT = "transform=streambatch.trainers.chat.Chat(tokenizer)"
_THE_STREAMS_JOB = {
    "packing": "drop it, and make the stream's batch size an sb.Pack",
    "eval_packing": "drop it, and make the evaluation stream's batch size an sb.Pack",
    "padding_free": 'drop it, and use collate=sb.Collate.causal_lm(pad_id, mode="concat")',
    "pad_to_multiple_of": "drop it, and use collate=sb.Collate.causal_lm(pad_id, pad_to_multiple=...)",
    "max_length": "drop it, and cut records in the stream's transform, as Chat(tokenizer, max_length=...) does",
    "truncation_mode": "drop it, and cut records in the stream's transform",
    "assistant_only_loss": f"drop it: with {_CHAT}, only the assistant's answers have labels",
    "completion_only_loss": "drop it, and have the stream's transform give a completion_mask or labels",
    "dataset_text_field": "drop it, and tokenize that field in the stream's transform",
    "formatting_func": "drop it, and format and tokenize in the stream's transform",
    "chat_template_path": "drop it, and set tokenizer.chat_template before making the stream",
    "data_collator": "pass it to the BatchStream as collate=",
}
"""The options by which `SFTTrainer` prepares a dataset, each with what replaces it."""


class _TakesStreams(Trainer):
    """TRL prepares only the datasets of `datasets`. A stream comes prepared, so TRL is kept from touching it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        stock = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("trl."))
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        self._placeholder = datasets.Dataset.from_dict({"input_ids": [[0]]})
        stream = given.get("train_dataset")
        if isinstance(stream, BatchStream):
            self._refuse_unused_options(given)
            given["train_dataset"] = self._placeholder
        super().__init__(**given)
        if isinstance(stream, BatchStream):
            self.train_dataset = stream

    def _refuse_unused_options(self, given: Mapping[str, Any]) -> None:
        """`given` has the constructor's arguments by name."""

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is self._placeholder or isinstance(dataset, BatchStream):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)  # type: ignore[misc]

    def _needs_checked_batches(self, stream: BatchStream) -> bool:
        return True


class SFTTrainer(_TakesStreams, trl.SFTTrainer):  # type: ignore[misc]
    """Its streams give token ids and are collated by `Collate.causal_lm`. See `Chat` for conversations."""

    def _refuse_unused_options(self, given: Mapping[str, Any]) -> None:
        defaults = {field.name: field.default for field in dataclasses.fields(trl.SFTConfig)}
        for name, remedy in _THE_STREAMS_JOB.items():
            value = getattr(given.get("args"), name, given.get(name))
            if value not in (None, False, defaults.get(name)):
                raise ValueError(f"{name}={value!r} would do nothing, as TRL does not prepare a stream; {remedy}")

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        others = {name: dataset for name, dataset in datasets.items() if not isinstance(dataset, BatchStream)}
        super()._reject_skip_prepare_without_labels(others, *args)

    def model_inputs(self, batch: Any, stream: BatchStream, model: Any) -> Any:
        inputs = super().model_inputs(batch, stream, model)
        if not ({"input_ids", "labels"} <= inputs.keys() and inputs.keys() & {"attention_mask", "position_ids"}):
            raise ValueError(
                "SFTTrainer needs input_ids, labels, and an attention_mask or position_ids, but the stream's batches "
                f"have {listed(batch)}; give it collate=sb.Collate.causal_lm(pad_id), and for conversations {_CHAT}"
            )
        return inputs

    def stand_in(self, inputs: Any) -> StandIn:
        """Without labels, it leaves TRL's accuracy and entropy alone."""
        stand_in = super().stand_in(inputs)
        stand_in["labels"].fill_(IGNORED_LABEL)
        return stand_in


class DPOTrainer(_TakesStreams, trl.DPOTrainer):  # type: ignore[misc]
    """Its streams give `prompt_ids`, `chosen_ids` and `rejected_ids`, as `Preference` makes them.

    Every pair counts equally in an update, however many share its batch.
    """

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is self._placeholder or isinstance(dataset, BatchStream):
            raise ValueError(
                "precompute_ref_log_probs adds columns to a dataset, which a stream cannot take; drop it, and the "
                "reference model runs at each step"
            )
        return super()._precompute_ref_logps(dataset, *args, **kwargs)

    def model_inputs(self, batch: Any, stream: BatchStream, model: Any) -> Any:
        """TRL's collator joins each prompt to its two answers, so its options hold."""
        if "completion_mask" in batch:  # that collator was the stream's own
            return batch
        if not (isinstance(batch, Batch) and all(name in placements_of(batch) for name in _PAIR)):
            raise ValueError(
                f"DPOTrainer needs arrays named {listed(_PAIR)}, but the stream's batches have {listed(batch)}; give "
                "the stream transform=streambatch.trainers.chat.Preference(tokenizer), and no collate="
            )
        if not len(batch.lengths["prompt_ids"]):
            nothing = torch.zeros(0, 2, dtype=torch.int64)
            return dict.fromkeys(("input_ids", "attention_mask", "completion_mask"), nothing)
        batch = batch.to("cpu")
        columns = [map(torch.Tensor.tolist, _each_record(batch, name)) for name in _PAIR]
        return self.data_collator([dict(zip(_PAIR, pair, strict=True)) for pair in zip(*columns, strict=True)])

    def stand_in(self, inputs: Any) -> StandIn:
        return StandIn((name, torch.cat([row, row])) for name, row in super().stand_in(inputs).items())

    def items_in(self, inputs: Any) -> int:
        return 0 if has_no_records(inputs) else len(inputs["input_ids"]) // 2

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The pairs of an average batch of this update."""
        if self._loader is None or self._evaluates_stream or not batch_samples:
            return None
        pairs = torch.tensor(sum(map(self.items_in, batch_samples)), device=device)
        return self.accelerator.gather(pairs).sum().clamp(min=1) / (self.args.world_size * len(batch_samples))

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None, **kwargs: Any
    ) -> Any:
        accelerator, pairs = self.accelerator, self.items_in(inputs)
        gather = accelerator.gather
        counts = gather(torch.tensor(pairs, device=accelerator.device)).reshape(-1).tolist()
        accelerator.gather = partial(_gather_unequal, gather, counts)
        try:
            result = super().compute_loss(model, inputs, return_outputs, None, **kwargs)
        finally:
            del accelerator.gather
        return result if num_items_in_batch is None else result * pairs / num_items_in_batch


def _each_record(batch: Batch, name: str) -> tuple[torch.Tensor, ...]:
    values = batch[name] if placements_of(batch)[name].mode == "concat" else batch[name][batch.mask(name)]
    return tuple(values.split(batch.lengths[name].tolist()))


def _gather_unequal(gather: Callable[[Any], Any], counts: list[int], tensor: torch.Tensor) -> Any:
    """For its logs, TRL gathers a value for each pair, as if all ranks had equally many."""
    if tensor.ndim != 1 or not any(counts):
        return gather(tensor)
    most = max(counts)
    rows = gather(pad(tensor.detach(), (0, most - len(tensor)))).view(-1, most)
    return torch.cat([row[:count] for row, count in zip(rows, counts, strict=True)])
