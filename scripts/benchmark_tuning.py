"""Compares ways to fine-tune on GSM8K: real tokens per second, and the loss reached.

    python scripts/benchmark_tuning.py gsm8k/train.jsonl

Every contender trains the same small Llama from the same weights for one epoch, on the same tokenized conversations,
with labels on the answers alone. The optimizer is the same, and batches are sized for about equally many updates.
TRL computes the loss by code of its own, so only our SFTTrainer shows what the loader changes there.
Tokenizing is not timed. The loss is that of held-out answers, taken one by one and by the same code for all.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import click
import datasets
import tokenizers
import torch
import transformers
import trl

import streambatch as sb
from streambatch.trainers.chat import Chat
from streambatch.trainers.transformers import Trainer
from streambatch.trainers.trl import SFTTrainer

BATCH_SIZE, ROW, VOCABULARY = 16, 512, 2048
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def small_tokenizer(texts):
    """With a real model's vocabulary, a model this small would spend nearly all its time in the last layer."""
    made = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<end>", "<user>", "<assistant>"]
    made.train_from_iterator(texts, VOCABULARY, show_progress=False, special_tokens=special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made._tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )


def tokenized(problems, tokenizer):
    chat = Chat(tokenizer, max_length=ROW)
    for problem in problems:
        turns = {"user": problem["question"], "assistant": problem["answer"]}
        if record := chat({"messages": [{"role": role, "content": text} for role, text in turns.items()]}):
            yield {name: ids.tolist() for name, ids in record.items()}


def new_model(width, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 32}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))


def contenders(records, tokenizer, folder):
    """By name, a function from a model and a seed to a trainer."""
    table, path = datasets.Dataset.from_list(records), folder / "train.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    length = statistics.mean(len(record["input_ids"]) for record in records)
    rows = round(BATCH_SIZE * length / ROW)
    budget, pack = sb.TokenBudget(rows * ROW), sb.Pack(ROW, rows=rows)
    batch_size = round(len(records) / len(sb.BatchStream(path, budget, length="input_ids")))

    def arguments(kind, seed, **options):
        quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        plain = {"bf16": False, "activation_checkpointing": False, "use_cpu": not torch.cuda.is_available()}
        return kind(folder, num_train_epochs=1, learning_rate=3e-3, seed=seed, **quiet, **plain, **options)

    def grouped(model, seed):
        options = {"per_device_train_batch_size": batch_size, "train_sampling_strategy": "group_by_length"}
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        return transformers.Trainer(model, arguments(transformers.TrainingArguments, seed, **options), collator, table)

    def packed_by_trl(model, seed):
        args = arguments(trl.SFTConfig, seed, per_device_train_batch_size=rows, packing=True, max_length=ROW)
        return trl.SFTTrainer(model, args, train_dataset=table, processing_class=tokenizer)

    def ours(trainer, config, size):
        def make(model, seed):
            collate = sb.Collate.causal_lm(tokenizer.pad_token_id)
            stream = sb.BatchStream(path, size, length="input_ids", collate=collate, seed=seed)
            return trainer(model, arguments(config, seed), train_dataset=stream, processing_class=tokenizer)

        return make

    return {
        "stock Trainer, group_by_length": grouped,
        "our Trainer, TokenBudget": ours(Trainer, transformers.TrainingArguments, budget),
        "our Trainer, Pack": ours(Trainer, transformers.TrainingArguments, pack),
        "TRL's SFTTrainer, packing": packed_by_trl,
        "our SFTTrainer, Pack": ours(SFTTrainer, trl.SFTConfig, pack),
    }


def measured(trainer, held_out):
    """The seconds of training, the updates, the positions that went through the model, and the held-out loss."""
    model, positions = trainer.model, []
    hook = model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: positions.append(ids[0].numel()))
    trainer.remove_callback(transformers.PrinterCallback)
    start = time.perf_counter()
    updates = trainer.train().global_step
    seconds = time.perf_counter() - start
    hook.remove()

    total = count = 0
    with torch.no_grad():
        for record in held_out:
            ids, labels = (torch.tensor([record[name]], device=model.device) for name in ("input_ids", "labels"))
            total += model.eval()(ids, labels=labels, num_items_in_batch=1).loss.item()
            count += (labels != -100).sum().item()
    return seconds, updates, sum(positions), total / count


@click.command(help=__doc__)
@click.argument("gsm8k", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--records", default=640, show_default=True, help="How many problems to train on.")
@click.option("--held-out", default=100, show_default=True, help="How many of the last problems give the loss.")
@click.option("--width", default=64, show_default=True, help="The model's hidden size, a multiple of 32.")
@click.option("--runs", default=2, show_default=True, help="Interleaved runs, each with its own seed.")
def main(gsm8k, records, held_out, width, runs):
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    problems = [json.loads(line) for line in gsm8k.read_text(encoding="utf-8").splitlines()]
    trained, tested = problems[:-held_out][:records], problems[-held_out:]
    tokenizer = small_tokenizer(text for problem in trained for text in (problem["question"], problem["answer"]))
    train, test = (list(tokenized(part, tokenizer)) for part in (trained, tested))
    tokens = sum(len(record["input_ids"]) for record in train)

    with tempfile.TemporaryDirectory() as folder:
        for make in contenders(train[: 2 * BATCH_SIZE], tokenizer, Path(tempfile.mkdtemp(dir=folder))).values():
            measured(make(new_model(width, 0), 0), test[:1])  # so that no contender pays for first calls
        makers = contenders(train, tokenizer, Path(folder))
        results = {name: [] for name in makers}
        for seed in range(runs):
            for name, make in makers.items():
                results[name].append(measured(make(new_model(width, seed), seed), test))

    print(f"{len(train):,} records, {tokens:,} tokens, {new_model(width, 0).num_parameters():,} parameters")
    print(f"Medians of {runs} run(s)\n")
    print("| | real tokens/s | padding | updates | held-out loss (range) |\n|---|---|---|---|---|")
    for name, rows in results.items():
        columns = list(zip(*rows, strict=True))
        seconds, updates, positions, loss = map(statistics.median, columns)
        losses = f"{loss:.3f} ({min(columns[3]):.3f} to {max(columns[3]):.3f})"
        print(f"| {name} | {tokens / seconds:,.0f} | {1 - tokens / positions:.1%} | {updates:.0f} | {losses} |")


if __name__ == "__main__":
    main()
