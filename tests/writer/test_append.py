"""Appends that are run again, and readers of a dataset that is written to meanwhile."""

import pickle
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.written import ids_in, index_of, stray_files

import streambatch as sb
from streambatch.index.appended import earlier_versions
from streambatch.storage import Location


def records(numbers):
    return [{"id": number, "tokens": [0] * (1 + number % 9)} for number in numbers]


def by_writer(url, numbers, append):
    with sb.ShardWriter(url, append=append) as writer:
        writer.write_all(records(numbers))


def backwards_in_small_shards(url, numbers, append):
    with sb.ShardWriter(url, append=append, shard_size=1, compression=None) as writer:
        writer.write_all(records(numbers[::-1]))


def by_parts(url, numbers, append):
    for part in range(2):
        with sb.ShardWriter(url, part=part, append=append) as writer:
            writer.write_all(records(numbers[part::2]))
    sb.commit(url, range(2), append=append)


def in_parallel(url, numbers, append):
    sb.write_parallel(url, records, [numbers[:1], [], numbers[1:]], append=append)


WAYS = [by_writer, backwards_in_small_shards, by_parts, in_parallel]


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from(WAYS), st.integers(0, 2), st.sampled_from([True, True, "again"])),
        min_size=2,
        max_size=5,
    )
)
def test_records_are_added_again_only_when_that_is_asked_for(tmp_path_factory, runs):
    url, expected = tmp_path_factory.mktemp("data"), []
    for way, batch, append in runs:
        numbers = list(range(10 * batch, 10 * batch + 3))
        if numbers[0] in expected and append is True:
            with pytest.raises(FileExistsError, match=r'already has.*append="again"'):
                way(url, numbers, append)
        else:
            way(url, numbers, append)
            expected += numbers
        assert sorted(ids_in(url)) == sorted(expected)


def test_a_refused_append_leaves_nothing_and_other_keys_are_other_records(tmp_path):
    def write(key):
        with sb.ShardWriter(tmp_path, append=True) as writer:
            writer.write({"__key__": key, "id": 1})

    write("a")
    write("b")
    with pytest.raises(FileExistsError, match="already has"):
        write("a")
    assert ids_in(tmp_path) == [1, 1] and not stray_files(tmp_path)


def test_an_overwrite_forgets_what_was_written(tmp_path):
    by_writer(tmp_path, [1], True)
    with sb.ShardWriter(tmp_path, overwrite=True) as writer:
        writer.write_all(records([2]))
    by_writer(tmp_path, [1], True)
    assert ids_in(tmp_path) == [2, 1]


def unrepeatable(number):
    return [{"id": number, "name": uuid.uuid4().hex}]


def test_inputs_are_not_appended_twice_even_if_their_records_differ(tmp_path):
    sb.write_parallel(tmp_path, unrepeatable, [1, 2], append=True)
    with pytest.raises(FileExistsError, match=r"input number 1.*only the new inputs.*version="):
        sb.write_parallel(tmp_path, unrepeatable, [3, 2], append=True)
    sb.write_parallel(tmp_path, unrepeatable, [3], append=True)
    sb.write_parallel(tmp_path, unrepeatable, [2], append=True, version="2")
    assert ids_in(tmp_path) == [1, 2, 3, 2]


@pytest.mark.parametrize(("append", "expected"), [(True, [1, 2]), ("again", [1, 2, 1, 2])])
def test_a_parallel_append_that_crashed_after_its_commit_is_finished_by_a_rerun(
    tmp_path, monkeypatch, append, expected
):
    def crash(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Location, "remove", crash)
        sb.write_parallel(tmp_path, unrepeatable, [1, 2], append=True)
    assert sb.write_parallel(tmp_path, unrepeatable, [1, 2], append=append) == len(expected)
    assert ids_in(tmp_path) == expected and not stray_files(tmp_path)


def epoch(source, workers=0, **options):
    loader = sb.DataLoader(sb.BatchStream(source, 8, length="tokens", **options), num_workers=workers)
    return [batch["id"].tolist() for batch in loader]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_open_reader_keeps_its_records_through_appends(tmp_path, workers):
    by_writer(tmp_path, range(50), True)
    opened, expected = pickle.dumps(sb.Records(tmp_path)), epoch(tmp_path, workers)
    versions = {}
    for number in (0.5, 1000.5, 2.5):  # The column of ids changes its type, and that of lengths its width.
        versions[index_of(tmp_path).fingerprint] = len(ids_in(tmp_path))
        with sb.ShardWriter(tmp_path, append=True) as writer:
            writer.write({"id": number, "tokens": [0] * 300})
    assert epoch(pickle.loads(opened), workers) == expected
    ids = pickle.loads(opened).index.values("id")
    assert ids.dtype.kind == "i" and ids.tolist() == list(range(50))
    assert earlier_versions(index_of(tmp_path)) == versions and not stray_files(tmp_path)


def test_an_open_reader_is_told_of_an_overwrite_and_does_not_skip_it(tmp_path):
    by_writer(tmp_path, range(50), True)
    opened, planned = sb.Records(tmp_path), sb.BatchStream(tmp_path, 8, on_error="skip")
    with sb.ShardWriter(tmp_path, overwrite=True) as writer:
        writer.write_all(records(range(1, 60)))
    for read in (lambda: epoch(opened), lambda: list(planned)):
        with pytest.raises(sb.StorageError, match="was overwritten after it was opened"):
            read()
