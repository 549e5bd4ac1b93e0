"""`steps=`, schedules, changes on resuming and `seek`, an example at a time. test_long_runs.py combines them."""

import json
import logging
import math
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from click.testing import CliRunner
from support.plans import MadeUp, token_lengths
from support.samples import checked_ids, plain, tokens_of, write_tokens
from torch.utils.data import DataLoader as TorchLoader

import streambatch as sb
from streambatch.cli import main


def made_up(count, name="one", block=10):
    source = MadeUp([token_lengths(count) // 40 + 1], block)
    source.fingerprint = name
    return sb.Records(source)


def loader(source, size=8, state=None, workers=0, **options):
    one = sb.DataLoader(sb.BatchStream(source, size, **options), num_workers=workers)
    if state:
        one.load_state_dict(json.loads(json.dumps(state)))
    return one


def ids(batches):
    return [number for batch in batches for number in batch.record_ids.tolist()]


@pytest.mark.parametrize("size", [8, [3, 9, 6], sb.TokenBudget(100), {4: 8, math.inf: 3}, sb.Pack(64, rows=2)], ids=str)
def test_every_rank_takes_the_steps_and_no_record_comes_again_before_all_have(size):
    loaders = [loader(made_up(203), size, steps=40, length="a", rank=rank, world_size=3) for rank in range(3)]
    by_rank, counts = [list(one) for one in loaders], np.zeros(203, int)
    assert {len(one) for one in loaders + by_rank} == {40}
    for step in zip(*by_rank, strict=True):
        np.add.at(counts, ids(step), 1)
        assert counts.max() - counts.min() <= 1
    assert counts.min() >= 2


def test_each_cycle_has_a_new_order_and_new_draws():
    def transform(record, rng):
        return {"draw": rng.random()}

    batches = list(loader(made_up(40), steps=10, transform=transform))
    assert sorted(ids(batches[:5])) == sorted(ids(batches[5:])) and ids(batches[:5]) != ids(batches[5:])
    assert len({draw for batch in batches for draw in batch["draw"].tolist()}) == 80


def test_schedules_hold_from_their_steps_and_names_reach_batches_and_stats():
    weights = sb.Schedule({0: {"web": 3, "code": 1}, 10: {"web": 0, "code": 1}})
    source = sb.mix({"web": made_up(300), "code": made_up(70, "two")}, weights)
    one = loader(source, sb.Schedule({0: 8, 15: 2}), steps=20, workers=2)
    batches = list(one)
    assert [len(batch.source_names) for batch in batches] == [8] * 15 + [2] * 5
    assert Counter(name for batch in batches[:10] for name in batch.source_names) == {"web": 60, "code": 20}
    assert one.stats().sources == {"web": 60, "code": 70} and "'web' 46.2%" in str(one.stats())
    assert [name for name, _, _ in one.state_dict()["sources"]] == ["web", "code"]
    with pytest.raises(ValueError, match=r"record \d+ of source 'web' has a 'a' length"):
        loader(source, sb.TokenBudget(10), steps=20)


def test_a_run_goes_on_where_its_loop_was_left_and_a_finished_one_stays_finished():
    whole, one = ids(loader(made_up(500), steps=20)), loader(made_up(500), steps=20)
    assert ids(islice(one, 7)) + ids(one) == whole
    assert list(loader(made_up(500), state=one.state_dict(), steps=20)) == []
    longer = loader(made_up(500), state=one.state_dict(), steps=30)
    assert not longer.state_dict()["finished"] and len(set(whole + ids(longer))) == 240
    assert len(set(whole + ids(one))) == 320, "another pass has new records"
    with pytest.raises(ValueError, match="taken 20 steps, which is more than steps=10"):
        loader(made_up(500), state=one.state_dict(), steps=10)


def test_torchs_own_loader_goes_on_from_run_to_run(data):
    stream = sb.BatchStream(data, 8, steps=20)
    theirs = TorchLoader(stream, batch_size=None, num_workers=2, persistent_workers=True)
    assert len(set(checked_ids(theirs) + checked_ids(theirs))) == 320


def test_lanes_keep_one_order_through_a_change_of_ranks():
    def in_order(ranks, steps, count, state=None):
        options = {"steps": steps, "lanes": 4, "world_size": ranks}
        loaders = [loader(made_up(90), sb.TokenBudget(80), state, rank=rank, **options) for rank in range(ranks)]
        by_step = zip(*(islice(one, count) for one in loaders), strict=True)
        return [ids([batch]) for step in by_step for batch in step], loaders[0].state_dict()

    first, state = in_order(1, 100, 7)
    assert first + in_order(3, 40, 10, state)[0] == in_order(1, 37, 37)[0]


@pytest.mark.parametrize("size", [8, sb.TokenBudget(300)], ids=str)
def test_seeking_far_passes_over_what_lies_between(data, size):
    one = loader(data, size, steps=10**9)
    one.seek(10**9 - 2)
    state = one.state_dict()
    assert state["steps"] == 10**9 - 2 and plain(one) == plain(loader(data, size, state, steps=10**9))
    assert one.stats().batches == 2
    with pytest.raises(ValueError, match="cannot seek step 1,000,000,001"):
        one.seek(10**9 + 1)


@pytest.mark.parametrize("size", [8, [3, 4, 5], sb.TokenBudget(100)], ids=str)
def test_a_state_that_was_sought_to_the_very_end_can_be_saved_and_extended(size):
    one = loader(made_up(500), size, steps=7, length="a")
    passed = ids(loader(made_up(500), size, steps=7, length="a"))
    one.seek(7)
    later = list(loader(made_up(500), size, one.state_dict(), steps=9, length="a"))
    assert len(later) == 2 and not set(passed) & set(ids(later))


def test_half_the_ranks_with_twice_the_batch_finish_the_epoch_and_log_it_once(data, caplog):
    before = [loader(data, 4, rank=rank, world_size=4) for rank in range(4)]
    seen = [number for one in before for number in checked_ids(islice(one, 9))]
    with caplog.at_level(logging.INFO, "streambatch"):
        after = [loader(data, 8, before[0].state_dict(), rank=rank, world_size=2) for rank in range(2)]
        loader(data, 8, after[0].state_dict())
    assert [len(one) for one in after] == [25, 25]
    assert sorted(seen + checked_ids([*after[0], *after[1]])) == list(range(400))
    assert [record.getMessage() for record in caplog.records] == [
        "from step 9 of epoch 0 on, the stream has changed: batch_size was '4' and is now '8'"
    ]


def test_the_advice_for_batches_of_one_on_more_ranks_works():
    one = loader(made_up(32), 1, rank=0, world_size=8)
    one.seek(1)
    with pytest.raises(ValueError, match=r"what is left of epoch 0 .* even_steps=False"):
        len(loader(made_up(32), 1, one.state_dict(), rank=0, world_size=16))
    after = [loader(made_up(32), 1, one.state_dict(), rank=rank, world_size=16, even_steps=False) for rank in range(16)]
    assert len({number for each in after for number in ids(each)}) == 24


def test_records_that_were_appended_join_the_epoch(tmp_path):
    one = loader(write_tokens(tmp_path, [5] * 50), length="tokens")
    seen = checked_ids(islice(one, 3))
    with sb.ShardWriter(tmp_path, append=True) as writer:
        writer.write_all({"id": number, "tokens": tokens_of(number, 300)} for number in range(50, 60))
    for records, count in ((sb.Records(tmp_path), 60), (sb.Records(tmp_path)[:50], 50)):
        assert sorted(seen + checked_ids(loader(records, 8, one.state_dict(), length="tokens"))) == list(range(count))


def test_files_that_were_added_to_a_folder_join_the_epoch(tmp_path):
    def add(name, numbers):
        (tmp_path / name).write_text("".join(json.dumps({"id": number}) + "\n" for number in numbers))

    add("b.jsonl", range(30))
    add("c.jsonl", range(30, 50))
    one = loader(tmp_path)
    seen = ids(islice(one, 3))
    add("d.jsonl", range(50, 70))
    assert sorted(seen + ids(loader(tmp_path, state=one.state_dict()))) == list(range(70))
    add("a.jsonl", range(5))
    with pytest.raises(ValueError, match="new files that sort last"):
        loader(tmp_path, state=one.state_dict())


def test_a_source_cannot_be_taken_away_or_replaced():
    state = loader(sb.mix({"web": made_up(30), "code": made_up(20, "two")}, [1, 1]), steps=9).state_dict()
    for sources in ({"web": made_up(30)}, {"web": made_up(30), "code": made_up(20, "three")}):
        with pytest.raises(ValueError, match=r"the 20 records of source 'code' are not among today's"):
            loader(sb.mix(sources), state=state, steps=9)


def test_the_state_of_100_sources_is_under_20_kb_after_20_changes():
    random, state = np.random.default_rng(0), None
    sources = {f"corpus/part-{number:03}": made_up(40, str(number)) for number in range(100)}
    for count, first in ((99, 0), (100, 11)):
        weights = sb.Schedule({0: [1] * count} | {first + n: random.random(count).tolist() for n in range(11)})
        sizes = sb.Schedule({0: 1, first + 5: 9})
        one = loader(sb.mix(dict(list(sources.items())[-count:]), weights), sizes, state, steps=10**6)
        one.seek(first + 11)
        state = one.state_dict()
    assert len(state["recipes"]) > 20
    assert len(json.dumps(state)) < 20_000


def test_a_mixtures_length_never_varies_and_its_records_are_not_lost():
    source = sb.Records(MadeUp([np.repeat([1, 1, 1, 1, 1, 1, 1, 30], 300)], block=100))
    one = loader(sb.mix([source], [1], epoch_size=60), sb.TokenBudget(120), shuffle=False)
    epochs = [list(one) for _ in range(50)]
    assert len({len(batches) for batches in epochs}) == 1
    seen = sorted(number for batches in epochs for number in ids(batches))
    assert seen[:1] == [0] and seen == list(range(len(seen))) and len(seen) > 2100


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: loader(made_up(9), sb.Schedule({0: 1, 5: 2})), "pass steps="),
        (lambda: loader(sb.mix([made_up(9)], epoch_size=5), steps=3), "leave epoch_size=5 out"),
        (lambda: sb.Schedule({3: 1}), "needs a value for step 0"),
        (lambda: sb.mix({"web": made_up(9)}, {"wep": 1}), "did you mean 'web'"),
        (lambda: sb.mix({"web": made_up(9), "code": made_up(9)}, {"web": 1}), "lack 'code'"),
        (lambda: loader(made_up(9), steps=0), "steps must be at least 1"),
    ],
)
def test_mistakes_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def plan(*arguments):
    result = CliRunner().invoke(main, ["plan", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.output) if "--json" in arguments else result.output


def test_the_command_lists_any_step_of_settings_or_of_a_state(data, tmp_path):
    files = [tmp_path / f"part-{number}.jsonl" for number in range(2)]
    for file in files:
        file.write_text("".join(json.dumps({"id": row, "tokens": [1] * 5}) + "\n" for row in range(30)))
    lines, history, state = str(tmp_path / "*.jsonl"), [], None
    for sources, weights, ranks in (({"own": data}, [1], 2), ({"lines": lines, "own": data}, [1, 1], 3)):
        options = {"steps": 50, "length": "tokens", "world_size": ranks}
        loaders = [loader(sb.mix(sources, weights), 4, state, rank=rank, **options) for rank in range(ranks)]
        history += zip(*(islice(one, 5) for one in loaders), strict=True)
        state = loaders[0].state_dict()
    history += zip(*(islice(one, 2) for one in loaders), strict=True)
    (tmp_path / "state.json").write_text(json.dumps(state))

    for step in (0, 4, 5, 9, 11):
        listing = plan(data, lines, "--state", tmp_path / "state.json", "--step", step, "--json")
        found = [[(record["source"], record["id"]) for record in rank] for rank in listing]
        assert found == [list(zip(b.source_names, b.record_ids.tolist(), strict=True)) for b in history[step]]
    in_lines = [record for rank in listing for record in rank if record["source"] == "lines"]
    assert in_lines and all((r["file"], r["row"]) == (str(files[r["id"] // 30]), r["id"] % 30) for r in in_lines)

    text = plan(data, "--batch-size", 4, "--length", "tokens", "--ranks", 2, "--steps", 50, "--step", 3)
    assert "rank 1: 4 record(s)" in text and f"id {history[3][1].record_ids[0]} " in text
    shares = plan(data, lines, "--weights", "1,3", "--batch-size", 4, "--steps", 50)
    assert "75.0% of the records, gone through 2.50 times" in shares
