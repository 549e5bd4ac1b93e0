import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support.samples import checked_ids, plain, tokens_of, write, write_tokens

import streambatch as sb


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    """JSON Lines whose records are twice as long as those of `data`, with int64 tokens."""
    file = tmp_path_factory.mktemp("lines") / "data.jsonl"
    file.write_text("".join(json.dumps({"tokens": tokens_of(i, 60).tolist(), "id": i}) + "\n" for i in range(90)))
    return file


def drawn(batches):
    checked_ids(batches)
    return [pair for b in batches for pair in zip(b.sources.tolist(), b.record_ids.tolist(), strict=True)]


def test_without_weights_it_is_the_union(data, lines):
    every = [(0, i) for i in range(400)] + [(1, i) for i in range(90)]
    batches = list(sb.DataLoader(sb.BatchStream(sb.mix([data, lines]), 8), num_workers=2))
    assert sorted(drawn(batches)) == every and {str(batch.tokens.dtype) for batch in batches} == {"torch.int64"}
    assert drawn(list(sb.BatchStream(sb.mix([data, lines]), 8, shuffle=False))) == every


def test_weights_hold_each_epoch_and_sources_run_through_before_repeating(data):
    first, second = sb.Records(data)[:300], sb.Records(data)[300:]
    loader = sb.DataLoader(sb.BatchStream(sb.mix([first, second], [0.75, 0.25], epoch_size=160), sb.TokenBudget(300)))
    seen, steps = Counter(), len(loader)
    for _ in range(5):
        batches = list(loader)
        assert len(batches) == steps and Counter(source for source, _ in drawn(batches)) == {0: 120, 1: 40}
        seen.update(drawn(batches))
    assert len(seen) == 400 and set(seen.values()) == {2}


def test_weights_can_count_tokens(data, lines):
    tokens = np.zeros(2)
    for batch in sb.BatchStream(sb.mix([data, lines], [1, 1], by="length"), 16, length="tokens"):
        np.add.at(tokens, batch.sources, batch.lengths["tokens"].numpy())
    assert abs(tokens[0] - tokens[1]) <= 60


def test_a_mixture_resumes_on_another_topology(data, lines):
    def loader(**options):
        source = sb.mix([data, lines], [1, 1], epoch_size=500)
        return sb.DataLoader(sb.BatchStream(source, sb.Pack(128, rows=2), buffer_size="200KB", **options))

    before = [loader(rank=rank, world_size=3) for rank in range(3)]
    seen = drawn([batch for one in before for batch in islice(one, 7)])
    after, again = loader(), loader()
    after.load_state_dict(before[0].state_dict())
    again.load_state_dict(before[1].state_dict())
    rest = list(after)
    assert sorted(seen + drawn(rest)) == sorted(drawn(list(loader()))) and plain(rest) == plain(again)


def test_a_source_of_weight_zero_is_left_out(data, lines):
    assert {source for source, _ in drawn(list(sb.BatchStream(sb.mix([lines, data], [0, 1]), 50)))} == {1}


def test_mistakes_are_refused_up_front(data, tmp_path):
    with pytest.raises(ValueError, match=r"source 0 and source 1 .* 'id', 'tokens' and the second 'id'"):
        sb.mix([data, write(tmp_path / "a", [{"id": 1}])])
    with pytest.raises(ValueError, match=r"'tokens' is int32 array .* in the first and float64 array .* second"):
        sb.mix([data, write(tmp_path / "b", [{"id": 1, "tokens": [0.5]}])])
    for weights in ([1], [1, -1], [0, 0], [1, float("nan")]):
        with pytest.raises(ValueError, match="weights"):
            sb.mix([data, data], weights)
    with pytest.raises(ValueError, match="source 1 would never be drawn"):
        sb.BatchStream(sb.mix([data, write_tokens(tmp_path / "c", [1])], [1000, 1], epoch_size=10), 2)
    with pytest.raises(ValueError, match="needs BatchStream"):
        sb.BatchStream(sb.mix([data, data], [1, 1], by="length"), 2)


def test_a_buffer_far_smaller_than_a_record(tmp_path):
    source = write_tokens(tmp_path, [500_000] * 6)
    stream = sb.BatchStream(sb.mix([source, source], [1, 2]), 1, buffer_size=1)
    assert Counter(source for source, _ in drawn(list(stream))) == {0: 4, 1: 8}
