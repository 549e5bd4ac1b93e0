"""Where a loader's time goes."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields


@dataclass
class Stats:
    """Totals for one pass on one rank.

    `elapsed` and `waited` are seconds in the training loop. The stages' seconds are summed over all workers and
    threads, so together they can exceed `elapsed`. `real` and `padded` count positions of the `length` field, or
    without one, of every array field. `sources` has the records from each source of a mixture, by name or number.
    """

    batches: int = 0
    records: int = 0
    skipped: int = 0
    bytes_read: int = 0
    real: int = 0
    padded: int = 0
    elapsed: float = 0.0
    waited: float = 0.0
    fetch: float = 0.0
    decode: float = 0.0
    transform: float = 0.0
    collate: float = 0.0
    sources: Counter[str | int] = field(default_factory=Counter)

    @property
    def padding(self) -> float:
        """The share of positions that hold no data."""
        return 1 - self.real / self.padded if self.padded else 0.0

    @property
    def bottleneck(self) -> str | None:
        """The slowest stage, if the loop spent more than a tenth of its time waiting for batches."""
        if self.waited * 10 <= self.elapsed:
            return None
        return max(("fetch", "decode", "transform", "collate"), key=lambda stage: getattr(self, stage))

    def add(self, other: "Stats") -> None:
        for name in (one.name for one in fields(self)):
            if amount := getattr(other, name):
                setattr(self, name, getattr(self, name) + amount)

    def __str__(self) -> str:
        verdict = f"the loader is the bottleneck, mostly in {self.bottleneck}" if self.bottleneck else "it keeps up"
        shares = [f"{source!r} {records / self.records:.1%}" for source, records in sorted(self.sources.items())]
        return (
            f"waited {self.waited:.2f} s of {self.elapsed:.2f} s for batches: {verdict}\n"
            f"fetch {self.fetch:.2f} s, decode {self.decode:.2f} s, transform {self.transform:.2f} s, "
            f"collate {self.collate:.2f} s\n"
            f"{self.batches:,} batches, {self.records:,} records, {self.skipped:,} skipped, "
            f"{self.bytes_read / 1e6:,.1f} MB read, {self.padding:.1%} padding"
        ) + (f"\nrecords by source: {', '.join(shares)}" if shares else "")


class Meter:
    """Collects one consumer's stats. Its own thread uses `own` and `lap`; reading threads, `add` and `timing`."""

    def __init__(self) -> None:
        self.own, self._shared, self._lock = Stats(), Stats(), threading.Lock()

    def __reduce__(self) -> tuple[type["Meter"], tuple[()]]:
        """A loader that is sent to another process, as Lightning's `ddp_spawn` does, counts afresh there."""
        return Meter, ()

    def add(self, name: str, amount: float) -> None:
        with self._lock:
            setattr(self._shared, name, getattr(self._shared, name) + amount)

    def lap(self, stage: str, start: float) -> float:
        """On the consumer's own thread, add the time since `start`, and return the time now."""
        now = time.perf_counter()
        vars(self.own)[stage] += now - start
        return now

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(stage, time.perf_counter() - start)

    def take(self) -> Stats:
        """What has been collected since the last call."""
        with self._lock:
            taken, shared, self.own, self._shared = self.own, self._shared, Stats(), Stats()
        taken.add(shared)
        return taken
