import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.plans import MadeUp, token_lengths
from support.samples import tokens_of, write

import streambatch as sb

EOS = 999_999
LENGTHS = [0, 300, *np.random.default_rng(0).integers(0, 40, 150).tolist(), 0]


def record_of(number, length):
    tokens = tokens_of(number, length)
    labels = np.where(number % 2, tokens, -100)
    return {"tokens": tokens, "labels": labels, "weight": np.full(length, number, "f4"), "mel": np.tile(tokens, (2, 1))}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    records = (record_of(*pair) for pair in enumerate(LENGTHS))
    return write(tmp_path_factory.mktemp("cutting") / "data", records, block_size="8KB")


def tokens_by_record(batches):
    """Each token with the id of its record, after checking that pieces are whole and numbered from 0."""
    pairs = []
    for batch in batches:
        mask, segments = batch.mask("tokens"), batch.segments("tokens")
        tokens, ids = batch.tokens[mask], batch.record_ids[segments[mask] - 1]
        positions, sizes = batch.positions("tokens")[mask], batch.offsets("tokens").diff().tolist()
        assert positions.tolist() == [position for size in sizes for position in range(size)]
        assert ((tokens.diff() == 1) | (tokens[1:] == EOS) | (positions[1:] == 0)).all()
        assert not batch.tokens[~mask].any()
        pairs += zip(ids.tolist(), tokens.tolist(), strict=True)
    return pairs


def every_token(eos):
    ending = [] if eos is None else [eos]
    return [(n, token) for n, length in enumerate(LENGTHS) for token in [*tokens_of(n, length).tolist(), *ending]]


