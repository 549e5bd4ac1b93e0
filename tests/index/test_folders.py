"""A folder gives the dataset's current records, each once, or an error that names the doubt."""

import gzip
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from support.sources import jsonl, own, parquet, put

from streambatch import BatchStream, DataError, Records, build_index
from streambatch.cli import main

LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 9\n".encode()


def fill(folder, names):
    """Each file holds two records that say which file it is."""
    for name in names.split(",") if "," in names else names.split():
        records = [{"file": name}] * 2
        content = parquet(records) if name.endswith("parquet") else jsonl(records)
        put(folder / name, gzip.compress(content) if name.endswith(".gz") else content)
    return folder


def files(source, **options):
    return " ".join(record["file"] for record in Records(source, **options)[::2])


def advised_glob(folder):
    with pytest.raises(ValueError, match="a glob") as error:
        Records(folder)
    return re.search(r"such as '([^']*\*[^']*)'", str(error.value))[1]


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


LAYOUTS = [
    {"train": "data/train-00000-of-00001.jsonl", "unsupervised": "data/unsupervised-00000-of-00001.jsonl"},
    {"train": "a_training.jsonl train2.jsonl", "validation": "dev.jsonl", "test": "x-eval.jsonl"},
    {"train": "en/train/a.jsonl train-clean/test.jsonl", "validation": "en/val/a.jsonl"},
    {"train": "training_data/train.jsonl", "test": "training_data/test.jsonl"},
    {"train": "TrainData.jsonl trainA/a.jsonl", "validation": "valset.jsonl", "test": "eng.testb.jsonl"},
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_are_never_merged(tmp_path, layout):
    fill(tmp_path, " ".join(layout.values()))
    with pytest.raises(ValueError, match="has the splits") as error:
        Records(tmp_path)
    for split, names in layout.items():
        assert repr(split) in str(error.value)
        assert files(tmp_path, split=split) == names
    assert sorted(files(advised_glob(tmp_path)).split()) == sorted(" ".join(layout.values()).split())
    with pytest.raises(ValueError, match=r"no split 'trian'.*did you mean 'train'"):
        Records(tmp_path, split="trian")


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_the_splits_are_those_that_datasets_finds(tmp_path, layout):
    data_files = pytest.importorskip("datasets.data_files")
    fill(tmp_path, " ".join(layout.values()))
    assert set(map(str, data_files.get_data_patterns(str(tmp_path)))) == set(layout)


def test_files_in_no_split_are_not_merged_with_train(tmp_path):
    fill(tmp_path, "holdout.jsonl train.jsonl")
    assert files(advised_glob(tmp_path)) == "holdout.jsonl train.jsonl"
    assert files(tmp_path, split="train") == "train.jsonl"
    assert files(tmp_path, split="holdout") == "holdout.jsonl"


def test_a_part_of_a_split_goes_by_its_own_name(tmp_path):
    fill(tmp_path, "dev-clean/a.jsonl dev-other/a.jsonl en/test.jsonl en/train.jsonl")
    assert files(tmp_path, split="dev-clean") == "dev-clean/a.jsonl"
    with pytest.raises(ValueError, match="no split 'en'"):
        Records(tmp_path, split="en")


@pytest.mark.parametrize("shard", ["a.jsonl", "a.parquet"])
def test_a_csv_with_the_columns_of_the_shards_is_not_passed_over(tmp_path, shard):
    fill(tmp_path, shard)
    put(tmp_path / "sizes.csv", b"rows\n2\n")
    put(tmp_path / "a.csv", b"file\na\n")
    assert files(tmp_path) == shard
    put(tmp_path / "more.csv", b"file\nb\n")
    with pytest.raises(ValueError, match=r"several formats.*more\.csv"):
        Records(tmp_path)


def test_a_folder_that_holds_nothing_out_is_read_whole(tmp_path):
    assert files(fill(tmp_path / "b", "contest.jsonl latest.jsonl"), split="train") == "contest.jsonl latest.jsonl"
    assert files(fill(tmp_path / "test", "a.jsonl"), split="test") == "a.jsonl"
    with pytest.raises(ValueError, match="no split 'train'"):
        Records(tmp_path / "test", split="train")
    with pytest.raises(ValueError, match=r"files in no split, such as 'corpus\.jsonl'"):
        Records(fill(tmp_path / "c", "corpus.jsonl test.jsonl"))
    for named in (tmp_path / "c/test.jsonl", f"{tmp_path}/c/*.jsonl"):
        with pytest.raises(ValueError, match="taken as given"):
            Records(named, split="test")


CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/a*"}
  - {split: held, path: ["en/b.jsonl", "**c.jsonl"]}
  %s
- config_name: de
  data_dir: de
---
"""


def test_a_card_says_what_the_splits_are(tmp_path):
    fill(tmp_path, "en/a.jsonl en/b.jsonl en/c.jsonl de/x.jsonl stray.jsonl")
    put(tmp_path / "README.md", (CARD % "").encode())
    for split in (None, "train"):
        with pytest.raises(ValueError, match="'en/train', 'en/held', 'de/train'"):
            Records(tmp_path, split=split)
    assert (files(tmp_path, split="en/held"), files(tmp_path, split="de")) == ("en/b.jsonl en/c.jsonl", "de/x.jsonl")
    put(tmp_path / "README.md", (CARD % "default: true").encode())
    assert files(tmp_path, split="train") == "en/a.jsonl"


def test_a_saved_dataset_dict_gives_only_its_current_files(tmp_path):
    datasets = pytest.importorskip("datasets")
    part = lambda *ids: datasets.Dataset.from_dict({"id": list(ids)})  # noqa: E731
    datasets.DatasetDict(a=part(7, 8), b=part(9)).save_to_disk(tmp_path, num_shards={"a": 2, "b": 1})
    datasets.DatasetDict(a=part(0, 1), b=part(2)).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path / "a").map(lambda row: {"id": 5})
    assert len(list(tmp_path.glob("a/*.arrow"))) == 4
    with pytest.raises(ValueError, match="the splits 'a', 'b'"):
        Records(tmp_path)
    assert list(Records(tmp_path, split="a")) == list(Records(tmp_path / "a")) == [{"id": 0}, {"id": 1}]


def test_a_folder_of_own_datasets_has_splits(tmp_path):
    for name in ("train", "val"):
        own(tmp_path / name, [{"file": name}])
    with pytest.raises(ValueError, match="the splits 'train', 'validation'"):
        Records(tmp_path)
    assert files(tmp_path, split="val") == "val"


def test_commands_and_shared_indexes_take_a_split(tmp_path):
    data = fill(tmp_path / "data", "train.jsonl test.jsonl notes.md")
    run("index", data, "--split", "test", "--output", tmp_path / "index")
    assert files(tmp_path / "index") == files(tmp_path / "index", split="test") == "test.jsonl"
    with pytest.raises(ValueError, match="made for the split 'test'"):
        Records(tmp_path / "index", split="train")
    run("index", fill(data, "test2.jsonl").parent / "index")
    assert files(tmp_path / "index") == "test.jsonl test2.jsonl"
    build_index(data, data, split="train")
    assert (files(data), files(data, split="test")) == ("train.jsonl", "test.jsonl test2.jsonl")
    assert "4 records" in run("verify", data, "--split", "test")
    assert json.loads(run("plan", data, "--split", "test", "--batch-size", 1, "--json"))["records"] == 4
    report = json.loads(run("info", data, "--split", "test", "--json"))
    assert report["taken"] == [f"{data}/test.jsonl", f"{data}/test2.jsonl"]
    assert report["passed_over"][f"{data}/train.jsonl"] == "not in the split 'test'"
    assert f"passed over: not a shard of any known format\n  {data}/notes.md" in run("info", data, "--split", "test")


def test_an_index_survives_a_copy_but_not_an_edit(tmp_path):
    build_index(fill(tmp_path / "data", "a.jsonl b.jsonl"), tmp_path / "data")
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copy)
    assert files(copy) == "a.jsonl b.jsonl"
    put(copy / "b.jsonl", [{"file": "c.jsonl"}] * 2)
    with pytest.raises(DataError, match="out of date"):
        Records(copy)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.jsonl a.jsonl.gz", "copies"),
        ("a.jsonl,a (1).jsonl", "copies"),
        ("a.jsonl,a copy.jsonl", "copies"),
        ("a.json a.jsonl", "copies"),
        ("p-0-of-2.jsonl p-1-of-2.jsonl p-0-of-1.jsonl", "two runs"),
        (f"p-0-of-1-{'a' * 16}.jsonl p-0-of-1-{'b' * 16}.jsonl", "two runs"),
        ("p-00000-of-00003.jsonl p-00001-of-00003.jsonl", r"missing.*p-00002-of-00003\.jsonl"),
        ("p-1-of-3.jsonl p-3-of-3.jsonl", r"missing.*: 'p-2-of-3\.jsonl';"),
        ("p-0-of-99999999999999.jsonl", "missing"),
        ("s/008.jsonl.gz s/010.jsonl.gz", r"missing.*s/009\.jsonl\.gz"),
        ("part.0.jsonl part.2.jsonl", r"missing.*part\.1\.jsonl"),
        ("a.jsonl b.jsonl.crdownload", "unfinished download"),
        ("a.jsonl a.jsonl.aria2", "unfinished download"),
        ("a.jsonl b.jsonl.dvc", "dvc pull"),
        ("a.jsonl more.dvc", "dvc pull"),
        ("a.jsonl index.json", "named like metadata"),
        ("data/a.parquet metadata/v1.metadata.json", "Iceberg"),
        ("a.parquet .hoodie/hoodie.properties", "Hudi"),
        ("index.json shard.00000.mds", r"sb\.Records\(streaming\.LocalDataset\('/"),
        ("index.json chunk-0-0.bin", r"sb\.Records\(litdata\.StreamingDataset\('/"),
        ("t.lance/_versions/1.manifest", r"import lance\.torch\.data, .*SafeLanceDataset\('/.*/t\.lance'\)"),
    ],
)
def test_doubts_are_named(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        Records(fill(tmp_path, names))


@pytest.mark.parametrize(
    "names",
    [
        "p-1-of-2.jsonl p-2-of-2.jsonl",
        "2019.jsonl 2021.jsonl",
        "log-2024-01.jsonl log-2024-03.jsonl",
        "at-0000.jsonl at-1000.jsonl",
        "k=1/part.0.jsonl k=1/part.2.jsonl",
        "manifest.json",
    ],
)
def test_sound_folders_are_not_doubted(tmp_path, names):
    assert files(fill(tmp_path, names)) == names


@pytest.mark.parametrize("names", ["a.json manifest.json", "s/p-0-of-3.jsonl.gz s/p-2-of-3.jsonl.gz"])
def test_the_advised_glob_takes_what_is_there(tmp_path, names):
    assert files(advised_glob(fill(tmp_path / "x[1]", names))) == names


def test_a_part_of_a_delta_table_is_refused_too(tmp_path):
    with pytest.raises(DataError, match="Delta"):
        Records(fill(tmp_path, "k=1/a.parquet _delta_log/0.json") / "k=1")


@pytest.mark.parametrize("name", ["test.txt", "test.json", "test.parquet", "test.png"])
@pytest.mark.parametrize(("content", "remedy"), [(LFS, "git lfs pull"), (b"/annex/objects/" + b"k" * 70, "annex get")])
def test_a_pointer_is_never_read_as_data(tmp_path, name, content, remedy):
    put(tmp_path / name, content)
    put(tmp_path / name.replace("test", "test2"), content)
    for source in (tmp_path, sorted(tmp_path.iterdir())):
        with pytest.raises(DataError, match=remedy):
            Records(source)


def test_pointers_in_another_split_do_no_harm(tmp_path):
    put(fill(tmp_path, "train.parquet dev.parquet.dvc") / "test.parquet", LFS)
    assert files(tmp_path, split="train") == "train.parquet"


def test_a_cache_of_the_hub_gives_its_current_snapshot(tmp_path):
    old, new = (f"snapshots/{digit * 40}/a.jsonl" for digit in "12")
    fill(tmp_path, f"{old} {new} blobs/abc")
    with pytest.raises(ValueError, match="name one of its snapshots"):
        Records(tmp_path)
    put(tmp_path / "refs/main", b"2" * 40)
    assert files(tmp_path) == new


def test_format_chooses_among_files_and_names_unknown_ones(tmp_path):
    assert files(fill(tmp_path / "a", "a.jsonl b.parquet"), format="parquet") == "b.parquet"
    assert files(fill(tmp_path / "b", "a.data b.data README"), format="jsonl") == "a.data b.data"
    assert Records(tmp_path / "a/a.jsonl", format="text")[0] == {"text": '{"file": "a.jsonl"}'}
    with pytest.raises(ValueError, match="leave out format="):
        Records(own(tmp_path / "c", [{"id": 0}]), format="jsonl")


def test_partition_columns_are_fields(tmp_path):
    frame = pd.DataFrame({"id": range(4), "year": [-1, -1, 5, 5], "place": ["a/b c", "x", "x", "é"]})
    frame.to_parquet(table := tmp_path / "run=7", partition_cols=["year", "place"])
    build_index(table, tmp_path / "index")
    for source in (table, f"{table}/*/*/*.parquet", sorted(table.rglob("*.parquet")), tmp_path / "index"):
        assert sorted(Records(source), key=lambda record: record["id"]) == frame.to_dict("records")
    records = Records(table).filter(lambda r: (r["year"] > 0) & (r["place"] == "x"))
    assert [(batch["id"].tolist(), batch["year"].tolist()) for batch in BatchStream(records, 4)] == [([2], [5])]
    assert list(Records(table / "year=5", fields=["place"])) == [{"place": "é"}, {"place": "x"}]
    assert Records(table).subset.source.fingerprint == Records(table).index.fingerprint


def test_partition_values_lose_nothing(tmp_path):
    fill(tmp_path, "code=007/n=1/a.jsonl code=8/n=__HIVE_DEFAULT_PARTITION__/file=x/a.jsonl")
    records = Records(tmp_path, fields=["code", "n", "file"])
    assert [(one["code"], one["n"], one["file"][:6]) for one in records[::2]] == [
        ("007", 1, "code=0"),
        ("8", None, "code=8"),
    ]
    assert len(records.filter(lambda r: np.isnan(r["n"]))) == 2
    batch = next(iter(BatchStream(Records(tmp_path, fields=["file", "code"]), 4, shuffle=False)))
    assert (batch["code"], len(batch["file"])) == (["007", "007", "8", "8"], 4)
