"""Mixtures and exact buckets: weights in each step, repeats, trends, and many filters of one dataset."""

from collections import Counter

import numpy as np
import pytest
from support.plans import MadeUp, flat, planned, planner, token_lengths

import streambatch as sb
from streambatch.plan.position import Position

LENGTHS = token_lengths(60_000)


def padding(batches, lengths):
    return 1 - sum(int(lengths[b].sum()) for b in batches) / sum(len(b) * int(lengths[b].max()) for b in batches)


def most_copies(batch):
    return max(Counter(batch).values())


@pytest.mark.parametrize(
    ("by", "typical", "workers", "lanes"),
    [("records", 60, 1, None), ("records", 200, 2, None), ("length", 60, 2, None), ("length", 150, 1, 32)],
)
def test_weights_hold_in_each_step_and_ranks_have_equal_work(by, typical, workers, lanes):
    medians = np.repeat([typical, 600], 10_000)
    lengths = (medians * np.random.default_rng(0).lognormal(0, 0.5, len(medians))).clip(1, 2048).astype(np.uint16)
    options = {"sources": [10_000] * 2, "mix": {"weights": [1, 1], "by": by}, "buffer": 8000, "lanes": lanes}
    by_rank = planned(planner(lengths, sb.TokenBudget(4096), block=100, **options), 8, workers)
    amounts = lengths if by == "length" else np.ones(len(lengths))
    steps = map(np.concatenate, zip(*by_rank, strict=True))
    low, high = np.percentile([amounts[step[step < 10_000]].sum() / amounts[step].sum() for step in steps], [10, 90])
    assert 0.35 <= low <= high <= 0.65
    work = np.array([[len(batch) * int(lengths[batch].max()) for batch in batches] for batches in by_rank])
    assert work.mean(axis=0).sum() >= 0.85 * work.max(axis=0).sum()


def with_a_small_source(count, size, weight=0.3, **options):
    mix = {"weights": [1 - weight, weight], "epoch_size": 20_000}
    return planned(planner(LENGTHS[: 20_000 + count], size, sources=[20_000, count], mix=mix, **options))[0]


@pytest.mark.parametrize("size", [32, [32, 31], sb.TokenBudget(8192)], ids=str)
@pytest.mark.parametrize("block", [100, "any"])
def test_a_small_source_that_repeats_adds_little_padding_and_few_copies(size, block):
    batches = with_a_small_source(200, size, block=block)
    assert padding(batches, LENGTHS) < 0.05
    assert all(most_copies(batch) <= len(batch) / 3 for batch in batches if len(batch) >= 24)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"buckets": None}], ids=str)
def test_no_batch_is_full_of_copies_of_a_tiny_source(options):
    assert max(map(most_copies, with_a_small_source(8, 32, block=100, **options))) <= 10


def test_without_bucketing_a_record_hardly_meets_its_repeats():
    batches = with_a_small_source(1000, 32, weight=0.5, buckets=None)
    assert np.mean([most_copies(batch) > 1 for batch in batches]) < 0.02


@pytest.mark.parametrize(("size", "buffer"), [(8, 5000), (8, 600), (sb.TokenBudget(4096), 5000)], ids=str)
def test_exact_buckets_show_no_trend(size, buffer):
    batches = planned(planner(LENGTHS[:15_000], size, block=50, buffer=buffer, buckets="exact"))[0]
    assert flat([batches]) == list(range(15_000))
    assert all(len(set(LENGTHS[batch])) == 1 for batch in batches)
    assert abs(np.corrcoef([LENGTHS[batch[0]] for batch in batches], np.arange(len(batches)))[0, 1]) <= 0.05


def test_rare_lengths_wait_for_each_other_where_that_makes_no_trend():
    lengths = np.random.default_rng(0).integers(1, 101, 20_000)
    batches = planned(planner(lengths, 16, block=50, buffer=2000, buckets="exact"))[0]
    assert sum(len(batch) < 16 for batch in batches) <= 100


class Counting(MadeUp):
    """Notes each block that is read."""

    def __init__(self, count, **options):
        super().__init__([LENGTHS[:count]], block=200, **options)
        self.blocks_read = []

    def read(self, ids):
        self.blocks_read += np.unique(self.blocks.holding(ids)).tolist()
        return super().read(ids)


def labels_of(count, classes, largest_over_smallest):
    sizes = largest_over_smallest ** np.linspace(0, 1, classes)
    return np.random.default_rng(0).choice(classes, count, p=sizes / sizes.sum())


