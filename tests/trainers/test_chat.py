import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from support.trainer_recipes import recipe
from support.tuning import (
    QUIET,
    TEMPLATE,
    assert_same,
    first_gradient,
    gradient_one_by_one,
    in_own_process,
    llama,
    tokenizer,
)
from tokenizers import ByteLevelBPETokenizer

from streambatch.trainers.chat import Chat, Preference

X = -100
MARKED = TEMPLATE.replace(
    "{{ m.content }} <end>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }} <end>{% endgeneration %}"
    "{% else %}{{ m.content }} <end>{% endif %}",
)


def turns(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": content} for turn, content in enumerate(contents)]


def as_lists(record):
    return record and {name: ids.tolist() for name, ids in record.items()}


@pytest.mark.parametrize("template", [TEMPLATE, MARKED])
def test_only_answers_and_their_ends_have_labels(template):
    words = tokenizer()
    words.chat_template = template
    record = {"messages": turns("5 6", "5 6", "7", "8")}
    ids, labels = [3, 5, 6, 1, 4, 5, 6, 1, 3, 7, 1, 4, 8, 1], [X, X, X, X, X, 5, 6, 1, X, X, X, X, 8, 1]
    assert as_lists(Chat(words)(record)) == {"input_ids": ids, "labels": labels}
    assert as_lists(Chat(words, 7)(record)) == {"input_ids": ids[:7], "labels": labels[:7]}
    assert Chat(words, 5)(record) is Chat(words)({"messages": turns("5")}) is None


def test_records_and_templates_that_would_give_wrong_labels_are_refused():
    words = tokenizer()
    with pytest.raises(ValueError, match=r"has 'chat'; use records\.rename\(messages="):
        Chat(words)({"chat": turns("5", "6")})
    with pytest.raises(ValueError, match="a conversation must be a list"):
        Chat(words)({"messages": [{"from": "human", "value": "5"}]})
    words.chat_template = TEMPLATE.replace("{{ m.content }}", "{% if loop.last %}9 {% endif %}{{ m.content }}")
    with pytest.raises(ValueError, match="generation"):
        Chat(words)({"messages": turns("5", "6", "7", "8")})


def test_every_form_of_a_preference():
    split = Preference(tokenizer())
    chosen, rejected = turns("5", "6 7"), turns("5", "8")
    expected = {"prompt_ids": [3, 5, 1, 4], "chosen_ids": [6, 7, 1], "rejected_ids": [8, 1]}
    expected["input_ids"] = [3, 5, 1, 4, 6, 7, 1]
    for record in (
        {"prompt": chosen[:1], "chosen": chosen[1:], "rejected": rejected[1:]},
        {"chosen": chosen, "rejected": rejected},
        {"prompt": "5", "chosen": chosen, "rejected": rejected},
        {"prompt": "user 5 <end> assistant", "chosen": " 6 7", "rejected": " 8 <end>"},
        {"chosen": "user 5 <end> assistant 6 7", "rejected": "user 5 <end> assistant 8"},
    ):
        assert as_lists(split(record)) == expected
        assert Preference(tokenizer(), 4)(record) is None


CHATS = [turns(*[f"What is {n} + {n}?", f"It is {2 * n}." + " Yes." * (n % 4)] * (n % 2 + 1)) for n in range(6)]


MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def trained_tokenizer(folder):
    """Of the same build as the recipe's, so that the recipe is also tested without a network."""
    made = ByteLevelBPETokenizer()
    texts = [turn["content"] for chat in CHATS for turn in chat]
    made.train_from_iterator(texts, 300, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
    ends = dict.fromkeys(("eos_token", "pad_token"), "<|im_end|>")
    transformers.PreTrainedTokenizerFast(tokenizer_object=made, chat_template=CHATML, **ends).save_pretrained(folder)


def published_tokenizer(folder):
    """The Hub's client is offline in tests, so another process downloads the files, and no weights."""
    files = "config.json", "tokenizer.json", "tokenizer_config.json"
    downloads = [f"hf_hub_download({MODEL!r}, {file!r}, local_dir={folder!r})" for file in files]
    code = "; ".join(["from huggingface_hub import hf_hub_download", *downloads])
    online = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    try:
        subprocess.run([sys.executable, "-c", code], env=online, capture_output=True, check=True, timeout=90)
    except subprocess.SubprocessError as error:
        pytest.skip(f"the tokenizer of {MODEL} cannot be downloaded: {(error.stderr or b'no answer')[-300:]!r}")


@pytest.mark.parametrize(
    ("save_tokenizer", "size"),
    [
        (trained_tokenizer, "sb.TokenBudget(2048)"),
        (trained_tokenizer, "sb.Pack(256, rows=2)"),
        (published_tokenizer, "sb.Pack(256, rows=2)"),
    ],
)
def test_the_chat_recipe(tmp_path, monkeypatch, save_tokenizer, size):
    monkeypatch.chdir(tmp_path)
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in CHATS))
    save_tokenizer(MODEL)  # A folder of that name comes before the Hub.
    code = recipe("Fine-tune a chat model")
    assert len(code.splitlines()) <= 15 and "size = sb.TokenBudget(2048)" in code

    def run():
        vocabulary = len(transformers.AutoTokenizer.from_pretrained(MODEL))
        model, names, stock = llama(vocabulary), {"__name__": "recipe"}, transformers.TrainingArguments
        transformers.AutoModelForCausalLM.from_pretrained = lambda name: model
        sys.modules["transformers"].TrainingArguments = lambda *given, **options: stock(
            *given, max_grad_norm=0, **options, **QUIET
        )
        gradient = first_gradient(model, lambda: exec(code.replace("sb.TokenBudget(2048)", size), names))
        assert len(names["chats"]) == 1 and Path("tuned/model.safetensors").exists()

        words = names["tokenizer"]
        records = [Chat(words)({"messages": chat}) for chat in CHATS]
        for record, chat in zip(records, CHATS, strict=True):
            assert record["input_ids"].tolist() == words.apply_chat_template(chat, return_dict=False)
            answers = "".join(turn["content"] + "<|im_end|>" for turn in chat[1::2])
            assert words.decode(record["labels"][record["labels"] != X]) == answers
        assert_same(gradient, gradient_one_by_one(llama(vocabulary), records))

    in_own_process(run)
