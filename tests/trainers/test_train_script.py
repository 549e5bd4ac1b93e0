import importlib
import json
import os
import re
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from support.ranks import on_ranks, write_numbered

import streambatch as sb
from streambatch.cli import main as streambatch

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return importlib.import_module("train")


@pytest.fixture
def train(script):
    def run(*arguments, status=0):
        result = CliRunner().invoke(script.main, ["--workers", "0", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


def losses(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+), [\d,]+ real tokens/s", output)]


def paddings(output):
    return [float(share) for share in re.search(r"padding: ([\d.]+)%, against ([\d.]+)%", output).groups()]


def test_gsm8k_is_written_and_trains(train, public_data, tmp_path):
    fields = ["--text-field", "question", "--text-field", "answer"]
    arguments = ["write", str(public_data / "gsm8k" / "train.jsonl"), str(tmp_path / "data"), "--tokenizer", "bytes"]
    assert CliRunner().invoke(streambatch, arguments + fields).exit_code == 0
    output = train(tmp_path / "data", "--steps", 30, "--max-tokens", 2048, "--workers", 2)
    assert losses(output)[-1] < losses(output)[0] - 1
    assert f"of {len(sb.Records(tmp_path / 'data')):,} stored" in output
    assert paddings(output)[0] < paddings(output)[1] / 5


def test_the_demos_data_trains(train, tmp_path):
    importlib.import_module("write_demo_data").main(str(tmp_path / "data"))
    records = sb.Records(tmp_path / "data")
    assert len(records) > 1000
    assert records[100]["tokens"].tobytes().lstrip().startswith((b"def ", b"async def "))
    assert len(losses(train(tmp_path / "data", "--steps", 3))) == 3


def test_text_in_place_with_empty_missing_and_long_records(train, tmp_path):
    texts = ["", None, "é" * 300, *("word " * (number % 13) for number in range(97))]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"body": text, "n": 1}) + "\n" for text in texts))
    output = train(tmp_path / "data.jsonl", "--max-tokens", 256, "--epochs", 2)
    assert output.count("records seen: 99 of 99 stored") == 2
    assert "leaving out 1 records that have no 'body'" in output
    assert "nan" not in output
    assert "['body']" in train(tmp_path / "data.jsonl", "--field", "n", status=2)


def test_fixed_batches_pad_as_the_comparison_says(train, tmp_path):
    measured, estimated = paddings(train(write_numbered(tmp_path / "data", 256), "--batch-size", 8))
    assert measured == pytest.approx(estimated, abs=4)
    assert measured > 30


@pytest.mark.parametrize(("dtype", "highest"), [(np.uint16, 40_000), (np.int32, 70_000)])
def test_the_vocabulary_fits_the_rarest_token(train, tmp_path, dtype, highest):
    with sb.ShardWriter(tmp_path / "data") as writer:
        writer.write_all({"tokens": np.array([1, highest if n == 17 else 2], dtype)} for n in range(30))
    assert f"vocabulary of {highest + 1:,}" in train(tmp_path / "data")
    assert f"token {highest} is outside 0 to 99" in train(tmp_path / "data", "--vocabulary", 100, status=1)


