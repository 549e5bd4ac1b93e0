"""How our `Trainer` evaluates streams. The stock loop gathers only batches of equal size from the ranks."""

import math
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from streambatch.collate.batch import Batch
from streambatch.loader import DataLoader
from streambatch.run.assemble import Assembler
from streambatch.run.progress import Progress
from streambatch.schedule import scheduled
from streambatch.stream import BatchStream
from streambatch.trainers.packed import shares_rows
from streambatch.trainers.predictions import Predictions, unpacked, why_not_a_row_each


@dataclass(frozen=True)
class _AsBatch:
    """A user's collate function whose dict becomes a `Batch`, so that the stream tells it which records it has."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Batch:
        made = self.function(*args, **kwargs)
        return made if isinstance(made, Batch) else Batch(made)


def _giving_batches(assembler: Assembler) -> Assembler:
    if (function := assembler.maker.function) is not None:
        assembler = copy(assembler)
        assembler.maker = copy(assembler.maker)
        assembler.maker.function = _AsBatch(function)
    return assembler


def for_evaluation(stream: BatchStream) -> BatchStream:
    """A copy that starts afresh. So all evaluations read the same batches, and none moves a training stream."""
    stream = copy(stream)
    stream.pipeline = replace(stream.pipeline, assemblers=scheduled(stream.pipeline.assemblers, _giving_batches))
    stream.progress = Progress(stream.pipeline, stream.progress.ranks)
    return stream


def first_batch(stream: BatchStream) -> Any:
    """The first batch of the first process, for all of them. Others may have none, under `even_steps=False`."""
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    shared = [next(iter(DataLoader(for_evaluation(stream))), None) if is_first else None]
    if dist.is_initialized():
        dist.broadcast_object_list(shared)
    return shared[0]


def gathered(value: Any) -> list[Any]:
    """Every process's value."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Evaluation:
    """One pass over a stream, whose results depend neither on the ranks nor on how records are batched."""

    def __init__(self, trainer: Any, loader: DataLoader, loss_only: bool, is_prediction: bool) -> None:
        self._trainer, self._loader, self._stream = trainer, loader, loader.dataset
        self._loss_only, self._is_prediction = loss_only, is_prediction and not loss_only
        if self._is_prediction and (problem := why_not_a_row_each(self._stream)):
            raise ValueError(f"predict gives a row for each record of the stream, but {problem}")
        rank, _ = self._stream.progress.ranks.get()
        ranks, steps = zip(*gathered((rank, len(loader))), strict=True)
        self._steps, self._is_uneven = max(steps), min(steps) < max(steps)
        # The processes of one replica have the same batches, so only the first of them reports its records.
        self._reports = ranks.index(rank) == trainer.args.process_index
        self._records = 0
        self._losses: list[tuple[float, int]] = []  # each batch's mean loss, and over how many items

    def run(self, model: Any, ignore_keys: list[str] | None, prefix: str) -> EvalLoopOutput:
        trainer, args = self._trainer, self._trainer.args
        kept: list[Predictions] = []
        metrics: dict[str, Any] = {}
        waiting: Predictions | None = None  # held back, as only the next step shows whether it was the last
        trainer.callback_handler.eval_dataloader = self._loader
        for batch, is_real in self._batches():
            own = self._step(model, batch, is_real, ignore_keys)
            if self._is_prediction or not args.batch_eval_metrics:
                kept += own
            if args.batch_eval_metrics and not self._loss_only and (step := self._from_all_ranks(own)):
                if waiting:
                    self._metrics(waiting, compute_result=False)
                waiting = step.mapped(lambda tensor: tensor.to(args.device))
            trainer.control = trainer.callback_handler.on_prediction_step(args, trainer.state, trainer.control)

        values: dict[str, Any] = {}
        if waiting:
            metrics = self._metrics(waiting, compute_result=True)
        if whole := self._from_all_ranks(kept):
            kept.clear()
            if not args.batch_eval_metrics:
                metrics = self._metrics(self._as_arrays(whole.in_order(self._stream, with_gaps=False)))
            if self._is_prediction:
                values = self._as_arrays(whole.in_order(self._stream, with_gaps=True)).values
        records, losses = zip(*gathered((self._records, self._losses)), strict=True)
        metrics = denumpify_detensorize(metrics)  # type: ignore[no-untyped-call]
        metrics |= self._mean_loss([loss for own in losses for loss in own])
        named = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": metrics[name] for name in metrics}
        return EvalLoopOutput(values.get("predictions"), values.get("label_ids"), named, sum(records))  # type: ignore[arg-type]

    def _batches(self) -> Iterator[tuple[Batch, bool]]:
        """Each step's batch, and whether it counts. A sharded model needs all ranks to run it equally often."""
        spare: Any = first_batch(self._stream) if self._is_uneven else None
        left = self._steps
        for batch in self._loader:
            left -= 1
            yield batch, len(batch.record_ids) > 0
        yield from [(spare, False)] * left

    def _step(self, model: Any, batch: Batch, is_real: bool, ignore_keys: list[str] | None) -> list[Predictions]:
        """Note a batch's loss, and return its predictions if this process is to report any."""
        trainer = self._trainer
        inputs = trainer.model_inputs(batch, self._stream, model)
        if not is_real:
            trainer.prediction_step(model, trainer.stand_in(inputs), self._loss_only, ignore_keys=ignore_keys)
            return []
        assert batch.record_ids is not None
        field, records = trainer.packed_rows.field, len(batch.record_ids)
        items, main_input = trainer.items_in(inputs), inputs.get(field)
        loss, logits, labels = trainer.prediction_step(model, inputs, self._loss_only, ignore_keys=ignore_keys)
        if loss is not None:
            self._losses.append((loss.item(), records if items is None else int(items)))
        self._records += records * self._reports
        if self._loss_only:
            return []

        if shares_rows(batch, field):
            logits, labels, main_input = unpacked((logits, labels, main_input), batch, field)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        values = {"predictions": logits, "label_ids": labels}
        if "inputs" in trainer.args.include_for_metrics:
            values["inputs"] = main_input
        if "loss" in trainer.args.include_for_metrics and loss is not None:
            values["losses"] = loss.repeat(records)
        predictions = Predictions.of(batch, values)
        if self._is_prediction and (rows := predictions.odd_rows()) is not None:
            raise ValueError(
                f"predict gives a row for each record, but a batch of {records} record(s) gave {rows} row(s); leave "
                "such outputs out with ignore_keys=, or reshape them in preprocess_logits_for_metrics"
            )
        return [predictions] * self._reports

    def _from_all_ranks(self, own: list[Predictions]) -> Predictions | None:
        parts = [part for parts in gathered(own) for part in parts]
        return Predictions.joined(parts) if parts else None

    def _as_arrays(self, predictions: Predictions) -> Predictions:
        if self._trainer.args.eval_do_concat_batches:
            return predictions.mapped(nested_numpify)
        # The stock loop then gives a list of batches. Only batches of one record can be in order.
        rows = [predictions.mapped(_row(number)).values for number in range(len(predictions.ids))]
        values = {name: None if rows[0][name] is None else [row[name] for row in rows] for name in rows[0]}
        return replace(predictions, values=values)

    def _metrics(self, predictions: Predictions, **options: bool) -> dict[str, Any]:
        values, compute = predictions.values, self._trainer.compute_metrics
        if compute is None or values["predictions"] is None or values["label_ids"] is None:
            return {}
        return compute(EvalPrediction(**values), **options) or {}

    def _mean_loss(self, losses: list[tuple[float, int]]) -> dict[str, float]:
        losses = [(loss, items) for loss, items in losses if items]
        finite = [(loss, items) for loss, items in losses if math.isfinite(loss)]
        if finite and self._trainer.args.logging_nan_inf_filter:
            losses = finite
        total = sum(items for _, items in losses)
        return {"loss": sum(loss * items for loss, items in losses) / total} if total else {}


def _row(number: int) -> Callable[[torch.Tensor], Any]:
    return lambda tensor: nested_numpify(tensor[number : number + 1])  # type: ignore[no-untyped-call]
