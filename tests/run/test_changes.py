"""Resuming under other settings or on more data, an example at a time. test_long_runs.py combines them."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from click.testing import CliRunner
from support.plans import MadeUp

import streambatch as sb
from streambatch.cli import main
from streambatch.plan import rest

SPLITTING = [{"cut": True}, {"oversize": "split"}]


def loader(source, size=8, state=None, **options):
    one = sb.DataLoader(sb.BatchStream(source, size, **options))
    if state:
        one.load_state_dict(json.loads(json.dumps(state)))
    return one


def tokens(batches):
    """The id and position of every token. A made-up record's tokens are their own positions."""
    found = Counter()
    for batch in batches:
        ids = np.repeat(batch.record_ids.numpy(), batch.lengths["a"].numpy())
        found.update(zip(ids.tolist(), batch["a"][batch.mask("a")].tolist(), strict=True))
    return found


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"lanes": 2}, {"steps": 22}], ids=str)
@pytest.mark.parametrize("how", SPLITTING, ids=str)
def test_full_rows_of_one_record_each_move_to_more_ranks(how, options):
    source, size = sb.Records(MadeUp([np.full(20, 16)], 10)), sb.Pack(8, **how)
    one = loader(source, size, **options)
    seen = list(islice(one, 3))
    after = [list(loader(source, size, one.state_dict(), rank=rank, world_size=2, **options)) for rank in range(2)]
    assert [len(batches) for batches in after] == [19, 19]
    found = tokens([*seen, *after[0], *after[1]])
    assert len(found) == 320 and set(found.values()) == {1}


def counting(count):
    """Both "a" and "labels" count up, and "b" has a length of its own, which is at times the same."""
    return [
        {"a": np.arange(5 + n % 19), "labels": np.arange(5 + n % 19), "b": np.arange(5 + n % 19 + (n == 0))}
        for n in range(count)
    ]


@pytest.mark.parametrize("how", [*SPLITTING, {"cut": True, "eos": 99}], ids=str)
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (4, {"transform": dict, "buckets": None}),
        ([3, 5], {"collate": lambda records: sb.Collate()(records)}),
        (sb.TokenBudget(50), {"buckets": [8, 24], "pad_to_bucket": True}),
        (sb.Pack(30), {}),
    ],
    ids=["one", "transform", "function", "budget", "pack"],
)
def test_a_size_that_cannot_split_delivers_just_the_rest_of_a_begun_record(how, size, options):
    rows, one = counting(40), loader(counting(40), sb.Pack(4, **how), length="a")
    seen = list(islice(one, 8))
    rest = list(loader(rows, size, one.state_dict(), length="a", **options))
    found = tokens(seen + rest)
    assert {pair: n for pair, n in found.items() if pair[1] != 99} == tokens(loader(rows, length="a"))
    assert any(batch["a"][:, 0].any() or batch.positions("a").ne(batch["a"]).any() for batch in rest)
    for batch in rest:
        assert batch.lengths["labels"].tolist() == batch.lengths["a"].tolist()
        if "transform" not in options:
            assert batch.lengths["b"].tolist() == [len(rows[n]["b"]) for n in batch.record_ids]


def test_the_rest_of_a_begun_record_needs_its_length_field():
    one = loader(counting(40), sb.Pack(4, cut=True), length="a")
    one.seek(2)
    for length in (None, "b"):
        with pytest.raises(ValueError, match="pass length='a'"):
            next(iter(loader(counting(40), 4, one.state_dict(), length=length)))


class Own:
    def __init__(self, rows, noise=lambda: 0):
        self.rows, self.noise = rows, noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return {"x": self.rows[number]["x"] + self.noise()}


def numbers(count, first=0):
    return [{"x": float(number)} for number in range(first, first + count)]


