import numpy as np
import pytest
from support.samples import tokens_of, write

import streambatch as sb


@pytest.fixture(scope="module")
def labelled(tmp_path_factory, lengths):
    records = (
        {
            "tokens": tokens_of(i, n),
            "labels": -tokens_of(i, n),
            "mel": np.tile(tokens_of(i, n), (2, 1)),
            "y": np.ones(3),
        }
        for i, n in enumerate(lengths)
    )
    return write(tmp_path_factory.mktemp("labelled") / "data", records)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("transform", [None, dict])
def test_records_share_rows(labelled, lengths, side, transform):
    collate = sb.Collate(pad_side=side, segments={"segment_ids": "tokens"})
    stream = sb.BatchStream(labelled, sb.Pack(128, rows=3), length="tokens", collate=collate, transform=transform)
    seen = []
    for batch in sb.DataLoader(stream, num_workers=2):
        ids, mask = batch.record_ids.tolist(), batch.mask("tokens")
        assert batch.tokens.shape == (3, 128) and batch.mel.shape == (3, 2, 128) and batch.y.shape == (len(ids), 3)
        assert (batch.labels == (-batch.tokens).masked_fill(~mask, -100)).all()
        assert (batch.mel[:, 1] == batch.tokens).all() and (mask == (batch.tokens > 0)).all()
        assert (batch.positions("tokens") == (batch.tokens - 1) % 1000 * mask).all()
        assert (batch.record_ids[batch.segment_ids[mask] - 1] == batch.tokens[mask] // 1000).all()
        assert batch.offsets("tokens").diff().tolist() == lengths[ids].tolist()
        seen += ids
    assert sorted(seen) == list(range(400))


@pytest.mark.parametrize("ranks", [1, 3])
def test_long_records_are_split_into_pieces_seen_once(labelled, lengths, ranks):
    pack, wanted = sb.Pack(16, rows=4, oversize="split"), np.concatenate(list(map(tokens_of, range(400), lengths)))
    options = [{"length": "tokens", "rank": rank, "world_size": ranks} for rank in range(ranks)]
    batches = [batch for one in options for batch in sb.BatchStream(labelled, pack, **one)]
    assert all(batch.tokens.shape == (4, 16) for batch in batches)
    assert all((batch.labels == (-batch.tokens).masked_fill(~batch.mask("tokens"), -100)).all() for batch in batches)
    assert np.array_equal(np.sort(np.concatenate([batch.tokens[batch.mask("tokens")] for batch in batches])), wanted)
    pieces = [r for one in options for records in sb.BatchStream(labelled, pack, collate=list, **one) for r in records]
    assert np.array_equal(np.sort(np.concatenate([-piece["labels"] for piece in pieces])), wanted)


def test_records_that_do_not_fit_are_errors(labelled):
    with pytest.raises(ValueError, match=r"record \d+ .* length of 60, above a row of 32.*oversize=\"split\""):
        sb.BatchStream(labelled, sb.Pack(32))
    for pack in (sb.Pack(64, rows=2), sb.Pack(16, oversize="split")):
        with pytest.raises(ValueError, match="outgrown"):
            list(sb.BatchStream(labelled, pack, transform=lambda record: {"tokens": np.tile(record["tokens"], 2)}))


def test_lists_are_split_alike_for_a_collate_function(labelled, lengths):
    def as_lists(record):
        return {"tokens": record["tokens"].tolist(), "labels": record["labels"].tolist()}

    pack = sb.Pack(16, oversize="split")
    pieces = [r for records in sb.BatchStream(labelled, pack, transform=as_lists, collate=list) for r in records]
    assert all(piece["labels"] == [-token for token in piece["tokens"]] for piece in pieces)
    assert sum(len(piece["labels"]) for piece in pieces) == lengths.sum()
    with pytest.raises(ValueError, match="need the length field 'tokens' to be an array"):
        list(sb.BatchStream(labelled, pack, transform=lambda record: {"x": 1}, collate=list))
    stream = sb.BatchStream(
        labelled, pack, length=("mel", -1), transform=lambda record: {"mel": record["mel"].tolist()}, collate=list
    )
    assert sum(np.shape(piece["mel"])[1] for pieces in stream for piece in pieces) == lengths.sum()
