"""An update has the gradient of its records taken one by one, or the trainer refuses."""

import os

import pytest
import torch
import transformers
from support.ranks import on_ranks, write_numbered
from support.trainer_recipes import shared
from support.tuning import (
    SIZES,
    arguments,
    assert_same,
    first_gradient,
    gradient_one_by_one,
    in_own_process,
    llama,
)
from transformers import DataCollatorWithFlattening, Lfm2ForCausalLM, MambaForCausalLM

import streambatch as sb
from streambatch.trainers.transformers import Trainer

RECORDS = 24
PACK, BUDGET = sb.Pack(64, rows=2), sb.TokenBudget(128)
LM = sb.Collate.causal_lm(0)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_numbered("data/train", RECORDS)


def with_labels(record):
    return {"input_ids": record["input_ids"], "labels": record["input_ids"]}


def stream_of(size, collate, **options):
    options = {"length": "input_ids", "transform": with_labels} | options
    return sb.BatchStream("data/train", size, collate=collate, **options)


def whole_epoch_in_one_update(model, stream, **options):
    args = arguments(max_steps=1, gradient_accumulation_steps=len(stream), **options)
    return first_gradient(model, Trainer(model, args, train_dataset=stream).train)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_gradient_under_accumulation_however_rows_are_shared(ranks):
    masked = sb.Collate(masks={"attention_mask": "input_ids"})
    forms = [(BUDGET, LM), (PACK, LM), (BUDGET, sb.Collate.causal_lm(0, mode="concat")), (PACK, masked), (PACK, None)]
    forms += [(BUDGET, sb.Collate(mode="concat")), (BUDGET, DataCollatorWithFlattening())]

    def rank():
        gradients = [whole_epoch_in_one_update(llama(), stream_of(*form), use_cache=True) for form in forms]
        return [*gradients, whole_epoch_in_one_update(llama(attn_implementation="eager"), stream_of(PACK, masked))]

    expected = gradient_one_by_one(llama(), sb.Records("data/train"))
    for gradient in on_ranks(ranks, rank)[0]:
        assert_same(gradient, expected)


def test_flash_attention_gets_one_row():
    def attention(module, query, *args, **kwargs):
        assert len(query) == 1
        return transformers.AttentionInterface()["sdpa"](module, query, *args, **kwargs)

    def train():
        transformers.AttentionInterface.register("like_flash", attention)
        transformers.AttentionMaskInterface.register("like_flash", transformers.masking_utils.sdpa_mask)
        model = llama()
        model.config._attn_implementation = "like_flash"
        return whole_epoch_in_one_update(model, stream_of(PACK, LM))

    assert_same(in_own_process(train), gradient_one_by_one(llama(), sb.Records("data/train")))


class Bag(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(256, 1)

    def forward(self, input_ids, labels, segments=None):
        return {"loss": self.words(input_ids).mean()}


def test_models_that_cannot_keep_records_apart_are_refused_before_the_first_step():
    def train():
        packed, padded = stream_of(PACK, LM), stream_of(BUDGET, LM)
        sizes = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
        hybrid = Lfm2ForCausalLM(transformers.Lfm2Config(vocab_size=256, full_attn_idxs=[1], **sizes))
        mamba = MambaForCausalLM(transformers.MambaConfig(vocab_size=256, hidden_size=8, num_hidden_layers=1))
        joined = stream_of(PACK, lambda records: {"input_ids": LM(records)["input_ids"].view(1, -1)})
        for model, streams, cause in [
            (hybrid, (packed, None), "see each other in spite of position_ids"),
            (mamba, (packed, None), "takes no position_ids"),
            (mamba, (padded, packed), "takes no position_ids"),
            (Bag(), (stream_of(PACK, None), None), "takes no position_ids"),
            (llama(), (joined, None), "gives no position_ids"),
        ]:
            trainer = Trainer(model, arguments(max_steps=1), None, *streams)
            with pytest.raises(ValueError, match=f"{cause}.*causal_lm"):
                trainer.train()
            assert trainer.state.global_step == 0
        with_segments = stream_of(PACK, sb.Collate(segments={"segments": "input_ids"}))
        assert Trainer(Bag(), arguments(max_steps=1), None, with_segments).train().global_step == 1

    in_own_process(train)


def test_batches_without_records_add_nothing():
    def every_third_is_skipped(record):
        if record["input_ids"][0] % 3 == 0:
            raise sb.DataError("damaged")
        return with_labels(record)

    def rank():
        stream = stream_of(1, LM, transform=every_third_is_skipped, on_error="skip", length=None)
        return whole_epoch_in_one_update(llama(), stream)

    kept = [record for record in sb.Records("data/train") if record["input_ids"][0] % 3]
    assert_same(on_ranks(2, rank)[0], gradient_one_by_one(llama(), kept))


def test_the_recipes_loss_is_zero_without_records():
    os.symlink("train", "data/valid")
    names = shared()
    model, empty = names["model"], next(iter(names["train"])).map_tensors(lambda tensor: tensor[:0])
    loss, tokens = names["summed_loss"](model, empty)
    loss.backward()
    names["divide_gradients"](model, tokens)
    assert loss == 0 and not any(weights.grad.any() for weights in model.parameters())