FORMS = {
    "list": list,
    "columns": lambda rows: {"x": np.array([row["x"] for row in rows])},
    "own": Own,
    "augmented": lambda rows: Own(rows, np.random.random),
    "filtered": lambda rows: sb.Records(rows).filter(lambda r: r["x"] % 3 != 1),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_data_in_memory_may_grow_but_not_change(form):
    def ids(batches):
        return [number for batch in batches for number in batch.record_ids.tolist()]

    one = loader(form(numbers(50)))
    seen, state = ids(islice(one, 3)), one.state_dict()
    assert sorted(seen + ids(loader(form(numbers(70)), state=state))) == sorted(ids(loader(form(numbers(70)))))
    for other in (numbers(70, first=300), numbers(20, first=300) + numbers(50), numbers(40)):
        with pytest.raises(ValueError, match="not among today's"):
            loader(form(other), state=state)


def test_a_dataset_of_the_same_size_with_other_lengths_is_refused():
    first, other = (Own([{"x": np.ones(1 + number * step % 7)} for number in range(50)]) for step in (1, 2))
    one = loader(first, length="x")
    list(one)
    with pytest.raises(ValueError, match="lengths differ"):
        loader(other, state=one.state_dict(), length="x")


def test_a_list_that_has_not_grown_is_checked_at_all_records_of_its_fingerprint():
    state = loader(numbers(50)).state_dict()
    for changed in range(0, 50, 7):
        other = numbers(changed) + numbers(1, first=300) + numbers(50)[changed + 1 :]
        with pytest.raises(ValueError, match="not among today's"):
            loader(other, state=state)


def test_what_is_left_does_not_fall_into_more_parts_with_each_change(monkeypatch):
    made, make = [], rest.LeftPlaces.__init__
    monkeypatch.setattr(rest.LeftPlaces, "__init__", lambda *arguments: made.append(make(*arguments)))
    source, state, seen = sb.Records({"x": np.arange(2000)}), None, []
    for size in range(2, 12):
        made.clear()
        one = loader(source, size, state)
        seen += islice(one, 2)
        state = one.state_dict()
    assert 9 <= len(made) <= 2 * 9
    seen += loader(source, 500, state)
    assert sorted(number for batch in seen for number in batch.record_ids.tolist()) == list(range(2000))


def test_a_dataset_that_is_never_the_same_has_one_state_on_all_ranks():
    first, second = (loader(Own(numbers(50), np.random.default_rng(seed).random)) for seed in range(2))
    assert first.state_dict() == second.state_dict()


def listed(listing):
    return [[(record["source"], record["id"]) for record in rank] for rank in listing]


def run_with_a_change(sources):
    """Each rank's records at each step, and the state before the last two."""
    steps, state = [], None
    for size, ranks in ((4, 2), (sb.TokenBudget(300), 3)):
        options = {"steps": 50, "length": "tokens", "world_size": ranks}
        loaders = [loader(sb.mix(sources), size, state, rank=rank, **options) for rank in range(ranks)]
        steps += zip(*(islice(one, 5) for one in loaders), strict=True)
        state = loaders[0].state_dict()
    steps += zip(*(islice(one, 2) for one in loaders), strict=True)
    records = [[list(zip(b.source_names, b.record_ids.tolist(), strict=True)) for b in step] for step in steps]
    return records, state, loaders[0]


def test_the_command_lists_the_steps_of_slices(data, tmp_path):
    steps, state, _ = run_with_a_change({"odd": sb.Records(data)[1::2], "some": sb.Records(data)[100:300:2]})
    (tmp_path / "state.json").write_text(json.dumps(state))
    for step in (0, 4, 5, 11):
        result = CliRunner().invoke(main, f"plan {data} --state {tmp_path}/state.json --json --step {step}")
        assert listed(json.loads(result.output)) == steps[step]


def test_the_loader_lists_the_steps_of_a_filter_as_the_command_advises(data, tmp_path):
    steps, state, one = run_with_a_change({"thirds": sb.Records(data).filter(lambda r: r["id"] % 3 == 0)})
    (tmp_path / "state.json").write_text(json.dumps(state))
    result = CliRunner().invoke(main, f"plan {data} --state {tmp_path}/state.json --step 4")
    assert result.exit_code and "loader.records_at(4)" in result.output
    one.load_state_dict(state)
    assert [listed(one.records_at(step)) for step in range(12)] == steps
    assert one.state_dict() == state


def test_a_rest_that_can_never_fill_a_step_is_refused_with_a_remedy_that_works():
    """An odd number of tokens is left, every further record adds two, and a row of one token cannot be halved."""
    source, options = MadeUp([[2] * 50]), {"length": "a", "steps": 20}
    first = loader(source, sb.Pack(1, cut=True), **options)
    assert len(list(islice(first, 3))) == 3
    options |= {"state": first.state_dict(), "rank": 0, "world_size": 2}
    with pytest.raises(ValueError, match="pass rows=2 or more"):
        list(loader(source, sb.Pack(1, cut=True), **options))
    assert len(list(loader(source, sb.Pack(1, rows=2, cut=True), **options))) == 17


def test_options_given_as_numpy_strings_make_the_same_state():
    def state(text):
        mixture = sb.mix([MadeUp([[3, 9] * 10])] * 2, [1, 2], by=text("length"))
        size = sb.TokenBudget(8, oversize=text("alone"))
        return loader(mixture, size, length="a", buckets=text("exact")).state_dict()

    assert repr(state(np.str_)) == repr(state(str))
