"""Turns a position into a deal, giving every epoch the same number of batches."""

import logging
import math
from itertools import pairwise
from typing import Any

import numpy as np

from streambatch.core.ranges import turns
from streambatch.plan.catalog import Catalog
from streambatch.plan.deal import Deal, OrderedDeal, SpreadDeal, evened
from streambatch.plan.lanes import Context, Lanes
from streambatch.plan.layout import Layout, lay_out
from streambatch.plan.listed import ListedDeal
from streambatch.plan.pool import Pool, UnevenError
from streambatch.plan.position import Position
from streambatch.plan.rules import Rules
from streambatch.plan.sizes import Pack

logger = logging.getLogger("streambatch")

_REDRAWS = 16


class Planner:
    def __init__(self, rules: Rules, catalog: Catalog) -> None:
        self.rules, self.catalog = rules, catalog
        self._layouts: dict[tuple[int, int, int], Layout] = {}
        self._targets: dict[int, int] = {}
        self._latest: tuple[object, Deal] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def deal(self, position: Position) -> Deal:
        """The deal for the position's last leg."""
        legs = position.legs
        key = position.epoch, legs[:-1], legs[-1].ranks
        if self._latest is None or self._latest[0] != key:
            try:
                deal = self._first_deal(position.epoch, legs[0].ranks)
                if self.rules.drop_last and not deal.steps(0):
                    raise ValueError(
                        f"the epoch is empty: with drop_last=True, {self.catalog.epoch_size:,} records do not fill a "
                        f"batch on each of {legs[0].ranks} rank(s); use a smaller batch_size or drop_last=False"
                    )
                for leg, following in pairwise(legs):
                    deal = deal.after(leg.workers, leg.steps, following.ranks)
            except UnevenError:
                raise ValueError(self._uneven(position)) from None
            self._latest = key, deal
        return self._latest[1]

    def _uneven(self, position: Position) -> str:
        ranks = position.legs[-1].ranks
        if len(position.legs) == 1:
            return (
                f"{self.catalog.epoch_size:,} records cannot be split into the same number of batches on {ranks} "
                "ranks; pass drop_last=True to leave out the last step, or even_steps=False to let ranks differ"
            )
        return (
            f"what is left of epoch {position.epoch} cannot be split into the same number of batches on {ranks} ranks "
            f"(that takes a run with drop_last=True or even_steps=False); finish it on {position.legs[-2].ranks} "
            f"rank(s), or go on with set_epoch({position.epoch + 1})"
        )

    def _first_deal(self, epoch: int, ranks: int) -> Deal:
        rules, seed = self.rules, (self.rules.seed, epoch, "deal", 0)
        if isinstance(rules.size, tuple):
            buffers = self.catalog.buffers(epoch, seed)
            records = Pool(np.arange(len(buffers)), buffers.sizes, lambda buffer: [buffers.places(buffer)])
            return ListedDeal(Context(rules, self.catalog, seed), records, rules.size, ranks)

        layout, total = self._fitting_layout(epoch, ranks)
        context = Context(rules, self.catalog, seed, layout.waiting)
        pool = Pool(np.arange(len(layout.counts)), layout.counts, layout.batches)
        if rules.shuffle and not rules.lanes:
            return SpreadDeal(context, pool, total, ranks)
        count = rules.lanes if rules.shuffle and rules.lanes else 1
        lanes = Lanes(context, pool.resized(total, (*seed, "margin")), turns(total, count), np.zeros(count, np.int64))
        return OrderedDeal(lanes, range(total), [], ranks)

    @property
    def _rigid(self) -> bool:
        """Whether batches may be dropped but not split."""
        return self.rules.drop_last and self.rules.has_set_sizes

    def _fitting_layout(self, epoch: int, ranks: int) -> tuple[Layout, int]:
        """A draw of the epoch that splitting (or, if rigid, dropping) can bring to the target, and that target."""
        if ranks not in self._targets:
            self._targets[ranks] = self._target(ranks)
        target = self._targets[ranks]
        for attempt in range(_REDRAWS):
            layout = self._layout(epoch, attempt, ranks)
            count = int(layout.counts.sum())
            if count >= target if self._rigid else count <= target:
                return layout, target
        if self.catalog.recipe is None:
            return self._layout(0, 0, ranks), target
        logger.warning("epoch %d of the mixture needs %d batches where others have %d", epoch, count, target)
        return layout, count

    def _layout(self, epoch: int, attempt: int, ranks: int) -> Layout:
        key = (epoch, attempt, ranks) if self.rules.shuffle or self.catalog.recipe else (0, 0, ranks)
        if key not in self._layouts:
            self._layouts = {kept: self._layouts[kept] for kept in self._layouts if kept == (0, 0, ranks)}
            self._layouts[key] = lay_out(self.rules, self.catalog, epoch, (self.rules.seed, epoch, attempt), ranks)
        return self._layouts[key]

    def _target(self, ranks: int) -> int:
        """The number of batches for every epoch: what the first few need, or with much data, the first and a margin."""
        rules, records, mixed = self.rules, self.catalog.epoch_size, self.catalog.recipe is not None
        first = self._layout(0, 0, ranks)
        count, most = int(first.counts.sum()), self._most_batches()
        if not rules.drop_last and evened(rules, count, ranks) > most:
            raise UnevenError
        if first.steady or not (rules.shuffle or mixed):
            return count
        if mixed:
            draws = min(max(2_000_000 // records, 2), 32)
        else:
            draws = 8 if records <= 20_000 else 3 if records <= 2_000_000 else 1
        counts = [count, *(int(self._layout(epoch, 0, ranks).counts.sum()) for epoch in range(1, draws))]
        margin = math.isqrt(count) // 4 + math.isqrt(len(first.counts)) if draws == 1 else 0
        if mixed:  # its epochs hold different records, so a redraw is no way out and the margin must be generous
            margin = (max(counts) - min(counts) + 2) // 2 + (math.isqrt(count) if draws < 8 else 0)
        if self._rigid:
            return max(min(counts) - margin, min(*counts, ranks))
        return min(max(counts) + margin, most - most % ranks if rules.even_steps and not rules.drop_last else most)

    def _most_batches(self) -> int:
        """One per record, or per piece of a record."""
        size, records = self.rules.size, self.catalog.epoch_size
        if not isinstance(size, Pack) or not self.rules.splits:
            return records
        if self.catalog.recipe:
            return records * -(-int(self.rules.measures[0].longest) // size.length)
        lengths = self.catalog.shared_lengths[0].array
        return records + int(((lengths[lengths > size.length].astype(np.int64) - 1) // size.length).sum())
