"""The datasets and streams that are held to what version 0.1.0 did. Only names that it has may be used here."""

import hashlib
import math
import os
import shutil
from itertools import islice
from pathlib import Path

import numpy as np

import streambatch as sb

FILES = Path(__file__).with_name("files")
EXPECTED = Path(__file__).with_name("expected.json")
OWN = ("values-zstd", "values-plain", "tokens", "large", "small")
SHARDS = {"jsonl": "*.jsonl", "jsonl-gzip": "*.jsonl.gz", "parquet": "*.parquet", "audio": "*.tar"}
SHARDS |= {"chains-gzip": "*.jsonl.gz", "chains-parquet": "*.parquet"}  # these are read front to back
FOREIGN = tuple(SHARDS)


def scattered(count, limit, salt=0):
    """Numbers below `limit` that look random, the small ones more common, and are the same with any numpy."""
    words = np.frombuffer(hashlib.shake_128(bytes([salt])).digest(2 * count), "<u2").astype(np.int64)
    return words * words * limit >> 32


def count_words(record):
    return len(record["text" if "text" in record else "txt"].split())


def set_times(folder):
    """A shared index holds its files' modification times, which git does not keep."""
    for path in folder.rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))


def lay_out(folder):
    """Copy the committed files, and add one that is too large to commit."""
    shutil.copytree(FILES, folder, dirs_exist_ok=True)
    lengths = 2 + scattered(50_000, 12)
    text = np.full(lengths.sum(), ord("x"), np.uint8)
    text[np.cumsum(lengths) - 1] = ord("\n")
    (folder / "lines.txt").write_bytes(text.tobytes())
    set_times(folder)
    return folder


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def contents(records):
    """A digest of each field's values, with their types."""

    def typed(value):
        if hasattr(value, "dtype"):
            return str(value.dtype), tuple(value.shape), value.tolist(), getattr(value, "sample_rate", None)
        return value

    rows = list(records)
    return {name: digest([typed(row.get(name, "missing")) for row in rows]) for name in sorted(records.fields)}


def summary(batches, most=None):
    """How many batches there are, and a digest of their records. Tokens tell the pieces of a record apart."""
    seen = [
        (batch.record_ids.tolist(), batch.sources.tolist() if batch.sources is not None else None)
        + ((batch["tokens"].tolist(),) if "tokens" in batch else ())
        for batch in islice(batches, most)
    ]
    return f"{len(seen)} batches #{digest(seen)}"


def tokens(folder):
    return sb.Records(folder / "tokens")


def thirds(weights, **options):
    return lambda folder: sb.mix(
        [tokens(folder)[:400], tokens(folder)[400:580], tokens(folder)[580:]], weights, **options
    )


def foreign(name, **options):
    """The files themselves, so that they are indexed anew."""
    return lambda folder: sb.Records(folder / name / SHARDS[name], **options)


def large(copies=1):
    return lambda folder: sb.mix([sb.Records(folder / "large")] * copies)


def large_and_small(small, **options):
    return lambda folder: sb.mix([sb.Records(folder / "large"), sb.Records(folder / "small")[:small]], **options)


def tiny_source(folder):
    return sb.mix([lines(5000)(folder), lines(1)(folder)], [1, 1], epoch_size=4000)


def chains(folder):
    return sb.mix([sb.Records(folder / "chains-gzip", fields=["id"])] * 12)


def lines(count):
    return lambda folder: sb.Records(folder / "lines.txt")[:count]


def millions(more):
    return lambda folder: sb.mix([lines(50_000)(folder)] * 40 + [lines(more)(folder)])


def mixed_lines(epoch_size):
    return lambda folder: sb.mix([lines(50_000)(folder), lines(700)(folder)], [9, 1], epoch_size=epoch_size)


def filtered(folder):
    return tokens(folder).filter(lambda r: r.length("tokens") > 3).split([0.8, 0.2], seed=3)[0][5::2]


def case(source, size, length=None, buffer_size=300_000, **options):
    def stream(folder, rank, ranks):
        data = folder / source if isinstance(source, str) else source(folder)
        settings = {"length": length, "buffer_size": buffer_size, "seed": 5, **options}
        return sb.BatchStream(data, size, rank=rank, world_size=ranks, **settings)

    return stream


BUDGET = sb.TokenBudget(600)
UNSTEADY = sb.TokenBudget(30)  # without buckets, its number of batches varies much from one shuffle to the next

