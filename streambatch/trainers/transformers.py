"""A transformers `Trainer` that takes a `BatchStream` as its dataset."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from streambatch.core.arguments import import_extra
from streambatch.loader import DataLoader
from streambatch.stream import BatchStream

if TYPE_CHECKING:
    import transformers
else:
    transformers = import_extra("transformers", "transformers", "streambatch.trainers.transformers")

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(f"transformers {transformers.__version__} is too old to resume a stream; upgrade it to 5.27")

_STATE_FILE = "streambatch_state.json"


@dataclass(frozen=True)
class _Resumed:
    """An epoch that is under way. `taken` is rounded up to whole updates, as the accumulation may have changed."""

    epoch: int
    taken: int
    left: int


def _has_no_rows(inputs: Any) -> bool:
    tensors = [value for value in inputs.values() if torch.is_tensor(value) and value.ndim]
    return bool(tensors) and not any(len(tensor) for tensor in tensors)


class Trainer(transformers.Trainer):
    """Reads streams through `sb.DataLoader`, and keeps the training loader's position in every checkpoint.

    The stock class works out the position from the step number, which is wrong once the ranks or the gradient
    accumulation change. For another trainer, inherit from both: `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    _loader: DataLoader | None = None
    _checkpoint: Path | None = None
    _resumed: _Resumed | None = None
    _last_evaluation_loss: torch.Tensor | None = None

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self._checkpoint = Path(str(folder)) if folder and not self.args.ignore_data_skip else None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataset, BatchStream):
            return super()._get_dataloader(dataset, *args, **kwargs)
        return DataLoader(
            dataset,
            device=self.args.device,
            num_workers=self.args.dataloader_num_workers,
            persistent_workers=self.args.dataloader_persistent_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            multiprocessing_context=self.args.dataloader_multiprocessing_context,
        )

    def set_initial_training_values(self, args: transformers.TrainingArguments, dataloader: Any) -> Any:
        self._loader = loader = dataloader if isinstance(dataloader, DataLoader) else None
        self._resumed = None
        if loader is not None and self._checkpoint:
            loader.set_epoch(loader.epoch + 1)  # drops any position, so that the length is a whole epoch's
        values = super().set_initial_training_values(args, dataloader)
        if loader is None or self._checkpoint is None:
            return values
        epochs, updates, *others, last_update = values
        self._resumed = resumed = self._resume(loader, self._checkpoint)
        done = json.loads((self._checkpoint / transformers.trainer.TRAINER_STATE_NAME).read_bytes())["global_step"]
        surplus = done + self._updates(resumed.left) - (resumed.epoch + 1) * updates
        if args.max_steps > 0:
            return math.ceil((last_update - surplus) / updates), updates, *others, last_update
        return epochs, updates, *others, last_update + surplus

    def _resume(self, loader: DataLoader, checkpoint: Path) -> _Resumed:
        if not (checkpoint / _STATE_FILE).exists():
            raise FileNotFoundError(
                f"{checkpoint} has no {_STATE_FILE}, so the position in the data is unknown; "
                "set ignore_data_skip=True to start its epoch again"
            )
        state = json.loads((checkpoint / _STATE_FILE).read_bytes())
        loader.load_state_dict(state)
        taken = 0 if state["finished"] else state["steps"]
        return _Resumed(loader.epoch, self._updates(taken) * self.args.gradient_accumulation_steps, len(loader) - taken)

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

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None, **kwargs: Any
    ) -> Any:
        """A batch whose records were all skipped has a loss of 0. The model still runs, as other ranks wait for it."""
        if not _has_no_rows(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch, **kwargs)
        stand_in = {
            name: value.new_ones([1, *(size or 2 for size in value.shape[1:])]) if torch.is_tensor(value) else value
            for name, value in inputs.items()
        }
        items = None if num_items_in_batch is None else num_items_in_batch + 1  # the loss is divided by it
        loss, outputs = super().compute_loss(model, stand_in, True, items, **kwargs)
        return (loss * 0, outputs) if return_outputs else loss * 0

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A batch without rows predicts nothing. Several ranks must each give a loss, so it repeats the last one."""
        if _has_no_rows(inputs) and self.args.world_size == 1:
            return None, None, None
        loss, *predictions = super().prediction_step(model, inputs, *args, **kwargs)
        if not _has_no_rows(inputs) or self._last_evaluation_loss is None:
            self._last_evaluation_loss = loss
        return self._last_evaluation_loss, *predictions

    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        self._last_evaluation_loss = None
        if isinstance(dataloader, DataLoader) and self.args.world_size > 1:
            if not (self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only):
                raise ValueError(
                    "Trainer gathers predictions only from batches of equal size, which a BatchStream does not give "
                    "every rank; for compute_metrics or predict() on several ranks, pass an ordinary dataset"
                )
            if not dataloader.dataset.pipeline.planner.settings.even_steps:
                raise ValueError("Trainer gathers the loss at every step, so its streams need even_steps=True")
        return super().evaluation_loop(dataloader, description, prediction_loss_only, *args, **kwargs)
