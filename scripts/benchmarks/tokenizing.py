"""`streambatch write --tokenizer` beside the tokenizer alone."""

import json
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import streambatch as sb
from benchmarks.turns import Rates, interleaved
from benchmarks.workloads import made
from streambatch.cli.write import write

RECORDS, WORDS, VOCABULARY, TEXTS_AT_ONCE = 20_000, 100_000, 32_000, 2000


def _write_input(folder: Path) -> None:
    """Texts of invented words, as long as the `tokens` records, and a byte-level BPE tokenizer trained on some."""
    random = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(["".join(random.choice(letters, size)) for size in random.integers(2, 9, WORDS)])
    lengths = random.lognormal(5, 0.9, RECORDS).round().clip(8, 2048).astype(int)
    texts = [" ".join(words[(WORDS ** random.random(length)).astype(int) - 1]) for length in lengths]
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator(texts[:5000], trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False))
    tokenizer.save(str(folder / "tokenizer.json"))


def tokenizing(root: Path, runs: int) -> Rates:
    """Both use every core. The tokenizer alone has its texts in memory, and gives lists of ids that are dropped."""
    folder = made(root / "texts", _write_input)
    lines, tokenizer_file = str(folder / "texts.jsonl"), str(folder / "tokenizer.json")
    texts = [record["text"] for record in sb.Records(lines)]  # the first use builds the index
    token_counts = set()

    def command() -> float:
        with tempfile.TemporaryDirectory(dir=root) as output, redirect_stdout(StringIO()):
            start = time.perf_counter()
            write.main([lines, output, "--tokenizer", tokenizer_file], standalone_mode=False)
            seconds = time.perf_counter() - start
            token_counts.add(sum(len(record["tokens"]) for record in sb.Records(output, fields=["tokens"])))
        return RECORDS / seconds

    def alone() -> float:
        start, tokenizer = time.perf_counter(), Tokenizer.from_file(tokenizer_file)
        lists = (texts[first : first + TEXTS_AT_ONCE] for first in range(0, RECORDS, TEXTS_AT_ONCE))
        token_counts.add(sum(len(encoding.ids) for some in lists for encoding in tokenizer.encode_batch_fast(some)))
        return RECORDS / (time.perf_counter() - start)

    rates = interleaved(runs, {"streambatch": command, "the tokenizer alone": alone})
    assert len(token_counts) == 1
    return rates
