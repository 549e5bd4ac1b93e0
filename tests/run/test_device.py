"""Batches on their way to a device. The `meta` device and stand-ins for CUDA's calls take the place of a GPU."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import Mock

import pytest
import torch
from support.samples import plain

import streambatch as sb


@dataclass(frozen=True)
class Sample:
    parts: list
    name: str


def test_lengths_stay_where_packing_needs_them(data, lengths):
    records = sb.Records(data)
    stream = sb.BatchStream(records.filter(lengths > 0), 4, transform=lambda r: {"x": r["tokens"] / 2})
    batch = next(iter(sb.DataLoader(stream, device="meta")))
    packed = torch.nn.utils.rnn.pack_padded_sequence(batch.x, batch.lengths["x"], True, enforce_sorted=False)
    assert packed.data.is_meta and batch.mask("x").is_meta


@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_move_however_they_are_nested(data, workers):
    def collate(records):
        ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
        return Sample([{"x": (torch.ones(2),)}, ragged], "name")

    batch = next(iter(sb.DataLoader(sb.BatchStream(data, 4, collate=collate), device="meta", num_workers=workers)))
    assert batch.parts[0]["x"][0].is_meta and batch.parts[1].is_meta and batch.name == "name"


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"num_workers": 1}])
def test_another_default_device_does_no_harm(options):
    class Ramps:
        def __len__(self):
            return 20

        def __getitem__(self, number):
            return {"x": torch.arange(1 + number)}

    def batches():
        def transform(record):
            return {"x": record["x"] + torch.ones(1), "y": torch.tensor(2)}

        records = sb.Records(Ramps(), lengths={"n": lambda record: torch.tensor(len(record["x"])).item()})
        stream = sb.BatchStream(
            records, 4, length="n", transform=transform, collate=sb.Collate(fields={"x": {"dtype": "float16"}})
        )
        for batch in sb.DataLoader(stream, **options):
            yield {**batch, "positions": batch.positions("x"), "default": torch.empty(0).device.type}

    wanted = [batch | {"default": "meta"} for batch in plain(batches())]
    with torch.device("meta"):
        assert plain(batches()) == wanted


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}])
def test_pinning_is_off_the_training_thread_and_keeps_the_order_of_errors(data, monkeypatch, options):
    pinned_on = set()
    for name in ("is_available", "set_device", "current_stream", "Stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr("streambatch.run.device._copy_stream", Mock())
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned_on.add(threading.current_thread()) or self)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *_, **__: self)
    monkeypatch.setattr(torch.Tensor, "record_stream", Mock())
    stream = sb.BatchStream(data, 1, shuffle=False, transform=lambda r: {"id": r["id"], "x": 1 / (r["id"] - 5)})
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(batch["id"].item() for batch in sb.DataLoader(stream, **options))
    (thread,) = pinned_on
    assert seen == [0, 1, 2, 3, 4] and thread is not threading.current_thread() and not thread.is_alive()