@settings(max_examples=20)
@given(
    st.integers(8, 70),
    st.integers(2, 4),
    st.sampled_from([None, EOS]),
    st.sampled_from([{}, {"shuffle": False}, {"lanes": 3}]),
    st.sampled_from(["3KB", "20KB", "1MB"]),
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.sampled_from([None, dict]),
)
def test_every_token_comes_once_in_full_rows_on_any_topology(stored, width, rows, eos, order, buffer, legs, transform):
    records, pack = sb.Records(stored, fields=["tokens"]), sb.Pack(width, rows=rows, cut=True, eos=eos)
    batches, state = [], None
    for number, ranks in enumerate(legs, 1):
        options = {"world_size": ranks, "buffer_size": buffer, "transform": transform, **order}
        loaders = [sb.DataLoader(sb.BatchStream(records, pack, rank=rank, **options)) for rank in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        steps = zip(*loaders, strict=True)
        for step in steps if number == len(legs) else [next(steps)]:
            batches += step
        state = loaders[0].state_dict()
    assert sorted(tokens_by_record(batches)) == every_token(eos)
    assert all(batch.tokens.shape == (rows, width) for batch in batches)
    assert len(batches) - sum(ranks - 1 for ranks in legs) <= -(-len(every_token(eos)) // (rows * width))


@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("transform", [None, dict, lambda r: {name: torch.from_numpy(v) for name, v in r.items()}])
def test_aligned_fields_are_cut_alike(stored, transform, collate):
    pack = sb.Pack(16, rows=3, cut=True, eos=EOS)
    batches = list(sb.BatchStream(stored, pack, length="tokens", shuffle=False, transform=transform, collate=collate))

    def joined(name, axis=0):
        if collate:
            return np.concatenate([piece[name] for pieces in batches for piece in pieces], axis).T
        return np.concatenate([batch[name].movedim(1 + axis, 1)[batch.mask("tokens")] for batch in batches])

    ids, tokens = np.array(every_token(EOS)).T
    empty = np.array(LENGTHS)[ids] == 0
    assert (joined("tokens") == tokens).all() and (joined("weight") == ids * ~empty).all()
    assert (joined("labels") == np.where((ids % 2 == 1) | empty, tokens, -100)).all()
    assert (np.where(tokens == EOS, np.roll(tokens, 1) * ~empty, tokens) == joined("mel", 1).T).all()


def test_eos_is_never_doubled_and_always_fits(tmp_path):
    records = [{"tokens": np.array(tokens, np.uint8)} for tokens in ([1, 2, 9], [3], [4, 9])]
    for source in (records, write(tmp_path / "data", records)):
        for eos, wanted in ((9, [1, 2, 9, 3, 9, 4, 9]), (256, [1, 2, 9, 256, 3, 256, 4, 9, 256])):
            batches = list(sb.BatchStream(source, sb.Pack(2, cut=True, eos=eos), shuffle=False))
            assert [token for batch in batches for token in batch.tokens[batch.mask("tokens")].tolist()] == wanted
            assert len({batch.tokens.dtype for batch in batches}) == 1


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("buckets", ["auto", None])
@pytest.mark.parametrize("pack", [sb.Pack(16, rows=2, cut=True), sb.Pack(16, rows=2, oversize="split")], ids=str)
def test_a_long_record_is_transformed_once(tmp_path, pack, buckets, threads):
    lines = (json.dumps({"n": n, "tokens": tokens_of(n, length).tolist()}) for n, length in enumerate(LENGTHS))
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    calls = []

    def transform(record):
        calls.append(record["n"])
        return record

    for function in (transform, None):
        stream = sb.BatchStream(tmp_path / "rows.jsonl", pack, length="tokens", transform=function, buckets=buckets)
        loader = sb.DataLoader(stream, threads=threads) if threads else stream
        assert sorted(tokens_by_record(loader)) == every_token(None)
    assert Counter(calls) == Counter(range(len(LENGTHS)))


@pytest.mark.parametrize("collate", [None, list])
def test_a_dataset_is_asked_for_a_long_record_once(collate):
    calls = []

    class Dataset:
        def __len__(self):
            return len(LENGTHS)

        def __getitem__(self, number):
            calls.append(number)
            return {"tokens": tokens_of(number, LENGTHS[number])}

    stream = sb.BatchStream(Dataset(), sb.Pack(16, rows=2, cut=True), collate=collate)
    calls.clear()
    batches = list(stream)
    assert sorted(calls) == list(range(len(LENGTHS)))
    assert collate or sorted(tokens_by_record(batches)) == every_token(None)


def test_text_is_cut_by_the_tokens_that_a_transform_makes():
    records = [{"text": "word " * length} for length in LENGTHS]
    pack = sb.Pack(32, cut=True, eos=0)
    stream = sb.BatchStream(records, pack, length="text", transform=lambda r: {"text": [1] * len(r["text"].split())})
    assert len(stream) == -(-(sum(LENGTHS) + len(LENGTHS)) // 32)
    assert sum(batch.text.sum() for batch in stream) == sum(LENGTHS)


def test_mistakes_are_refused(stored):
    with pytest.raises(ValueError, match="add cut=True"):
        sb.Pack(16, eos=0)
    with pytest.raises(ValueError, match="flat array of token ids"):
        next(iter(sb.BatchStream(stored, sb.Pack(16, cut=True, eos=0), length="weight")))
    with pytest.raises(ValueError, match="outgrown"):
        options = {"length": "tokens", "transform": lambda record: {"tokens": np.append(record["tokens"], 1)}}
        next(iter(sb.BatchStream(stored, sb.Pack(16, cut=True), **options)))


def weighted(first, second, **options):
    return sb.mix([sb.Records(MadeUp([np.asarray(lengths)], 100)) for lengths in (first, second)], [3, 1], **options)


@pytest.mark.parametrize("by", ["records", "length"])
def test_the_epochs_of_a_weighted_mixture_are_equally_long_and_hardly_padded(by):
    source = weighted(token_lengths(30_000), token_lengths(9000, seed=1), epoch_size=20_000, by=by)
    loader = sb.DataLoader(sb.BatchStream(source, sb.Pack(1024, rows=2, cut=True), length="a"))
    lengths = set()
    for epoch in (0, 1, 2, 5000):
        loader.set_epoch(epoch)
        lengths.add(len(loader))
    assert len(lengths) == 1
    assert sum(batch.lengths["a"].sum().item() for batch in loader) > 0.999 * 2048 * lengths.pop()


@pytest.mark.parametrize("how", [{"cut": True}, {"oversize": "split"}], ids=str)
@pytest.mark.parametrize("lengths", [[8] * 6, [80, 161, 33, 240, 16, 85]], ids=["full rows", "long"])
def test_a_weighted_mixture_of_rows_that_cannot_be_split_further(how, lengths):
    stream = sb.BatchStream(weighted(lengths * 5, lengths * 4, epoch_size=20), sb.Pack(8, **how), length="a")
    loader = sb.DataLoader(stream)
    for _ in range(3):
        assert len(loader) == len(list(iter(loader)))


def test_rows_that_are_longer_than_every_record_take_just_the_rest_of_a_begun_one(stored):
    first, second = (
        sb.DataLoader(sb.BatchStream(stored, size, length="tokens"))
        for size in (sb.Pack(7, cut=True), sb.Pack(400, oversize="split"))
    )
    before = tokens_by_record(islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert len(pairs := before + tokens_by_record(second)) == len(set(pairs)) == sum(LENGTHS)