def by_class(source, labels):
    return [sb.Records(source)[np.flatnonzero(labels == label)] for label in np.unique(labels)]


def ids_of(mixture, epoch=0, **options):
    stream = sb.BatchStream(mixture, 200, buffer_size=2_500_000, **options)
    stream.set_epoch(epoch)
    return np.concatenate([batch.record_ids.numpy() for batch in stream])


@pytest.mark.parametrize(("imbalance", "chain"), [(1, None), (30, None), (30, 5)])
def test_balancing_classes_reads_the_data_about_once_in_every_epoch(imbalance, chain):
    source, labels = Counting(20_000, chain=chain), labels_of(20_000, 20, imbalance)
    mixture, seen = sb.mix(by_class(source, labels), [1] * 20), np.zeros(20_000, int)
    for epoch in range(3):
        source.blocks_read.clear()
        ids = np.concatenate([ids_of(mixture, epoch, rank=rank, world_size=2) for rank in range(2)])
        assert len(source.blocks_read) <= 1.3 * 100
        assert np.bincount(labels[ids]).tolist() == [1000] * 20
        if not chain:  # or else a large class may come from just a few chains in this epoch
            assert all(np.bincount(labels[part], minlength=20).min() >= 60 for part in np.array_split(ids, 4))
        seen += np.bincount(ids, minlength=len(seen))
        assert all(np.ptp(seen[labels == label]) <= 1 for label in range(20))


def test_a_run_of_steps_over_classes_reads_about_as_much_as_it_delivers():
    source = Counting(20_000)
    mixture = sb.mix(by_class(source, labels_of(20_000, 20, 30)), [1] * 20)
    assert sum(1 for _ in sb.BatchStream(mixture, 200, buffer_size=2_500_000, steps=200)) == 200
    assert len(source.blocks_read) <= 1.3 * 200


def test_a_plain_union_of_filters_reads_the_data_once():
    source = Counting(20_000)
    assert sorted(ids_of(sb.mix(by_class(source, labels_of(20_000, 3, 5))))) == list(range(20_000))
    assert sorted(source.blocks_read) == list(range(100))


def test_a_class_that_lies_in_one_block_is_in_every_buffer():
    labels = labels_of(20_000, 5, 1)
    labels[:50] = 5
    ids = ids_of(sb.mix(by_class(Counting(20_000), labels), [1] * 6))
    assert all(0.12 < np.mean(part < 50) < 0.21 for part in np.array_split(ids, 10))


def test_files_that_were_opened_for_each_class_are_read_once(tmp_path):
    with sb.ShardWriter(tmp_path) as writer:
        writer.write_all({"x": np.full(1000, n, np.int32), "label": n % 8} for n in range(2400))

    def bytes_read(source):
        loader = sb.DataLoader(sb.BatchStream(source, 50, buffer_size=3_000_000))
        assert sorted(n for batch in loader for n in batch.x[:, 0].tolist()) == list(range(2400))
        return loader.stats().bytes_read

    classes = [sb.Records(tmp_path)[label::8] for label in range(8)]
    assert bytes_read(sb.mix(classes, [1] * 8)) <= 1.1 * bytes_read(sb.Records(tmp_path))


def test_files_that_were_opened_with_other_decoders_keep_them(tmp_path):
    with sb.ShardWriter(tmp_path) as writer:
        writer.write_all({"data": bytes([n])} for n in range(10))
    sources = [sb.Records(tmp_path, decode={"data": lambda data, add=add: data[0] + add}) for add in (0, 100)]
    (batch,) = sb.BatchStream(sb.mix(sources), 20)
    assert sorted(batch["data"].tolist()) == [*range(10), *range(100, 110)]


@pytest.mark.parametrize("size", [50, [40, 50], sb.TokenBudget(8192), sb.Pack(512, rows=8, oversize="split")], ids=str)
def test_classes_that_are_read_together_resume_on_other_ranks(size):
    mixture = sb.mix(by_class(MadeUp([LENGTHS[:3000]], block=40), labels_of(3000, 8, 10)), [1] * 8)
    plan = sb.BatchStream(mixture, size, length="a", buffer_size=800_000).pipeline.planner

    def items(ranks, workers, position):
        return planned(plan, ranks, workers, position, lambda one: one.places + (one.pieces + 10 * one.repeats) * 3000)

    whole, before = flat(items(1, 1, Position(2))), [batches[:7] for batches in items(2, 2, Position(2))]
    assert flat(before + items(3, 1, Position(2).on(2, 2).advanced(7))) == whole == sorted(set(whole))
