"""Runs of `steps=` over sources that are planned a few pages at a time."""

import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support.paged import PAGE_RECORDS, ids_of, length_of, use_tiny_pages, write

import streambatch as sb
from streambatch.core import paged_lengths
from streambatch.core.paged_lengths import PagedLengths
from streambatch.index import pages, store
from streambatch.index.unmerge import shard_indexes
from streambatch.plan import known_steps, paged, rounds
from streambatch.sources import shard_pages
from streambatch.storage import Location

COUNT = 1200
OPTIONS = {"length": "x", "buffer_size": "150KB"}


@pytest.fixture(autouse=True)
def tiny_limits(monkeypatch):
    use_tiny_pages(monkeypatch)
    monkeypatch.setattr(paged, "PAGES_PER_SET", 4)
    monkeypatch.setattr(paged, "RECORDS_PER_SET", 100)
    monkeypatch.setattr(rounds, "MOST_RECORDS", 150)
    monkeypatch.setattr(shard_pages, "PAGES_KEPT", 24)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_tiny_pages(monkeypatch)
        return write(tmp_path_factory.mktemp("paged"), range(COUNT))


def run(source, size, steps, *, ranks=1, state=None, step=None, **options):
    """The batches of all ranks, step by step, and the state after them."""
    streams = [
        sb.BatchStream(source, size, steps=5000, rank=r, world_size=ranks, **OPTIONS | options) for r in range(ranks)
    ]
    loaders = [sb.DataLoader(stream, num_workers=0) for stream in streams]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    for loader in loaders if step else ():
        loader.seek(step)
    batches = [batch for step in islice(zip(*loaders, strict=True), steps) for batch in step]
    return batches, loaders[0].state_dict()


def tokens_of(batches):
    return np.concatenate([batch["x"][batch.mask("x")].numpy() for batch in batches])


@pytest.mark.parametrize("size", [sb.TokenBudget(400), sb.Pack(100, rows=4), sb.Pack(100, rows=4, cut=True)], ids=repr)
def test_each_cycle_has_every_token_once_through_a_change_of_ranks(folder, size):
    records = sb.Records(folder)
    early, state = run(records, size, 9, ranks=3)
    late, _ = run(records, size, 42, ranks=2, state=state)
    lengths = np.array([length_of(number) for number in range(COUNT)])
    seen = np.bincount(tokens_of(early), minlength=COUNT)
    for step in range(0, len(late), 2):
        seen += np.bincount(tokens_of(late[step : step + 2]), minlength=COUNT)
        assert (seen <= lengths).all() or (seen >= lengths).all()
    assert (seen >= lengths).all() and (seen <= 2 * lengths).all()
    assert all((batch["y"] == -batch["x"]).all() and batch["x"].numel() <= 400 for batch in early + late)
    assert not records.index.has_all_blocks


def test_a_resumed_run_fetches_only_the_pages_near_it(folder, monkeypatch):
    whole, _ = run(folder, sb.TokenBudget(400), 62)
    _, state = run(folder, sb.TokenBudget(400), 60)
    fetched, page = set(), store.StoredIndex.page
    monkeypatch.setattr(store.StoredIndex, "page", lambda self, number: fetched.add(number) or page(self, number))
    monkeypatch.setattr(store.StoredIndex, "column", lambda *_: pytest.fail("a whole column was fetched"))
    assert ids_of(run(folder, sb.TokenBudget(400), 2, state=state)[0]) == ids_of(whole[60:])
    assert len(fetched) <= 20 < len(sb.Records(folder).index.pages) // 2


@pytest.mark.parametrize("options", [{}, {"lanes": 3}, {"shuffle": False}], ids=str)
def test_a_run_that_cuts_seeks_the_batches_that_running_gives_and_loses_no_token(
    folder, tmp_path, monkeypatch, options
):
    monkeypatch.setattr(known_steps, "_TOKENS_PER_SPARE", 30)
    options = options | {"buffer_size": "400KB"}
    few, size = write(tmp_path / "few", range(COUNT, COUNT + 300)), sb.Pack(100, rows=3, cut=True, eos=9999)
    early, state = run(sb.mix({"many": folder}), size, 7, ranks=3, **options)
    # The new source comes first, and so moves the places of what the change has left of the other.
    mixture = sb.mix({"few": few, "many": folder}, [1, 4])
    late, _ = run(mixture, size, 60, ranks=2, state=state, **options)
    seen = np.bincount(tokens_of(early + late))[: COUNT + 300]
    lengths = np.array([length_of(number) for number in range(COUNT + 300)])
    assert (seen >= lengths).all() and (seen <= 2 * lengths).all()
    assert len(tokens_of(late)) > 0.96 * 300 * len(late)
    for step in (66, 9, 38):
        sought, _ = run(mixture, size, 1, ranks=2, state=state, step=step, **options)
        assert tokens_of(sought).tolist() == tokens_of(late[2 * (step - 7) :][:2]).tolist()