def test_a_stopped_run_ends_with_the_same_weights(train, tmp_path):
    common = write_numbered(tmp_path / "data", 40), "--max-tokens", 128, "--epochs", 2, "--checkpoint"
    train(*common, tmp_path / "whole.pt")
    train(*common, tmp_path / "parts.pt", "--steps", 3)
    assert train(*common, tmp_path / "parts.pt").count("records seen: 40 of 40 stored") == 2
    whole, parts = (torch.load(tmp_path / name)["model"] for name in ("whole.pt", "parts.pt"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    other = write_numbered(tmp_path / "other", 41)
    assert "other data" in train(other, *common[1:], tmp_path / "parts.pt", status=1)


def test_a_failed_save_keeps_the_last_checkpoint(script, tmp_path):
    script.save({"step": 1}, tmp_path / "run.pt")
    with pytest.raises(TypeError, match="pickle"):
        script.save({"step": 2, "unsaveable": (n for n in ())}, tmp_path / "run.pt")
    assert torch.load(tmp_path / "run.pt") == {"step": 1}


def test_the_model_is_causal_and_ignores_padding(script):
    model, tokens = script.LanguageModel(256), torch.randint(256, (1, 30))
    mask = torch.arange(30)[None] < 12
    torch.testing.assert_close(model(tokens, mask), model(tokens[:, :12], mask[:, :12]))


def test_the_gradient_on_two_ranks_equals_that_of_one(script, tmp_path):
    records = sb.Records(write_numbered(tmp_path / "data", 40))

    def gradient(batch):
        run = script.Run(sb.DataLoader(sb.BatchStream(records, 1)), 256, 0.1)
        script.backward(run.replica, batch, "input_ids")
        return torch.cat([weights.grad.flatten() for weights in run.model.parameters()]).numpy()

    def rank():
        batch = next(iter(sb.BatchStream(records, 3)))
        return gradient(batch), batch.record_ids.tolist(), batch.lengths["input_ids"].sum().item()

    gradients, numbers, tokens = zip(*on_ranks(2, rank), strict=True)
    assert tokens[0] != tokens[1]
    expected = gradient(sb.Collate()([records[number] for share in numbers for number in share]))
    for found in gradients:
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_step_without_records_leaves_the_model_finite(script, tmp_path):
    def without_the_first_two(record):
        return record if record["input_ids"][0] >= 2 else None

    data = write_numbered(tmp_path / "data", 40)
    loader = sb.DataLoader(sb.BatchStream(data, 2, shuffle=False, transform=without_the_first_two, on_error="skip"))
    run, batch = script.Run(loader, 256, 0.1), next(iter(loader))
    assert batch.skipped == 2
    totals = run.train_on(batch, "input_ids")
    assert totals.loss == 0 and all(weights.isfinite().all() for weights in run.model.parameters())


def torchrun(ranks, log, *arguments, **environment):
    log.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [f"--nproc-per-node={ranks}", Path(__file__).with_name("watched_train.py"), *map(str, arguments)]
    environment |= {"LOG_FOLDER": str(log), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    return result, [json.loads(line) for path in log.iterdir() for line in path.read_text().splitlines()]


def test_a_killed_run_finishes_on_other_ranks_with_each_record_once(tmp_path):
    data, checkpoint = write_numbered(tmp_path / "data", 200), tmp_path / "run.pt"
    arguments = data, "--max-tokens", 128, "--checkpoint", checkpoint, "--save-every", 4

    killed, before = torchrun(2, tmp_path / "before", *arguments, "--workers", 2, KILL_AT="11")
    assert killed.returncode and "SIGKILL" in killed.stderr
    assert max(step for step, _ in before) == 10
    assert torch.load(checkpoint)["step"] == 8

    resumed, after = torchrun(3, tmp_path / "after", *arguments, "--workers", 0)
    assert resumed.returncode == 0, resumed.stderr
    kept = [numbers for step, numbers in before if step <= 8] + [numbers for _, numbers in after]
    assert sorted(number for numbers in kept for number in numbers) == list(range(200))
    assert "records seen: 200 of 200 stored" in resumed.stdout


def test_pretraining_on_a_changing_mixture_of_real_text_survives_a_kill(tmp_path):
    """The sources are paragraphs of this project's docs and code. The restart brings new weights and more steps."""
    root, texts = SCRIPTS.parent, {}
    for name, files in (("prose", root.glob("docs/*.md")), ("code", root.glob("streambatch/plan/*.py"))):
        paragraphs = [text for file in sorted(files) for text in file.read_text().split("\n\n") if 0 < len(text) < 400]
        texts[str(path := tmp_path / f"{name}.jsonl")] = paragraphs[:100]
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs[:100]))
    arguments = *texts, "--checkpoint", tmp_path / "run.pt", "--save-every", 4, "--weights", "3,1", "--weights"

    options = "6:1,1", "--steps", 30, "--max-tokens", 256, "--workers", 2
    killed, before = torchrun(2, tmp_path / "before", *arguments, *options, KILL_AT="11")
    assert killed.returncode and "SIGKILL" in killed.stderr
    options = "6:1,1", "--weights", "8:1,3", "--steps", 80, "--max-tokens", 512, "--workers", 0
    resumed, after = torchrun(1, tmp_path / "after", *arguments, *options)
    assert resumed.returncode == 0, resumed.stderr
    assert sorted(step for step, _ in after) == list(range(9, 81))
    assert losses(resumed.stdout)[-1] < losses(killed.stdout)[0] - 1

    seen = Counter()
    for source, number, size in (piece for step, pieces in before if step <= 8 for piece in pieces):
        seen[source, number] += size
    for source, number, size in (piece for _, pieces in after for piece in pieces):
        seen[source, number] += size
    for source, paragraphs in texts.items():
        times = {seen[source, number] / len(text.encode()) for number, text in enumerate(paragraphs)}
        assert times in ({0, 1}, {1}, {1, 2}, {2}, {2, 3}), "every byte of a record, and all records before a repeat"
    code = sum(size for _, pieces in after for source, _, size in pieces if source.endswith("code.jsonl"))
    assert 0.65 < code / sum(size for _, pieces in after for _, _, size in pieces) < 0.85
