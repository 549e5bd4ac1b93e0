from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset, random_split

import streambatch as sb


class Counting(Dataset):
    def __init__(self, count, broken=None):
        self.count, self.broken, self.calls = count, broken or {}, Counter()

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        self.calls[number] += 1
        if number in self.broken:
            raise self.broken[number]
        return {"id": number, "x": np.ones(1 + number % 9, np.float32), "y": [0] * (1 + number % 4)}


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


@pytest.mark.parametrize("workers", [0, 2])
def test_tuples_stay_tuples(workers):
    X, y = torch.randn(100, 3).bfloat16(), torch.arange(100)
    part = random_split(TensorDataset(X.T.contiguous().T, y), [70, 30])[0]
    seen = []
    for inputs, labels in sb.DataLoader(sb.BatchStream(part, 16), num_workers=workers):
        assert torch.equal(inputs, X[labels]) and labels.dtype == torch.int64
        seen += labels.tolist()
    assert sorted(seen) == sorted(part.indices)
    assert type(sb.Records(part)[0]) is tuple and list(sb.Records(part, names=["X", "y"])[0]) == ["X", "y"]


def test_bare_and_nested_arrays_keep_their_form():
    assert next(iter(sb.BatchStream(np.ones((10, 3), ">f4"), 4))).shape == (4, 3)
    nested = sb.Records({"obs": {"image": torch.zeros(10, 2, 2), "state": np.ones((10, 3))}, "reward": np.arange(10.0)})
    assert nested[0]["obs"]["image"].shape == (2, 2)
    assert next(iter(sb.BatchStream(nested, 4)))["obs"]["state"].shape == (4, 3)


def test_only_a_few_records_are_read_up_front_and_lengths_take_one_pass():
    dataset = Counting(1000)
    stream = sb.BatchStream(dataset, 10)
    assert len(stream) == 100 and dataset.calls.total() <= 16
    sb.BatchStream(sb.Records(dataset, lengths={"x": 1 + np.arange(1000) % 9}), sb.TokenBudget(50), length="x")
    assert dataset.calls.total() <= 32
    stream = sb.BatchStream(dataset, sb.TokenBudget(50), length=["x", "y"])
    assert dataset.calls.total() <= 1048
    dataset.calls.clear()
    assert sorted(ids(stream)) == list(range(1000)) and dataset.calls.total() <= 1016


def test_the_shuffle_is_full_whatever_the_buffer():
    order = np.array(ids(sb.BatchStream({"id": np.arange(20_000)}, 100, buffer_size="10KB")))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.03 and np.ptp(order[:100]) > 18_000


def test_getitems_gets_whole_batches():
    class Batched(Counting):
        def __getitems__(self, numbers):
            sizes.append(len(numbers))
            return [self[number] for number in numbers]

    sizes = []
    assert ids(sb.BatchStream(Batched(10), 4, shuffle=False)) == list(range(10)) and sizes == [4, 4, 2]


@pytest.mark.parametrize("share", [1, 3, 7])
def test_a_dataset_whose_length_is_one_ranks_share_is_read_whole(share):
    class Streaming(IterableDataset):
        __iter__ = None

        def __len__(self):
            return -(-100 // share)

        def __getitem__(self, number):
            return {"id": range(100)[number]}

    assert sorted(ids(sb.BatchStream(Streaming(), 8))) == list(range(100))


def test_a_failing_record_is_named_or_skipped_but_a_failing_machine_is_not():
    dataset = Counting(300, {0: KeyError("label"), 17: ValueError("truncated")})
    with pytest.raises(sb.DataError, match="Counting failed on record 0 with KeyError"):
        list(sb.BatchStream(dataset, 8, shuffle=False))
    assert sorted(ids(sb.BatchStream(dataset, 8, on_error="skip"))) == sorted({*range(300)} - {0, 17})
    with pytest.raises(PermissionError):
        list(sb.BatchStream(Counting(300, {17: PermissionError(13, "denied")}), 8, on_error="skip"))


def test_values_that_the_first_records_do_not_show_are_kept_or_refused():
    rows = [{"value": 0.5 if number == 501 else number} for number in range(1000)]
    assert sb.BatchStream(rows, 1000, shuffle=False).__iter__().__next__()["value"][501] == 0.5
    rows[502]["rare"] = 1
    with pytest.raises(ValueError, match=r"record 502 .* 'rare'"):
        list(sb.BatchStream(rows, 100))


def test_a_data_frame_keeps_its_values():
    frame = pd.DataFrame(
        {
            0: np.float32([0.5, np.nan, 2]),
            "big": np.uint64([2**63 + 1, 1, 2]),
            "text": ["NA", None, "007"],
            "count": pd.array([1, 2, 3], "Int32"),
            "kind": pd.Categorical(["a", "b", "a"]),
        },
        index=[7, 8, 9],
    )
    (batch,) = sb.BatchStream(frame, 3, shuffle=False)
    assert list(batch) == ["0", "big", "text", "count", "kind"]
    assert batch["0"].dtype == torch.float32 and batch["0"].isnan().tolist() == [False, True, False]
    assert batch.big.tolist() == [2**63 + 1, 1, 2] and batch["count"].dtype == torch.int32
    assert batch.text == ["NA", None, "007"] and batch.kind == ["a", "b", "a"]
    assert sb.Records(frame).column("kind").tolist() == ["a", "b", "a"]


def test_a_hugging_face_dataset_keeps_its_selection_format_and_transform():
    import datasets

    dataset = datasets.Dataset.from_dict({"id": range(20), "text": ["a"] * 20}).select(range(19, 4, -2))
    assert ids(sb.BatchStream(dataset, 4, shuffle=False)) == list(range(19, 4, -2))
    assert list(sb.Records(dataset.with_format(None, columns=["id"])).fields) == ["id"]
    doubled = dataset.with_transform(lambda rows: {"id": [2 * number for number in rows["id"]]})
    assert ids(sb.BatchStream(doubled, 4, shuffle=False)) == list(range(38, 8, -4))
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([0]))
    assert len(sb.Records(splits, split="test")) == 1
    with pytest.raises(ValueError, match=r"'train', 'test'.*split="):
        sb.Records(splits)
    with pytest.raises(TypeError, match="can only be iterated"):
        sb.Records(dataset.to_iterable_dataset())


