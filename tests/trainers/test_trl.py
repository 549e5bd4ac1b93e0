import json
from copy import deepcopy
from functools import partialmethod

import pytest
import torch
import trl
from support.ranks import on_ranks, write_numbered
from support.trainer_recipes import recipe, shared
from support.tuning import (
    QUIET,
    arguments,
    assert_same,
    first_gradient,
    flat_gradient,
    gradient_one_by_one,
    in_own_process,
    llama,
    loss_one_by_one,
    tokenizer,
)

import streambatch as sb
from streambatch.trainers.chat import Preference
from streambatch.trainers.trl import DPOTrainer, SFTTrainer

PAIRS = [
    {"prompt": f"{n} " * (n % 5 + 1), "chosen": "7 " * (n % 11 + 1), "rejected": "8 9 " * (n % 3 + 1)}
    for n in range(10, 31)
]
BUDGET, LM = sb.TokenBudget(48), sb.Collate.causal_lm(0)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_numbered("data/train", 21)
    write_numbered("data/valid", 6)
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))


def pairs_of(size=BUDGET, **options):
    options = {"length": "input_ids", "transform": Preference(tokenizer())} | options
    return sb.BatchStream("pairs.jsonl", size, **options)


def sft(stream, **options):
    return SFTTrainer(llama(), arguments(trl.SFTConfig, **options), None, stream, stream, tokenizer())


def reference():
    model = llama()
    model.lm_head.weight.data *= 0.5
    return model


def dpo(stream, **options):
    return DPOTrainer(llama(), reference(), arguments(trl.DPOConfig, **options), None, stream, stream, tokenizer())


def dpo_loss(model, pairs):
    def log_probability(model, prompt, answer):
        ids = torch.tensor([*map(int, (prompt + answer).split()), 1])
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(prompt.split()) - 1 :].sum()

    def margin(model, pair):
        chosen, rejected = (log_probability(model, pair["prompt"], pair[name]) for name in ("chosen", "rejected"))
        return chosen - rejected

    fixed = reference()
    gains = torch.stack([margin(model, pair) - margin(fixed, pair) for pair in pairs])
    return -torch.nn.functional.logsigmoid(0.1 * gains).mean()


def loss_and_gradient(make, stream):
    trainer = make(stream, max_steps=1, gradient_accumulation_steps=len(stream))
    return trainer.evaluate(stream)["eval_loss"], first_gradient(trainer.model, trainer.train)


def test_the_loss_and_gradient_of_sft_on_two_ranks():
    def rank():
        streams = [sb.BatchStream("data/train", size, collate=LM) for size in (sb.TokenBudget(96), sb.Pack(64, rows=2))]
        return [loss_and_gradient(sft, stream) for stream in streams]

    records = sb.Records("data/train")
    for loss, gradient in on_ranks(2, rank)[0]:
        assert loss == pytest.approx(loss_one_by_one(llama(), records).item(), rel=1e-5)
        assert_same(gradient, gradient_one_by_one(llama(), records))


def test_every_pair_counts_equally_in_dpo_on_two_ranks():
    def but_the_first(record):
        if record["prompt"] == PAIRS[0]["prompt"]:
            raise sb.DataError("damaged")
        return Preference(tokenizer())(record)

    def rank():
        collator = trl.trainer.dpo_trainer.DataCollatorForPreference(0)

        def collate(records):
            return collator([{name: ids.tolist() for name, ids in record.items()} for record in records])

        skipping = pairs_of([1] * 9 + [3], length=None, transform=but_the_first, on_error="skip", shuffle=False)
        return [loss_and_gradient(dpo, stream) for stream in (pairs_of(), pairs_of(collate=collate), skipping)]

    for (loss, gradient), pairs in zip(on_ranks(2, rank)[0], (PAIRS, PAIRS, PAIRS[1:]), strict=True):
        expected = dpo_loss(model := llama(), pairs)
        expected.backward()
        assert loss == pytest.approx(expected.item(), rel=1e-4)
        assert_same(gradient, flat_gradient(model))


@pytest.mark.parametrize("make", [sft, dpo])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(make):
    def rank():
        weights = []
        for checkpoint in (None, "run/checkpoint-2"):
            stream = pairs_of() if make is dpo else sb.BatchStream("data/train", sb.TokenBudget(128), collate=LM)
            trainer = make(stream, num_train_epochs=2, save_strategy="steps", save_steps=2, learning_rate=0.01)
            trainer.train(checkpoint)
            weights.append(trainer.model.lm_head.weight.detach())
        return weights

    unbroken, resumed = in_own_process(rank)
    assert torch.equal(unbroken, resumed) and not torch.equal(unbroken, llama().lm_head.weight)


def test_what_would_be_ignored_or_wrong_is_refused():
    def rank():
        stream = sb.BatchStream("data/train", 4, collate=LM)
        for option, value in {"packing": True, "assistant_only_loss": True, "max_length": 16}.items():
            with pytest.raises(ValueError, match=f"{option}={value} would do nothing"):
                sft(stream, **{option: value})
        with pytest.raises(ValueError, match="precompute_ref_log_probs"):
            dpo(pairs_of(), precompute_ref_log_probs=True)
        for make, remedy in ((sft, "Chat"), (dpo, "Preference")):
            with pytest.raises(ValueError, match=rf"have 'prompt', .*{remedy}\(tokenizer\)"):
                make(sb.BatchStream("pairs.jsonl", 4)).train()
        with pytest.raises(ValueError, match="a row for each record"):
            dpo(pairs_of()).predict(pairs_of())

    in_own_process(rank)


def test_the_recipe():
    def rank():
        for kind in (trl.SFTConfig, trl.DPOConfig):
            kind.__init__ = partialmethod(kind.__init__, num_train_epochs=1, **QUIET)
        names = shared(tokenizer=tokenizer())
        before = deepcopy(names["model"])
        exec(recipe("TRL"), names)
        assert names["train"].epoch == names["pairs"].epoch == 1
        assert not torch.equal(before.lm_head.weight, names["model"].lm_head.weight)

    in_own_process(rank)
