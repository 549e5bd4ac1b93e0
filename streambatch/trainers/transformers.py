"""A transformers `Trainer` that takes a `BatchStream` as its dataset."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from streambatch.collate.options import IGNORED_LABEL
from streambatch.core.arguments import import_extra
from streambatch.loader import DataLoader
from streambatch.stream import BatchStream

if TYPE_CHECKING:
    import transformers
else:
    transformers = import_extra("transformers", "transformers", "streambatch.trainers.transformers")

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(f"transformers {transformers.__version__} is too old to resume a stream; upgrade it to 5.27")

# These import transformers, so they come after the error that names the extra.
from streambatch.trainers.evaluation import Evaluation, first_batch, for_evaluation
from streambatch.trainers.packed import PackedRows, is_packed

_STATE_FILE = "streambatch_state.json"
_DEFAULT_EPOCHS = 3  # of TrainingArguments


@dataclass(frozen=True)
class _Resumed:
    """An epoch that is under way. `taken` is rounded up to whole updates, as the accumulation may have changed."""

    epoch: int
    taken: int
    left: int


class StandIn(dict[str, Any]):
    """Made-up inputs for a rank that has no records at a step. It must run the model, as other ranks wait for it."""


def has_no_records(inputs: Any) -> bool:
    tensors = [value for value in inputs.values() if torch.is_tensor(value) and value.ndim]
    return isinstance(inputs, StandIn) or (bool(tensors) and not any(tensor.numel() for tensor in tensors))


class Trainer(transformers.Trainer):
    """Reads streams through `sb.DataLoader`, and keeps the training loader's position in every checkpoint.

    The stock class works out the position from the step number, which is wrong once the ranks or the gradient
    accumulation change. For another trainer, inherit from both: `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    _loader: DataLoader | None = None
    _checkpoint: Path | None = None
    _resumed: _Resumed | None = None
    _evaluates_stream = False

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self._checkpoint = Path(str(folder)) if folder and not self.args.ignore_data_skip else None
        vars(self).pop("packed_rows", None)  # model_init may make another model
        return super().train(resume_from_checkpoint, *args, **kwargs)

    # Loaders, and what is checked before the first step

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataset, BatchStream):
            return super()._get_dataloader(dataset, *args, **kwargs)
        is_training = kwargs.get("is_training", False)
        self._check_ranks(dataset)
        if is_training:
            self._check_training_arguments(dataset)
        return DataLoader(
            dataset if is_training else for_evaluation(dataset),
            device=self.args.device,
            num_workers=self.args.dataloader_num_workers,
            persistent_workers=self.args.dataloader_persistent_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            multiprocessing_context=self.args.dataloader_multiprocessing_context,
        )

    def _check_ranks(self, stream: BatchStream) -> None:
        if self.get_sp_size() > 1:
            raise ValueError("streams do not work with sp_size above 1; split long records with cp_size instead")
        size = self.get_tp_size() * self.get_cp_size()
        needed, (rank, ranks) = (
            (self.args.process_index // size, self.args.world_size // size),
            stream.progress.ranks.get(),
        )
        if size > 1 and ranks > 1 and (rank, ranks) != needed:
            raise ValueError(
                f"the stream has rank={rank}, world_size={ranks}, but the {size} processes of a replica need the same "
                f"batches; here that means rank={needed[0]}, world_size={needed[1]}"
            )

    def _check_training_arguments(self, stream: BatchStream) -> None:
        args, settings = self.args, stream.pipeline.planner.settings
        if args.data_seed not in (None, settings.seed):
            raise ValueError(
                f"data_seed={args.data_seed} would do nothing, as the stream orders the records by its own seed of "
                f"{settings.seed}; pass seed={args.data_seed} to the BatchStream"
            )
        if args.dataloader_drop_last and not settings.drop_last:
            raise ValueError("dataloader_drop_last would do nothing; pass drop_last=True to the BatchStream")
        if args.auto_find_batch_size:
            raise ValueError("auto_find_batch_size cannot change a stream's batches; drop it, and size them there")
        if not settings.even_steps and stream.progress.ranks.get()[1] > 1:
            raise ValueError("with even_steps=False some ranks would wait for ever; drop it from the training stream")

    def _check_predictions_can_be_gathered(self) -> None:
        if self.get_cp_size() > 1:
            raise ValueError(
                "under context parallelism each rank has only a part of a record's predictions; drop compute_metrics, "
                "or predict without cp_size"
            )

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """Also finds out what would fail at the first evaluation."""
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.is_distributed_loading_by_transformers
        if self.args.world_size > 1 and self.model_wrapped is self.model and not is_sharded:
            # After an early evaluate(), Accelerate would not wrap the model for DDP, and each rank would train alone.
            vars(self.model).pop("_is_accelerate_prepared", None)
        model, loader = super()._prepare_for_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        datasets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for stream in (dataset for dataset in datasets if isinstance(dataset, BatchStream)):
            self._check_ranks(stream)
            if self.compute_metrics is not None:
                self._check_predictions_can_be_gathered()
            if self._needs_checked_batches(stream) and (batch := first_batch(stream)) is not None:
                self.model_inputs(batch, stream, model)
        return model, loader

    def _needs_checked_batches(self, stream: BatchStream) -> bool:
        return is_packed(stream)

    # Resuming

    def set_initial_training_values(self, args: transformers.TrainingArguments, dataloader: Any) -> Any:
        self._loader = loader = dataloader if isinstance(dataloader, DataLoader) else None
        self._resumed = None
        if loader is None:
            return super().set_initial_training_values(args, dataloader)
        steps = loader.dataset.pipeline.planner.timeline.steps
        if not steps and self._checkpoint:
            loader.set_epoch(loader.epoch + 1)  # drops any position, so that the length is a whole epoch's
        epochs, updates, *others, last_update = super().set_initial_training_values(args, dataloader)
        # An epoch that was begun with other ranks, batches or accumulation has more updates than the others, or fewer.
        surplus = 0
        if self._checkpoint:
            self._resumed = resumed = self._resume(loader, self._checkpoint)
            done = json.loads((self._checkpoint / transformers.trainer.TRAINER_STATE_NAME).read_bytes())["global_step"]
            surplus = done + self._updates(resumed.left) - (resumed.epoch + 1) * updates
        if steps:
            epochs = 1 + (loader.state_dict()["epoch"] if self._checkpoint else 0)
            end = epochs * updates + surplus
            self._check_length_of_run(steps, end)
            return epochs, updates, *others, last_update if args.max_steps > 0 else end
        if args.max_steps > 0:
            return math.ceil((last_update - surplus) / updates), updates, *others, last_update
        return epochs, updates, *others, last_update + surplus

    def _check_length_of_run(self, steps: int, updates: int) -> None:
        """A stream with `steps=` is read once, whatever the default number of epochs is."""
        args = self.args
        if args.max_steps > updates:
            needed = steps + (args.max_steps - updates) * args.gradient_accumulation_steps
            raise ValueError(
                f"max_steps={args.max_steps:,} counts updates, and the stream's steps={steps:,} batches end at update "
                f"{updates:,}; drop max_steps, or give the stream steps={needed}"
            )
        if args.max_steps <= 0 and args.num_train_epochs not in (1, _DEFAULT_EPOCHS):
            raise ValueError(
                f"num_train_epochs={args.num_train_epochs} does not apply to a stream with steps={steps:,}, which is "
                "one run; drop one of the two"
            )

    def _resume(self, loader: DataLoader, checkpoint: Path) -> _Resumed:
        if not (checkpoint / _STATE_FILE).exists():
            raise FileNotFoundError(
                f"{checkpoint} has no {_STATE_FILE}, so the position in the data is unknown; "
                "set ignore_data_skip=True to start its epoch again"
            )
        loader.load_state_dict(json.loads((checkpoint / _STATE_FILE).read_bytes()))
        state = loader.state_dict()  # a finished run goes on if it has been given more steps
        epoch, taken = (state["epoch"] + 1, 0) if state["finished"] else (state["epoch"], state["steps"])
        return _Resumed(epoch, self._updates(taken) * self.args.gradient_accumulation_steps, len(loader) - taken)

    def _updates(self, steps: int) -> int:
        return math.ceil(steps / self.args.gradient_accumulation_steps)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        guessed = super()._init_training_state(*args, **kwargs)
        return (self._resumed.epoch, self._resumed.taken) if self._resumed else guessed

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._resumed else super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._resumed and self._resumed.epoch == kwargs["epoch"]:
            steps = self._resumed.taken + self._resumed.left
            kwargs.update(steps_in_epoch=steps, num_update_steps_per_epoch=self._updates(steps))
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._loader is not None and self.args.should_save:
            name = f"{transformers.trainer_utils.PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_FILE).write_text(json.dumps(self._loader.state_dict()))
        super()._save_checkpoint(model, trial)

    # From a batch to its loss

    @cached_property
    def packed_rows(self) -> PackedRows:
        return PackedRows(self)

    def model_inputs(self, batch: Any, stream: BatchStream, model: Any) -> Any:
        return self.packed_rows.kept_apart(batch, stream, model)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if (loader := self._loader) is not None:
            epoch_iterator = (self.model_inputs(batch, loader.dataset, self.model_wrapped) for batch in epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def items_in(self, inputs: Any) -> torch.Tensor | int | None:
        """How many items the loss on these inputs is a mean over, if they show it."""
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if not torch.is_tensor(labels):
            return None
        is_shifted = self._loss_shifts_labels and "shift_labels" not in inputs
        return (labels[..., 1:] if is_shifted else labels).ne(IGNORED_LABEL).sum()

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """In evaluation a batch's loss is its own mean. Each rank of a context-parallel replica sums only a part."""
        if not self._evaluates_stream:
            return super()._get_num_items_in_batch(batch_samples, device)
        items = self.items_in(batch_samples[0]) if self.args.n_gpu <= 1 else None
        return None if items is None else items / self.get_cp_size()

    def stand_in(self, inputs: Any) -> StandIn:
        return StandIn(
            (name, value.new_ones([1, *(size or 2 for size in value.shape[1:])]) if torch.is_tensor(value) else value)
            for name, value in inputs.items()
        )

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None, **kwargs: Any
    ) -> Any:
        """A batch whose records were all skipped has a loss of 0, and so has a step with no label to learn."""
        if torch.is_tensor(num_items_in_batch):  # the loss is divided by it
            num_items_in_batch = num_items_in_batch + (num_items_in_batch == 0)
        if not has_no_records(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch, **kwargs)
        result = super().compute_loss(model, self.stand_in(inputs), return_outputs, num_items_in_batch, **kwargs)
        return (result[0] * 0, result[1]) if return_outputs else result * 0

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, DataLoader):
            return super().evaluation_loop(dataloader, *options)
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        if not loss_only:
            self._check_predictions_can_be_gathered()
        evaluation = Evaluation(self, dataloader, loss_only, is_prediction=description == "Prediction")
        no_batches: Any = []
        prepared = super().evaluation_loop(no_batches, *options)  # which only makes the model ready
        model = self._wrap_model(self.model, training=False)  # type: ignore[arg-type]
        averaged = self.args.average_tokens_across_devices
        self._evaluates_stream, self.args.average_tokens_across_devices = True, False
        try:
            output = evaluation.run(model, ignore_keys, metric_key_prefix)
        finally:
            self._evaluates_stream, self.args.average_tokens_across_devices = False, averaged
        return output._replace(metrics={**(output.metrics or {}), **(prepared.metrics or {})})
