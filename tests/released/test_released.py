"""What version 0.1.0 stored still opens and resumes, and plans are still what it made them.

A state holds only a position, so a plan that changes would lose some records of a resumed epoch and repeat others.
If a test here fails, mend the code. A plan can change only under a new state version that keeps the old plan too.
"""

import json
import shutil

import pytest
from released import cases

import streambatch as sb

EXPECTED = json.loads(cases.EXPECTED.read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cases.lay_out(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("name", cases.OWN + cases.FOREIGN)
def test_datasets_and_shared_indexes_open_whole(folder, name):
    assert cases.contents(sb.Records(folder / name)) == EXPECTED["contents"][name]


@pytest.mark.parametrize("name", cases.FOREIGN)
def test_files_give_the_same_records_when_indexed_anew(folder, name):
    assert cases.contents(cases.foreign(name)(folder)) == EXPECTED["contents"][name]


@pytest.mark.parametrize("name", ["values-zstd", "values-plain"])
def test_a_dataset_can_be_appended_to(folder, name, tmp_path):
    before = sb.Records(folder / name)
    compression = None if name == "values-plain" else "zstd"
    with sb.ShardWriter(
        shutil.copytree(folder / name, tmp_path / name), append=True, compression=compression
    ) as writer:
        writer.write_all(before)
    after = sb.Records(tmp_path / name)
    assert cases.contents(after[:5]) == cases.contents(after[5:]) == EXPECTED["contents"][name]


@pytest.mark.parametrize("name", cases.RESUMED)
def test_epochs_are_pinned(folder, name):
    assert cases.whole_epoch(cases.RESUMED[name], folder) == EXPECTED["epochs"][name]


@pytest.mark.parametrize("name", cases.SAMPLED)
def test_plans_for_much_data_are_pinned(folder, name):
    assert cases.first_batches(cases.SAMPLED[name], folder) == EXPECTED["first batches"][name]


def test_epochs_that_are_shuffled_again_are_pinned(folder):
    assert cases.later_epochs(folder) == EXPECTED["first batches"]["later epochs"]


@pytest.mark.parametrize("name", cases.RESUMED)
def test_states_resume_on_other_ranks(folder, name):
    saved = EXPECTED["states"][name]
    loaders = [cases.resumed(cases.RESUMED[name], folder, saved["state"], rank, 2) for rank in range(2)]
    assert [cases.summary(loader) for loader in loaders] == saved["on 2 ranks"]


@pytest.mark.parametrize("name", cases.ON_SEVERAL_LEGS)
def test_states_resume_on_the_same_ranks_and_workers(folder, name):
    saved, (ranks, workers, _) = EXPECTED["states"][name], cases.SEVERAL_LEGS[-1]
    loader = cases.resumed(cases.RESUMED[name], folder, saved["state"], 1, ranks, workers)
    assert cases.summary(loader) == saved["as saved"]


def test_weights_that_a_state_does_not_hold_in_full_can_change_once_it_is_saved_again(folder):
    state = EXPECTED["states"]["mixture by length"]["state"]
    changed = cases.case(cases.thirds([1, 1, 1], by="length"), cases.BUDGET)
    with pytest.raises(ValueError, match="load it with the settings that it had and save it again"):
        cases.resumed(changed, folder, state, 0, 1)
    state = cases.resumed(cases.RESUMED["mixture by length"], folder, state, 0, 1).state_dict()
    assert {source for batch in cases.resumed(changed, folder, state, 0, 1) for source in batch.sources.tolist()} == {
        0,
        1,
        2,
    }
