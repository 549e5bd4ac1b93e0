"""`on_error="skip"` with transforms, its limit, and steps that have no records left."""

import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support.samples import write

import streambatch as sb


def failing(ids, action):
    def transform(record):
        return action() if record["id"] in ids else {"id": record["id"], "x": np.ones((len(record["tokens"]), 2))}

    return transform


@pytest.mark.parametrize("action", [lambda: None, lambda: 1 / 0, lambda: Image.open(io.BytesIO(b"junk"))])
def test_a_transform_can_leave_a_record_out(data, caplog, action):
    loader = sb.DataLoader(sb.BatchStream(data, 8, transform=failing({7, 300}, action), on_error="skip"))
    batches = list(loader)
    assert sorted(number for batch in batches for number in batch.id.tolist()) == sorted({*range(400)} - {7, 300})
    assert all(batch.record_ids.tolist() == batch.id.tolist() for batch in batches)
    assert loader.stats().skipped == sum(batch.skipped for batch in batches) == 2 and "record 300" in caplog.text


@pytest.mark.parametrize(
    "error",
    [MemoryError(), ImportError("a"), OSError("b"), FileNotFoundError(2, "c"), torch.OutOfMemoryError("out of memory")],
)
def test_trouble_with_the_machine_is_never_skipped(data, error):
    def action():
        raise error

    with pytest.raises(type(error)):
        list(sb.BatchStream(data, 8, transform=failing({7}, action), on_error="skip"))


@pytest.mark.parametrize(("records", "most"), [(400, 200), (3000, 1000), (12_000, 1200)])
def test_skipping_has_a_limit(records, most):
    def count(lost):
        transform = lambda record: None if record[0] < lost else record  # noqa: E731
        source = [(number,) for number in range(records)]
        return sum(
            len(batch[0]) for batch in sb.BatchStream(sb.Records(source), 200, transform=transform, on_error="skip")
        )

    assert count(most) == records - most
    with pytest.raises(sb.DataError, match=f'limit of {most:,}; on_error="skip"'):
        count(most + 1)


def test_one_lost_block_may_be_all_that_a_worker_has_but_not_all_data(tmp_path):
    folder = write(tmp_path / "data", ({"id": number} for number in range(40)), shard_size="10KB")
    shards = sorted(folder.glob("*.tar*"))
    streams = [sb.BatchStream(folder, 2, rank=rank, world_size=4, on_error="skip") for rank in range(4)]
    assert len(shards) > 2
    shutil.move(shards[0], tmp_path)
    assert 20 <= sum(len(batch.id) for stream in streams for batch in stream) < 40
    for shard in shards[1:]:
        shutil.move(shard, tmp_path)
    with pytest.raises(sb.DataError, match="skip"):
        next(iter(sb.BatchStream(folder, 2, rank=0, world_size=4, on_error="skip")))


def by_hand(records):
    return torch.tensor([record["id"] for record in records]), {"names": [str(record["id"]) for record in records]}


def test_a_step_without_records_has_the_fields_of_the_others(data):
    def first_two(collate):
        options = {"transform": failing({0, 1}, lambda: None), "collate": collate, "on_error": "skip"}
        return list(sb.BatchStream(sb.Records(data)[:20], 2, shuffle=False, **options))[:2]

    empty, full = first_two(sb.Collate(axis=1, dtype="float16", masks={"mask": "x"}, offsets={"starts": "x"}))
    assert {name: value.dtype for name, value in empty.items()} == {name: value.dtype for name, value in full.items()}
    assert empty.x.shape[1:] == (0, 2) and empty.starts.tolist() == [0] and empty.skipped == 2
    assert len(empty.id) == len(empty.record_ids) == len(empty.mask("x")) == len(empty.lengths["x"]) == 0
    assert first_two(sb.Collate(mode="concat"))[0].x.shape == (0, 2) and first_two(list)[0] == []
    ids, more = first_two(by_hand)[0]
    assert ids.shape == (0,) and ids.dtype == torch.int64 and more == {"names": []}
