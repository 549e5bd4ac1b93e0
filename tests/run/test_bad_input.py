import shutil

import pytest
from support.samples import checked_ids, ids_only
from torch.utils.data import DataLoader as TorchLoader

import streambatch as sb


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (0, {}, "batch_size must be at least 1, not 0"),
        ([3, -1], {}, "listed batch size must be at least 1, not -1"),
        ([], {}, "empty"),
        (2.5, {}, "whole number"),
        ("64", {}, "whole number"),
        (4, {"length": "token"}, "did you mean 'tokens'"),
        (4, {"length": ("tokens", 1)}, "no axis 1"),
        (4, {"length": "tokens", "buckets": "exakt"}, "did you mean 'exact'"),
        (4, {"length": "tokens", "buckets": [8, 4]}, "increasing"),
        (4, {"buckets": "exact"}, "need length="),
        ([4, 5], {"length": "tokens", "buckets": [8]}, "listed batch sizes"),
        ([4, 5], {"lanes": 2}, "lanes"),
        ({8: 4}, {"length": "tokens"}, "above the last bucket"),
        (4, {"length": "tokens", "pad_to_bucket": True}, "explicit buckets"),
        (4, {"buffer_size": "1 gigs"}, "not a size"),
        (4, {"buffer_size": 0}, "at least 1"),
        (4, {"shuffle": "False"}, "shuffle='False'"),
        (4, {"on_error": "ignore"}, "'raise', 'skip'"),
        (4, {"rank": 2, "world_size": 2}, "below world_size"),
        (4, {"rank": 1}, "both rank and world_size"),
        (4, {"collate": sb.Collate(fields={"label": {"pad_value": 1}})}, "names the field 'label'"),
        (
            sb.TokenBudget(59),
            {},
            r"record \d+ \(.*\.tar.*\) has a 'tokens' length of 60, above TokenBudget\(59\); raise",
        ),
        (sb.TokenBudget(60), {"collate": sb.Collate(pad_to_multiple=8)}, "charged as 64"),
        (sb.TokenBudget({"id": 999}), {"length": "tokens"}, "limits 'id'"),
    ],
)
def test_bad_arguments(data, size, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sb.BatchStream(data, size, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sb.TokenBudget(0), "above zero"),
        (lambda: sb.TokenBudget(9, oversize="allone"), "did you mean 'alone'"),
        (lambda: sb.Pack(8, rows=0), "rows must be at least 1"),
        (lambda: sb.Collate(mode="cat"), "did you mean 'concat'"),
        (lambda: sb.Collate(dtype="flaot32"), "not a dtype"),
        (lambda: sb.Collate(fields={"x": {"pad_vlaue": 1}}), "did you mean 'pad_value'"),
        (lambda: sb.Collate(mode="concat", pad_to_multiple=8), "would do nothing"),
        (lambda: sb.Collate(mode="concat", axis=1, length_axis=2), "contradict"),
        (lambda: sb.Collate(masks=["tokens"]), "must be a dict by field name"),
        (lambda: sb.Collate(fields={"x": {"dtype": "int64"}})([{"x": "text"}]), "stay in a list"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_empty_sources_and_epochs(data):
    with pytest.raises(ValueError, match="no records"):
        sb.BatchStream(sb.Records(data)[:0], 4)
    with pytest.raises(ValueError, match="the epoch is empty"):
        len(sb.BatchStream(data, 401, drop_last=True))
    for rank in range(4):
        loader = sb.DataLoader(sb.BatchStream(sb.Records(data)[:10], 1, rank=rank, world_size=4), num_workers=1)
        with pytest.raises(ValueError, match=r"drop_last.*even_steps"):
            next(iter(loader))


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_not_batched_again(data, workers):
    stream = sb.BatchStream(data, 4)
    for dataset in (stream, stream + stream, sb.BatchStream(data, 4, collate=ids_only)):
        with pytest.raises(TypeError, match="batch_size=None"):
            next(iter(TorchLoader(dataset, num_workers=workers)))
    assert len(next(iter(TorchLoader(stream, batch_size=3, collate_fn=list, num_workers=workers)))) == 3
    with pytest.raises(ValueError, match="batch_size=8 is not for the loader"):
        sb.DataLoader(sb.BatchStream(data, 4), batch_size=8, num_workers=workers)


@pytest.fixture(params=["flipped", "cut", "missing"])
def damaged(request, data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "damaged")
    shard = sorted(folder.rglob("*.tar*"))[1]
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.unlink()
    if request.param != "missing":
        shard.write_bytes(content if request.param == "flipped" else content[: len(content) // 2])
    return folder, shard.name


@pytest.mark.parametrize("workers", [0, 2])
def test_damage_names_the_shard(damaged, workers):
    folder, name = damaged
    with pytest.raises(sb.DataError, match=name):
        list(sb.DataLoader(sb.BatchStream(folder, 8), num_workers=workers))


@pytest.mark.parametrize("options", [{"shuffle": False}, {"length": "tokens", "buckets": [9, 30]}])
def test_skipping_damage_keeps_every_ranks_steps(damaged, caplog, options):
    folder, name = damaged
    options |= {"on_error": "skip", "world_size": 2, "buffer_size": "100KB"}
    loaders = [sb.DataLoader(sb.BatchStream(folder, 4, rank=rank, **options), num_workers=rank) for rank in range(2)]
    by_rank = [list(loader) for loader in loaders]
    assert len(by_rank[0]) == len(by_rank[1]) == len(loaders[0])
    batches = by_rank[0] + by_rank[1]
    ids = checked_ids(batch for batch in batches if len(batch.id))
    lost = sorted(set(range(400)) - set(ids))
    assert len(set(ids)) == len(ids) and lost == list(range(lost[0], lost[-1] + 1)) and len(lost) < 100
    assert sum(loader.stats().skipped for loader in loaders) == sum(batch.skipped for batch in batches) == len(lost)
    assert all(len(batch.mask("tokens")) == len(batch.id) for batch in batches)
    list(sb.BatchStream(folder, 4, on_error="skip"))
    assert name in caplog.text


def test_records_that_cannot_be_decoded(tmp_path):
    import webdataset

    with webdataset.TarWriter(str(tmp_path / "images.tar")) as tar:
        for number in range(6):
            tar.write({"__key__": str(number), "cls": number, "ppm": b"P6 1 1 255 abc" if number != 4 else b"junk"})
    with pytest.raises(sb.DataError, match=r"record 4 \(.*images\.tar\) cannot be decoded"):
        list(sb.BatchStream(tmp_path, 3))
    batches = list(sb.BatchStream(tmp_path, 3, shuffle=False, on_error="skip"))
    assert [batch.cls.tolist() for batch in batches] == [[0, 1, 2], [3, 5]]
    assert batches[1].ppm.shape == (2, 1, 1, 3) and batches[1].record_ids.tolist() == [3, 5]