def test_a_run_that_cuts_ends_at_any_step_and_seeks_it_through_few_pages(folder, monkeypatch):
    monkeypatch.setattr(known_steps, "_TOKENS_PER_SPARE", 30)
    fetched, page = [], store.StoredIndex.page
    monkeypatch.setattr(store.StoredIndex, "page", lambda self, number: fetched.append(number) or page(self, number))
    for steps in range(10**9, 10**9 + 3):
        loader = sb.DataLoader(sb.BatchStream(folder, sb.Pack(100, rows=4, cut=True), steps=steps, length="x"))
        fetched.clear()
        loader.seek(steps - 4)
        assert len(list(loader)) == 4 and len(fetched) < 40
        assert loader.state_dict()["finished"]


def test_sets_draw_on_all_the_storage_and_differ_between_cycles(folder):
    ids = np.array(ids_of(run(folder, 50, 48, length=None)[0])).reshape(2, COUNT)
    assert (np.sort(ids) == np.arange(COUNT)).all()
    assert all(len(set(part // (COUNT // 3))) == 3 for part in ids.reshape(-1, 200))
    assert len(set(ids[0, :200]) & set(ids[1, :200])) < 150
    assert ids_of(run(folder, 50, 25, length=None, shuffle=False)[0]) == [*range(COUNT), *range(50)]


def test_the_plan_does_not_depend_on_whether_the_index_stores_its_pages(folder, tmp_path, monkeypatch):
    before, state = run(folder, sb.TokenBudget(400), 10)
    copy = Location(shutil.copytree(folder, tmp_path / "copy"))
    monkeypatch.setattr(pages, "FEWEST_PAGES", 10**9)
    assert not store.save(copy, "streambatch", shard_indexes(store.load(copy))).manifest.paging
    after, _ = run(copy.url, sb.TokenBudget(400), 10, state=state)
    assert ids_of(before + after) == ids_of(run(folder, sb.TokenBudget(400), 20)[0])


def test_appended_records_join_the_cycle_under_way(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    early, state = run(copy, 20, 13)
    write(copy, range(COUNT, COUNT + 400), longer=300, append=True)
    late, _ = run(copy, 20, 67, state=state)
    assert sorted(ids_of(early + late)) == list(range(COUNT + 400))


def test_the_lengths_of_appended_records_are_not_fetched_again_for_every_buffer(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(paged_lengths, "_PAGES_KEPT", 5)
    copy = shutil.copytree(folder, tmp_path / "copy")
    _, state = run(copy, 20, 1, step=58)
    write(copy, range(COUNT, COUNT + 380), append=True)
    fetched, fetch = [], PagedLengths._fetched
    monkeypatch.setattr(PagedLengths, "_fetched", lambda self, pages: fetched.extend(pages) or fetch(self, pages))
    run(copy, sb.TokenBudget(100), 40, state=state, buffer_size="20KB")
    assert 0 < max(Counter(page for page in fetched if page > COUNT // PAGE_RECORDS).values()) <= 2


def test_a_slice_mixes_by_length_with_a_small_source_in_workers(folder, tmp_path):
    few = write(tmp_path / "few", range(40), longer=60)
    mixture = sb.mix([sb.Records(folder)[7:1100], few], [3, 1], by="length")
    stream = sb.BatchStream(mixture, sb.TokenBudget(1000), steps=130, **OPTIONS)
    tokens, seen = Counter(), Counter()
    for batch in sb.DataLoader(stream, num_workers=2):
        for source, number, length in zip(batch.sources.tolist(), ids_of([batch]), batch.lengths["x"], strict=True):
            tokens[source] += int(length)
            seen[number] += source == 0
    assert tokens[0] / tokens.total() == pytest.approx(0.75, abs=0.03)
    counts = [seen[number] for number in range(7, 1100)]
    assert sum(counts) == seen.total() and max(counts) - min(counts) <= 1 <= min(counts)
