"""Records that are blocks of their own, and so noisy that their frames hold them raw."""

import shutil

import numpy as np
import pytest
import torch
from support.samples import write

import streambatch as sb
from streambatch.formats import raw_frames

COUNT = 60


def record(number, dtype="float32"):
    random = np.random.default_rng(number)
    frames = random.standard_normal((random.integers(520, 5000), 16)).astype(dtype)
    return {"id": number, "frames": frames, "half": torch.full([number % 3], 1.5, dtype=torch.bfloat16)}


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("noise") / "data", map(record, range(COUNT)), shard_size="3MB")
    index = sb.Records(folder).index
    assert raw_frames.hold_raw_content(index.shards, index.blocks)
    return folder


def checked_ids(batches, collate):
    ids = []
    for batch in batches:
        wanted = collate([record(number) for number in batch.id.tolist()])
        torch.testing.assert_close(dict(batch), dict(wanted), rtol=0, atol=0)
        assert batch.frames.is_contiguous() and torch.equal(batch.mask("frames"), wanted.mask("frames"))
        ids += batch.id.tolist()
    return sorted(ids)


@pytest.mark.parametrize("options", [{}, {"pad_side": "left", "pad_value": -1, "dtype": "float64"}, {"mode": "concat"}])
@pytest.mark.parametrize(("buffer_size", "workers"), [("1MB", 0), ("16MB", 0), ("256MB", 0), ("16MB", 2)])
def test_batches_are_those_of_the_records(noise, options, buffer_size, workers):
    collate = sb.Collate(**options)
    stream = sb.BatchStream(noise, 7, length="frames", buffer_size=buffer_size, collate=collate)
    assert checked_ids(list(sb.DataLoader(stream, num_workers=workers)), collate) == list(range(COUNT))


def test_a_transform_gets_records_that_it_may_change(noise):
    def zeroed(found):
        np.testing.assert_array_equal(found["frames"], record(found["id"])["frames"], strict=True)
        assert found["half"].dtype == torch.bfloat16
        found["frames"][:] = 0
        return found

    twice = sb.mix([sb.Records(noise)], weights=[1], epoch_size=2 * COUNT)
    stream = sb.BatchStream(twice, 7, length="frames", buffer_size="2MB", transform=zeroed)
    assert sum(len(batch.id) for batch in stream) == 2 * COUNT


def test_records_that_a_mixture_repeats_from_load_to_load_are_read_once(noise):
    records = sb.Records(noise)
    mixture = sb.mix([records[:3], records[3:]], weights=[1, 1], epoch_size=40)
    loader = sb.DataLoader(sb.BatchStream(mixture, 3, shuffle=False, buffer_size="1MB"))
    ids = checked_ids(loader, sb.Collate())
    assert len(ids) == 40
    assert loader.stats().bytes_read == records.index.blocks.size[np.unique(ids)].sum()


def test_a_mixture_widens_them(noise, tmp_path):
    wide = write(tmp_path, (record(number, "float64") for number in range(10)))
    stream = sb.BatchStream(sb.mix([sb.Records(noise), sb.Records(wide)]), 7, length="frames", buffer_size="2MB")
    for batch in stream:
        for frames, number, source in zip(batch.frames, batch.id.tolist(), batch.sources.tolist(), strict=True):
            wanted = record(number, "float64" if source else "float32")["frames"].astype("float64")
            np.testing.assert_array_equal(frames[: len(wanted)].numpy(), wanted, strict=True)


@pytest.mark.parametrize("place", [4, 15, 2000, 17 + 131_072, 20 + 2 * 131_072 + 1, -1])
def test_a_flipped_bit_in_the_framing_or_the_content_is_noticed(noise, tmp_path, place):
    index = sb.Records(shutil.copytree(noise, tmp_path / "data")).index
    number = int(index.blocks.size.argmax())
    block, shard = index.blocks[number], tmp_path / "data" / index.shards.names[index.blocks.shard[number]]
    data = bytearray(shard.read_bytes())
    data[block.offset + place % block.size] ^= 1
    shard.write_bytes(data)
    with pytest.raises(sb.DataError, match=shard.name):
        list(sb.BatchStream(tmp_path / "data", 7, length="frames"))
    rest = sb.BatchStream(tmp_path / "data", 7, length="frames", on_error="skip")
    assert checked_ids(rest, sb.Collate()) == [other for other in range(COUNT) if other != number]