RESUMED = {
    "fixed": case("tokens", 16, "tokens"),
    "fixed without lengths": case("tokens", 7),
    "fixed, drop_last": case("tokens", 16, "tokens", drop_last=True),
    "fixed, uneven": case("tokens", 16, even_steps=False),
    "fixed, stored order": case("tokens", 16, "tokens", shuffle=False),
    "fixed, two lengths": case("tokens", 8, ["tokens", "seconds"]),
    "exact buckets": case("tokens", 4, "tokens", buckets="exact"),
    "listed": case("tokens", [5, 9, 12], "tokens"),
    "listed, stored order, drop_last": case("tokens", [5, 9, 12], shuffle=False, drop_last=True),
    "per bucket": case("tokens", {10: 16, 50: 8, math.inf: 4}, "tokens"),
    "budget": case("tokens", BUDGET),
    "budget, drop_last": case("tokens", BUDGET, drop_last=True),
    "budget with options": case(
        "tokens",
        sb.TokenBudget(200, max_records=9, oversize="alone", strict=False, quadratic=50),
        collate=sb.Collate(pad_to_multiple=8),
    ),
    "budget, concatenated": case("tokens", BUDGET, collate=sb.Collate(mode="concat")),
    "budget, two lengths": case("tokens", sb.TokenBudget({"tokens": 600, "seconds": 30.5})),
    "budget, explicit buckets": case("tokens", BUDGET, buckets=[10, 50]),
    "budget, static shapes": case("tokens", BUDGET, buckets=[10, 50], pad_to_bucket=True, drop_last=True),
    "budget, lanes": case("tokens", BUDGET, lanes=4),
    "budget, lanes, no buckets": case("tokens", BUDGET, lanes=6, buckets=None),
    "pack": case("tokens", sb.Pack(256, rows=2)),
    "pack, split": case("tokens", sb.Pack(48, rows=8, oversize="split")),
    "pack, no buckets": case("tokens", sb.Pack(64, rows=8, oversize="split"), buckets=None),
    "union": case(thirds(None), BUDGET),
    "mixture": case(thirds([2, 1, 1], epoch_size=500), 16, "tokens"),
    "mixture by length": case(thirds([1, 2, 0], by="length"), BUDGET),
    "mixture by seconds": case(thirds([3, 2, 1], by="length"), 16, "seconds"),
    "mixture, pack, split": case(thirds([2, 1, 1]), sb.Pack(48, rows=8, oversize="split")),
    "mixture, exact buckets": case(thirds([2, 1, 1]), 4, "tokens", buckets="exact", drop_last=True),
    "filter and split": case(filtered, 6, "tokens"),
    "jsonl": case(foreign("jsonl"), 8, "text", 10_000),
    "jsonl, a function's lengths": case(foreign("jsonl", lengths={"words": count_words}), 8, "words", 10_000),
    "jsonl, shared index": case("jsonl", 8, "words", 10_000),
    "gzip": case(foreign("jsonl-gzip"), BUDGET, "tokens", 10_000),
    "gzip, shared index": case("jsonl-gzip", 8, "words", 10_000),
    "parquet": case(foreign("parquet"), BUDGET, "tokens", 10_000),
    "parquet, shared index": case("parquet", 8, "words", 10_000),
    "gzip chains": case(foreign("chains-gzip", fields=["id"]), 2, None, "2MB"),
    "parquet chains, shared index": case("chains-parquet", 2, "words", "2MB"),
    "audio": case(foreign("audio"), 2, "flac.duration", 30_000),
    "audio, shared index": case("audio", 2, "words", 30_000),
    "large records on demand": case(large(), 4, "x", 1_000_000),
    "large records in buffers": case(large(), 4, None, 1_000_000),
}
"""Streams whose whole epochs are pinned, and whose states are resumed."""

SAMPLED = {
    **{f"{count} lines": case(lines(count), UNSTEADY, "text", buckets=None, seed=0) for count in (20_000, 20_001)},
    **{f"{2_000_000 + more} lines": case(millions(more), BUDGET, "text", "20MB") for more in (0, 1)},
    **{f"mixture of {size}": case(mixed_lines(size), BUDGET, "text", 10**7) for size in (9000, 250_000, 1_100_000)},
    "lines in one buffer": case(lines(30_000), 2, "text", 10**8),
    **{f"chains, {size}": case(chains, 2, None, size) for size in ("5MB", "79MB", "80MB", "1GB")},
    "a buffer of 8,192 large records": case(large(90), 4, "x", "30MB"),
    "just too few large records in a buffer": case(large(4), 4, "x", "76MB"),
    "just enough large records in a buffer": case(large(4), 4, "x", "80MB"),
    "large records and a little under a tenth of others": case(large_and_small(80), 4, "x", "1MB"),
    "large records and a little over a tenth of others": case(large_and_small(83), 4, "x", "1MB"),
    "a mixture of large and small records": case(large_and_small(90, weights=[1, 2]), 3, None, "500KB"),
    "a mixture in many buffers": case(mixed_lines(6999), 1, None, "150KB"),
    "a mixture with a tiny source": case(tiny_source, 4, None, "1MB"),
    "neighbouring large records": case(large(4), 4, None, "1GB"),
}
"""Streams that reach the limits which only much data reaches. The first batches of one of many ranks are pinned."""

# The ranks, workers and steps by which the saved states were reached.
ONE_LEG = [(3, 2, 3)]
SEVERAL_LEGS = [(3, 3, 2), (1, 0, 2), (2, 2, 3)]
ON_SEVERAL_LEGS = ("fixed", "listed", "budget", "budget, lanes", "pack, split", "mixture")

EPOCH = 2


def start_epoch(loader, epoch):
    """Only a state of version 1 brings back its plan."""
    loader.load_state_dict(loader.state_dict() | {"version": 1, "epoch": epoch, "legs": [], "plan": None})


def whole_epoch(stream, folder, ranks=3):
    loaders = [sb.DataLoader(stream(folder, rank, ranks)) for rank in range(ranks)]
    for loader in loaders:
        start_epoch(loader, EPOCH)
    return [summary(loader) for loader in loaders]


def first_batches(stream, folder):
    loader = sb.DataLoader(stream(folder, 1, 3))
    start_epoch(loader, 0)
    return [len(loader), summary(loader, 20)]


def later_epochs(folder):
    """The start of many epochs, some of which need too many batches at first and are shuffled again."""
    loader, starts = sb.DataLoader(case(lines(300), UNSTEADY, "text", buckets=None)(folder, 0, 1)), []
    for epoch in range(8, 48):
        start_epoch(loader, epoch)
        starts.append(summary(loader, 2))
    return digest(starts)


def resumed(stream, folder, state, rank, ranks, workers=0):
    loader = sb.DataLoader(stream(folder, rank, ranks), num_workers=workers)
    loader.load_state_dict(state)
    return loader
