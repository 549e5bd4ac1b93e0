"""Old forms, until their users have switched."""

from collections.abc import Iterator

from streambatch.plan.shares import NextBatches

Segment = NextBatches
Feed = Iterator[Segment]
