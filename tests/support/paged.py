"""Small datasets with many pages. A record's `id` is its number, and `x` repeats that."""

import numpy as np

import streambatch as sb
from streambatch.index import pages

PAGE_RECORDS = 25


def use_tiny_pages(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_RECORDS", PAGE_RECORDS)


def length_of(number):
    return 1 + number * 7919 % 37


def write(folder, numbers, longer=0, **options):
    with sb.ShardWriter(folder, shard_size=30_000, block_size=8000, **options) as writer:
        for number in numbers:
            x = np.full(length_of(number) + longer, number, np.int32)
            writer.write({"id": number, "x": x, "y": -x})
    return folder


def ids_of(batches):
    """The ids in some batches, whose records must be the ones that the plan asked for."""
    ids = []
    for batch in batches:
        assert batch["id"].tolist() == batch.record_ids.tolist() == batch["x"][:, 0].tolist()
        ids += batch["id"].tolist()
    return ids
