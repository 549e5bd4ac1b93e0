import json
import math

import numpy as np
import pytest
from click.testing import CliRunner

import streambatch as sb
from streambatch.cli import main


def plan(*arguments):
    return CliRunner().invoke(main, ["plan", *map(str, arguments)])


@pytest.mark.parametrize(
    ("arguments", "size", "options"),
    [
        ("--max-tokens 512", sb.TokenBudget(512), {}),
        ("--max-tokens 512 --pad-to-multiple 8", sb.TokenBudget(512), {"collate": sb.Collate(pad_to_multiple=8)}),
        ("--max-tokens 512 --lanes 4", sb.TokenBudget(512), {"lanes": 4}),
        ("--batch-size 5,9 --no-shuffle", [5, 9], {"shuffle": False}),
        ("--batch-size 9,4 --buckets 20 --pad-to-bucket", {20: 9, math.inf: 4}, {"pad_to_bucket": True}),
        ("--pack 32 --rows 4 --oversize split", sb.Pack(32, rows=4, oversize="split"), {}),
    ],
)
def test_the_figures_are_those_of_a_real_epoch(data, arguments, size, options):
    shared = "--length tokens --ranks 3 --workers 2 --buffer-size 150KB --epoch 1 --json"
    figures = json.loads(plan(data, *f"{arguments} {shared}".split()).output)
    by_rank, read = [], []
    for rank in range(3):
        stream = sb.BatchStream(data, size, length="tokens", buffer_size="150KB", rank=rank, world_size=3, **options)
        loader = sb.DataLoader(stream, num_workers=2)
        loader.set_epoch(1)
        by_rank.append(list(loader))
        read.append(loader.stats().bytes_read)
    batches, tokens = [batch for batches in by_rank for batch in batches], figures["lengths"]["tokens"]
    sizes, padded = [len(batch.id) for batch in batches], [batch.tokens.numel() for batch in batches]
    longest = np.array([[batch.lengths["tokens"].max() for batch in batches] for batches in by_rank])
    assert (figures["steps"], figures["records"]) == (len(by_rank[0]), sum(sizes))
    assert figures["batch_size"] == {"min": min(sizes), "mean": np.mean(sizes), "max": max(sizes)}
    assert tokens["padding"] == pytest.approx(1 - sum(int(b.mask("tokens").sum()) for b in batches) / sum(padded))
    assert tokens["largest_batch"]["positions"] == max(padded) and 0.3 < tokens["unbucketed_padding"] < 0.55
    assert tokens["rank_match"] == pytest.approx(longest.mean(0).sum() / longest.max(0).sum())
    assert (figures["bytes_read"], figures["bytes_read_per_rank"]) == (sum(read), max(read))
    assert 100_000 < figures["memory_per_rank"] < 4 * 200_000 * options.get("lanes", 1)


def test_the_report_and_the_plot(data, tmp_path):
    result = plan(data, data, "--weights", "3,1", "--max-tokens", 512, "--plot", tmp_path / "plan.png")
    assert "tokens padding" in result.output and "records per batch\n" in result.output and "###" in result.output
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "--max-tokens 9",
        "--batch-size x",
        "--batch-size 4 --length nope",
        "--batch-size 4 --rows 2",
        "--pack 99 --quadratic 9",
        "--batch-size 4 --oversize alone",
        "--max-tokens 99 --by length",
    ],
)
def test_mistakes_take_one_line(data, arguments):
    result = plan(data, *arguments.split())
    assert result.exit_code and result.output.startswith("Error: ") and result.output.count("\n") == 1