def test_the_images_of_a_hugging_face_dataset_take_a_decoder():
    import datasets
    from PIL import Image

    dataset = datasets.Dataset.from_dict({"image": [Image.new("RGB", (8 + n, 6)) for n in range(4)]})
    assert sb.Records(dataset)[1]["image"].shape == (6, 9, 3)
    (batch,) = sb.BatchStream(sb.Records(dataset, decode={"image": sb.Image(size=4)}), 4)
    assert batch.image.shape == (4, 4, 4, 3)


def test_a_state_of_other_arrays_is_refused():
    state = sb.DataLoader(sb.BatchStream(np.arange(50), 4)).state_dict()
    sb.DataLoader(sb.BatchStream(np.arange(50), 4)).load_state_dict(state)
    with pytest.raises(ValueError, match="other data"):
        sb.DataLoader(sb.BatchStream(np.arange(50) + 1, 4)).load_state_dict(state)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"a": np.ones(3), "b": np.ones(4)}, {}, "a row for every record"),
        (pa.table({"a": pa.array([], pa.int64())}), {}, "no records"),
        ([(1, 2)], {"names": ["x"]}, "a name for each of the 2"),
        ([{"a": 1}], {"names": ["x"]}, "rename"),
        ([{"tokens": 1}], {"fields": ["token"]}, "did you mean 'tokens'"),
        ([{"a": 1}], {"cache": True}, "cache= has no effect"),
        ((np.ones(3), np.ones(3)), {}, "TensorDataset"),
        ({"train": "a.jsonl"}, {}, "list of paths"),
    ],
)
def test_mistakes_are_refused(source, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sb.Records(source, **options)


def test_a_state_does_not_load_into_other_records_of_the_same_form():
    def split(seed):
        return random_split(Counting(20), [10, 10], torch.Generator().manual_seed(seed))[0]

    for make in (split, lambda seed: [{"id": seed + number} for number in range(10)]):
        state = sb.DataLoader(sb.BatchStream(make(0), 2)).state_dict()
        sb.DataLoader(sb.BatchStream(make(0), 2)).load_state_dict(state)
        with pytest.raises(ValueError, match="data"):
            sb.DataLoader(sb.BatchStream(make(1), 2)).load_state_dict(state)


def test_advice_for_what_is_taken_for_paths():
    with pytest.raises(TypeError, match=r"list\(records\).*ShardWriter"):
        sb.Records({"id": number} for number in range(3))
    with pytest.raises(FileNotFoundError, match=r'\{"text": texts\}'):
        sb.Records(["Is this a text? " * 99, "It is."])


@pytest.mark.parametrize("keys", [["a" * 99, "b" * 99], pd.date_range("2020", periods=2)], ids=["long text", "times"])
def test_long_text_and_times_can_be_keys(keys):
    records = sb.Records(pd.DataFrame({"key": list(keys) * 2, "x": range(4)}))
    assert [record["x"].tolist() for record in records.group("key")] == [[0, 2], [1, 3]]
    assert sorted(part.column("x").tolist() for part in records.split([0.5, 0.5], by="key")) == [[0, 2], [1, 3]]


def test_a_column_may_be_any_sequence():
    assert list(sb.Records({"id": range(2), "text": ("a", "b")})) == [{"id": 0, "text": "a"}, {"id": 1, "text": "b"}]


def test_masked_values_are_not_read_as_data():
    with pytest.raises(ValueError, match=r"'x' has masked values.*filled"):
        sb.Records({"x": np.ma.array([1, 2], mask=[False, True])})


@pytest.mark.parametrize(("option", "name"), [("unpickle", "blb"), ("fields", "blb"), ("fields", "__key__")])
def test_an_option_that_names_no_field_is_refused(option, name):
    with pytest.raises(ValueError, match=f"{option} names '{name}', but the records have only 'blob'"):
        sb.Records([{"blob": b"x"}], **{option: [name]})


def test_long_text_in_an_arrow_table_is_a_column():
    texts = ["a" * 5000, None, "b"]
    assert sb.Records(pa.table({"text": texts})).column("text").tolist() == texts
    assert sb.Records(pa.table({"text": texts[::2]})).column("text").tolist() == texts[::2]
