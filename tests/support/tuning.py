"""Tiny language models, and the gradients that they must get."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainingArguments

from support.ranks import on_ranks

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "bf16": False}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def llama(vocab_size=256, **config):
    """Always the same model. Its weights are large enough for attention across records to show."""
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, initializer_range=0.3, **SIZES, **config))


def tokenizer():
    """Its words are the roles of a chat and the numbers from 5 up, each of which is its own id."""
    words = ["<pad>", "<end>", "system", "user", "assistant", *map(str, range(5, 256))]
    made = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=made, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE)


def arguments(kind=TrainingArguments, **options):
    return kind("run", **(QUIET | {"save_strategy": "no", "max_grad_norm": 0} | options))


def in_own_process(function):
    """A trainer leaves global state behind, which ranks that are forked later would inherit."""
    return on_ranks(1, lambda *place: function(), launched=False)[0]


def flat_gradient(model):
    return torch.cat([weights.grad.flatten() for weights in model.parameters()])


def first_gradient(model, train):
    """The model's gradient at the first update that `train` makes."""
    seen = []
    hook = register_optimizer_step_pre_hook(lambda *_: seen.append(flat_gradient(model)))
    try:
        train()
    finally:
        hook.remove()
    return seen[0]


def loss_one_by_one(model, records):
    """The mean loss over all labels, from a run of the model for each record."""
    total = count = 0
    for record in records:
        ids, labels = (torch.tensor(record.get(name, record["input_ids"])) for name in ("input_ids", "labels"))
        total += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        count += (labels[1:] != -100).sum()
    return total / count


def gradient_one_by_one(model, records):
    loss_one_by_one(model, records).backward()
    return flat_gradient(model)


def assert_same(gradient, expected):
    error = ((gradient - expected).norm() / expected.norm()).item()
    assert error < 1e-4, error
