"""Batches have the form of their records: nested dicts, tuples or bare arrays."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support.samples import write

import streambatch as sb


def nested_record(number):
    obs = {"steps": np.full((number + 1, 2), number), "pair": (np.ones(2), number)}
    return {"obs": obs, "meta": {"tags": [number]}}


@pytest.mark.parametrize("made_by", ["writer", "transform", "both"])
def test_nested_records_give_nested_batches(tmp_path, made_by):
    write(tmp_path, ({"id": n} if made_by == "transform" else nested_record(n) for n in range(3)))
    transform = {"writer": None, "transform": lambda record: nested_record(record["id"]), "both": copy.deepcopy}[
        made_by
    ]
    collate = sb.Collate(fields={"obs.steps": {"pad_value": -1}}, masks={"mask": "obs.steps"})
    (batch,) = sb.DataLoader(sb.BatchStream(tmp_path, 3, shuffle=False, transform=transform, collate=collate))
    assert batch.obs["steps"][:, :, 0].tolist() == [[0, -1, -1], [1, 1, -1], [2, 2, 2]]
    assert batch.obs["pair"][1].tolist() == [0, 1, 2] and batch.meta == [{"tags": [n]} for n in range(3)]
    assert batch.lengths["obs.steps"].tolist() == batch["mask"].sum(1).tolist() == [1, 2, 3]
    moved = batch.to("meta")
    assert moved.obs["steps"].is_meta and moved.obs["pair"][0].is_meta and moved.mask("obs.steps").is_meta
    assert not batch.obs["steps"].is_meta


class Pairs(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, number):
        return torch.ones(number + 1), number, range(number)


@pytest.mark.parametrize("workers", [0, 1])
def test_tuples_stay_tuples(workers):
    stream = sb.BatchStream(Pairs(), 4, shuffle=False, collate=sb.Collate(fields={0: {"pad_value": 5}}))
    (batch,) = sb.DataLoader(stream, num_workers=workers)
    for twin in (batch, pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), batch.to("cpu")):
        x, y, objects = twin
        assert isinstance(twin, tuple) and x[0].tolist() == [1, 5, 5, 5] and objects == [range(n) for n in range(4)]
        assert twin.record_ids.tolist() == y.tolist() == [0, 1, 2, 3]
        assert twin.lengths[0].tolist() == twin.mask(0).sum(1).tolist() == [1, 2, 3, 4]
    with pytest.raises(TypeError, match="batch_size=None"):
        torch.utils.data.default_collate([batch])


def test_users_functions_see_and_return_any_form():
    (seen,) = sb.BatchStream(Pairs(), 4, shuffle=False, collate=list)
    assert [type(record) for record in seen] == [tuple] * 4
    (bare,) = sb.BatchStream(Pairs(), 4, shuffle=False, transform=lambda record: record[0] * record[1])
    assert type(bare) is torch.Tensor and bare.sum(1).tolist() == [0, 2, 6, 12]
    with pytest.raises(ValueError, match=r"no room for 'mask'.*names="):
        list(sb.BatchStream(Pairs(), 4, collate=sb.Collate(masks={"mask": "0"})))
    with pytest.raises(TypeError, match="must return one record"):
        list(sb.BatchStream(Pairs(), 4, transform=lambda record: [{"x": 1}, {"x": 2}]))
