from copy import deepcopy
from itertools import pairwise

import numpy as np
import pytest
import torch
from support.samples import write

import streambatch as sb
from streambatch.collate.causal_lm import FLASH_BOUNDS

RANDOM = np.random.default_rng(0)
TOKENS = [RANDOM.integers(2, 50, length).astype(np.uint16) for length in RANDOM.integers(1, 20, 14)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    records = ({"tokens": tokens, "text": "words", "score": n or None} for n, tokens in enumerate(TOKENS))
    return write(tmp_path_factory.mktemp("causal") / "data", records)


@pytest.fixture(scope="module")
def model():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, initializer_range=0.5, **sizes))


def gradient(model, batches):
    model.zero_grad()
    for batch in batches:
        model(**batch, num_items_in_batch=100).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def alone(ids, labels):
    return {"input_ids": torch.tensor([list(map(int, ids))]), "labels": torch.tensor([list(map(int, labels))])}


def with_labels(record):
    ids = record["tokens"].tolist()
    return {"input_ids": ids, "tokens": ids, "attention_mask": [1] * len(ids), "labels": odd_only(ids), "n": 3}


def with_mask(record):
    return {"tokens": record["tokens"], "assistant_masks": record["tokens"] % 2}


def odd_only(ids):
    return [token if token % 2 else -100 for token in map(int, ids)]


@pytest.mark.parametrize("transform", [None, with_labels, with_mask])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (4, {"pad_to_multiple": 8}),
        (4, {"pad_side": "left"}),
        (sb.TokenBudget(64), {"mode": "concat"}),
        (sb.Pack(32, rows=2), {}),
        (sb.Pack(32, rows=2), {"pad_side": "left"}),
    ],
)
def test_the_gradient_is_that_of_the_records_one_by_one(stored, model, size, options, transform):
    collate = sb.Collate.causal_lm(1, **options)
    settings = {"length": "tokens", "collate": collate, "transform": transform, "world_size": 2}
    batches = [batch for rank in range(2) for batch in sb.BatchStream(stored, size, rank=rank, **settings)]
    assert all((batch.input_ids[~batch.mask("input_ids")] == 1).all() for batch in batches)
    assert set(batches[0]) <= {"input_ids", "labels", "attention_mask", "position_ids", "use_cache", *FLASH_BOUNDS}
    wanted = gradient(model, [alone(ids, odd_only(ids) if transform else ids) for ids in TOKENS])
    assert torch.allclose(gradient(model, batches), wanted, atol=1e-5)


def flash_kernel(q, k, v, causal, softmax_scale):
    heads_first = (tensor.transpose(-2, -3) for tensor in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, is_causal=causal, scale=softmax_scale).transpose(-2, -3)


def flash_varlen_kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale):
    assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    parts = [slice(*ends) for ends in pairwise(cu_seqlens_q.tolist())]
    return torch.cat([flash_kernel(q[part], k[part], v[part], causal, softmax_scale) for part in parts])


@pytest.mark.parametrize("attention", ["eager", "flash_attention_2"])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (sb.TokenBudget(64), {"mode": "concat"}),
        (sb.Pack(32, rows=1), {}),
        (sb.Pack(32, rows=3), {}),
        (sb.Pack(32, rows=8), {"pad_side": "left"}),
    ],
)
def test_every_kind_of_attention_keeps_records_apart(stored, model, monkeypatch, attention, size, options):
    """Only flash attention's kernels are stand-ins. Which one is called, and with what, is up to transformers."""
    from transformers import modeling_flash_attention_utils as flash

    kernels = flash_kernel, flash_varlen_kernel, None, None, None
    arguments = flash._lazy_define_process_function(flash_varlen_kernel), None
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda name: (kernels, arguments))
    other = deepcopy(model)
    other.config._attn_implementation = attention
    batches = sb.BatchStream(stored, size, length="tokens", collate=sb.Collate.causal_lm(1, **options))
    assert torch.allclose(gradient(other, batches), gradient(model, map(alone, TOKENS, TOKENS)), atol=1e-5)


def test_padding_by_the_tokenizer_is_not_learnt():
    records = [{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}, {"input_ids": [7, 0], "attention_mask": [1, 0]}]
    batch = sb.Collate.causal_lm(0)(records)
    assert batch.attention_mask.tolist() == [[0, 1, 1], [1, 0, 0]]
    assert batch.labels.tolist() == [[-100, -100, 6], [-100] * 3]
    with pytest.raises(ValueError, match="without padding="):
        sb.Collate.causal_lm(0, mode="concat")(records)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "have only 'text'"),
        ({"input_ids": [[1, 2]]}, "without return_tensors"),
        ({"input_ids": [0.5]}, "whole numbers"),
        ({"input_ids": [1, 2], "labels": 1}, "needs 'labels' to be a flat list"),
        ({"input_ids": [1, 2], "labels": [1]}, "differ in length"),
    ],
)
def test_records_that_a_model_cannot_take_are_refused(record, message):
    with pytest.raises(ValueError, match=message):
        sb.Collate.causal_lm(0)([record])


def test_the_gradient_of_cut_rows_is_that_of_their_pieces_one_by_one(stored, model):
    options = {"batch_size": sb.Pack(16, rows=2, cut=True, eos=1), "transform": with_mask, "length": "tokens"}
    pieces = [piece for batch in sb.BatchStream(stored, collate=list, **options) for piece in batch]
    labels = [np.where(piece["assistant_masks"], piece["tokens"].astype(int), -100) for piece in pieces]
    wanted = gradient(model, map(alone, (piece["tokens"] for piece in pieces), labels))
    batches = sb.BatchStream(stored, collate=sb.Collate.causal_lm(0), **options)
    assert torch.allclose(gradient(model, batches), wanted, atol=1e-5)
