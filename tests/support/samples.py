"""Small datasets whose contents can be checked from a record's id, and functions that workers can import."""

import numpy as np

import streambatch as sb


def tokens_of(number, length):
    return (np.arange(length) + 1000 * number + 1).astype(np.int32)


def write(folder, records, **options):
    with sb.ShardWriter(folder, **options) as writer:
        writer.write_all(records)
    return folder


def write_tokens(folder, lengths, **options):
    records = ({"id": number, "tokens": tokens_of(number, length)} for number, length in enumerate(lengths))
    return write(folder, records, **{"block_size": "30KB", "shard_size": "200KB", **options})


def checked_ids(batches):
    """The ids in the order of delivery, after checking that each came with its own tokens and zeros for padding."""
    ids = []
    for batch in batches:
        numbers, lengths = batch["id"].tolist(), batch.lengths["tokens"].tolist()
        wanted = np.concatenate([tokens_of(number, length) for number, length in zip(numbers, lengths, strict=True)])
        assert np.array_equal(batch.tokens[batch.mask("tokens")], wanted)
        assert not batch.tokens[~batch.mask("tokens")].any()
        assert batch.record_ids.tolist() == numbers
        ids += numbers
    return ids


def plain(batches):
    return [{name: v.tolist() if hasattr(v, "tolist") else v for name, v in batch.items()} for batch in batches]


def with_noise(record, rng):
    return {**record, "noise": rng.random()}


def ids_only(records):
    return [record["id"] for record in records]
