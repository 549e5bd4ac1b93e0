"""`BatchStream`: the iterable dataset of batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from torch.utils.data import IterableDataset

from streambatch.mixture import Mixture
from streambatch.plan.sizes import BatchSizeLike
from streambatch.records import Records
from streambatch.run.other_loaders import OtherLoaders, refuse_second_sharding
from streambatch.run.prepare import prepare
from streambatch.run.progress import Progress
from streambatch.run.topology import Ranks
from streambatch.schedule import Schedule


class BatchStream(IterableDataset[Any]):
    """This rank's batches of an epoch. Over all ranks and workers, every record comes once, in equally many steps.

    Args:
        source: `Records`, a `mix`, or what `Records` takes.
        batch_size: Records per batch on each rank; a list with a size per step; a dict with a size per bucket, keyed
            by upper bound; a `TokenBudget`; or a `Pack`. With `steps`, also a `Schedule` of those.
        steps: One run of exactly so many steps on every rank, in which each source goes round as often as it takes.
        length: What to bucket and budget by: a field, `(field, axis)`, or a list of two.
        buckets: `"auto"` (as fine as the buffer allows), `"exact"`, inclusive upper bounds, or `None`.
        pad_to_bucket: Pad to the bucket's upper bound, so that batches have few shapes.
        shuffle, seed: Without shuffling, ranks take turns through the stored order.
        contiguous: With `shuffle=False`, each rank and worker gets one stretch of the stored order and reads only that.
        buffer_size: The most uncompressed bytes that one worker shuffles and buckets together.
        drop_last: Drop batches that are short of their size, and a last step that cannot reach every rank.
        transform: A function from record to record. If it takes `rng`, it gets a seeded numpy `Generator`.
        collate: A `Collate`, or any function of a list of records.
        rank, world_size: Detected unless given. Under tensor or pipeline parallelism, give the data-parallel values.
        even_steps: `False` lets ranks differ by one step.
        lanes: Fixes one global order of batches for any number of ranks and workers.
        on_error: `"skip"` leaves out, logs and counts records that cannot be read or decoded.
    """

    def __init__(
        self,
        source: Any,
        batch_size: BatchSizeLike | Schedule[BatchSizeLike],
        *,
        steps: int | None = None,
        length: str | tuple[str, int] | Sequence[str | tuple[str, int]] | None = None,
        buckets: Literal["auto", "exact"] | Sequence[float] | None = "auto",
        pad_to_bucket: bool = False,
        shuffle: bool = True,
        contiguous: bool = False,
        seed: int = 0,
        buffer_size: int | str = "256MB",
        drop_last: bool = False,
        transform: Callable[..., Any] | None = None,
        collate: Callable[[list[dict[str, Any]]], Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_steps: bool = True,
        lanes: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        ranks = Ranks(rank, world_size)
        source = source if isinstance(source, Mixture | Records) else Records(source)
        # As they were given: the pipeline may hold them in another order, or only some of them.
        self.records = source if isinstance(source, Records) else None
        self.pipeline = prepare(
            source,
            batch_size,
            steps=steps,
            length=length,
            buckets=buckets,
            pad_to_bucket=pad_to_bucket,
            shuffle=shuffle,
            contiguous=contiguous,
            seed=seed,
            buffer_size=buffer_size,
            drop_last=drop_last,
            transform=transform,
            collate=collate,
            even_steps=even_steps,
            lanes=lanes,
            on_error=on_error,
        )
        self.progress = Progress(self.pipeline, ranks)
        self._other_loaders = OtherLoaders(self.progress)

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next one."""
        return self.progress.epoch

    def set_epoch(self, epoch: int) -> None:
        refuse_second_sharding()
        self._other_loaders.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """For a stream that is iterated directly: the next batch is that of this step, counted from 0."""
        self.progress.seek(step, workers=1)

    def __len__(self) -> int:
        """This rank's number of batches. In an epoch resumed on other ranks: the steps taken plus the steps left."""
        refuse_second_sharding()
        return self.progress.length()

    def __iter__(self) -> Iterator[Any]:
        refuse_second_sharding()
        return self._other_loaders.batches(self)

    def state_dict(self) -> dict[str, Any]:
        """The position in this process, for torchdata's `StatefulDataLoader`. With `sb.DataLoader`, ask the loader."""
        return self._other_loaders.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._other_loaders.load_state_dict(state)
