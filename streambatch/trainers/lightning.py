"""Keeps Lightning's own counts right across checkpoints."""

from typing import TYPE_CHECKING, Any

from streambatch.core.arguments import import_extra
from streambatch.loader import DataLoader

if TYPE_CHECKING:
    from lightning import pytorch as lightning
else:
    lightning = import_extra("lightning.pytorch", "lightning", "streambatch.trainers.lightning")


class ExactResume(lightning.Callback):
    """Finishes a checkpoint's epoch, and all later ones, on any number of ranks.

    Lightning reads an epoch's length once and counts batches up to it. So this callback keeps the saved position from
    Lightning until it has read the length of a whole epoch, and then sets the count to that length less the steps left.
    """

    def __init__(self) -> None:
        self._states: list[dict[str, Any]] = []

    def on_load_checkpoint(self, trainer: lightning.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and "loops" in checkpoint:
            self._states = checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", [])
            if [state.get("finished") for state in self._states] == [True]:
                self._reopen_longer_run(trainer, checkpoint["loops"]["fit_loop"])

    def _reopen_longer_run(self, trainer: lightning.Trainer, counts: dict[str, Any]) -> None:
        """A finished run goes on if `steps=` has been raised, but Lightning has counted its epoch as done."""
        trainer.fit_loop.setup_data()
        loader = trainer.train_dataloader
        if not (isinstance(loader, DataLoader) and loader.dataset.pipeline.planner.timeline.steps):
            return
        loader.load_state_dict(self._states[0])
        self._states = [state := loader.state_dict()]
        if state["steps"] and not state["finished"]:
            counts["epoch_loop.batch_progress"]["is_last_batch"] = False
            for epochs in counts["epoch_progress"].values():
                begun = state["epoch"] + 1
                epochs.update(ready=begun, started=begun, processed=begun - 1, completed=begun - 1)

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        loader, states, self._states = trainer.train_dataloader, self._states, []
        if not isinstance(loader, DataLoader):
            raise TypeError(
                f"ExactResume needs one sb.DataLoader to train on, not {type(loader).__name__}; "
                "combine datasets with sb.mix"
            )
        _check_ranks(trainer, loader)
        if not states or not trainer.fit_loop.restarting:
            return
        whole = len(loader)
        loader.load_state_dict(*states)
        state = loader.state_dict()
        loader.sampler.counted_on.clear()
        if state["steps"] and trainer.num_training_batches == whole:  # under limit_train_batches, the count stands
            left = 0 if state["finished"] else len(loader) - state["steps"]
            count: Any = trainer.fit_loop.epoch_loop.batch_progress.current
            count.increment_by(whole - left - count.processed)


def _check_ranks(trainer: lightning.Trainer, loader: DataLoader) -> None:
    """A strategy may group processes into replicas in a way that a stream cannot detect."""
    needed = getattr(trainer.strategy, "distributed_sampler_kwargs", None)
    rank, ranks = loader.dataset.progress.ranks.get()
    if needed and needed["num_replicas"] < ranks:
        raise ValueError(
            f"the stream has rank={rank}, world_size={ranks}, but the processes of a replica need the same batches; "
            f"here that means rank={needed['rank']}, world_size={needed['num_replicas']}"
        )
