"""Folders of files, and manifests that point to files."""

import io
import json
import os
import pickle
import re
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import soundfile
from click.testing import CliRunner
from PIL import Image
from support.cloud_mocks import REPOSITORY, HubServer
from support.servers import FileServer
from support.sources import parquet, put
from support.tars import npy

import streambatch as sb
from streambatch.cli import main
from streambatch.index import file_index

COUNT = 40


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def png(height=2, width=3):
    Image.new("RGB", (width, height)).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def flac(frames):
    soundfile.write(out := io.BytesIO(), np.zeros(frames), 8000, format="FLAC")
    return out.getvalue()


def array(number):
    return np.full((1 + number % 7, 200), number, np.float32)


@pytest.fixture
def clips(tmp_path):
    """Arrays that hold their own number, and a manifest of them in another folder."""
    for number in range(COUNT):
        put(tmp_path / "clips" / f"class {number // 10}" / f"{number:02}.npy", npy(array(number)))
    rows = [{"id": number, "file": f"../clips/class {number // 10}/{number:02}.npy"} for number in range(COUNT)]
    put(tmp_path / "lists" / "rows.jsonl", rows)
    put(tmp_path / "lists" / "rows.parquet", parquet(rows))
    return tmp_path / "clips"


def opened(root, kind, **options):
    if kind == "folder":
        return sb.Records(f"{root}/clips", **options)
    return sb.Records(f"{root}/lists/rows.{kind}", files={"npy": "file"}, **options)


def numbers(batches):
    return [int(number) for batch in batches for number in batch["npy"][:, 0, 0]]


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("kind", "start"), [("folder", "spawn"), ("folder", "fork"), ("jsonl", "fork"), ("parquet", None)]
)
def test_each_record_comes_once_through_a_resume(clips, kind, start):
    def loader(rank, **options):
        stream = sb.BatchStream(
            pickle.loads(pickle.dumps(opened(clips.parent, kind))),
            sb.TokenBudget(16),
            length="npy",
            buffer_size="60KB",
            rank=rank,
            world_size=2,
        )
        return sb.DataLoader(stream, **options)

    seen = []
    for rank in range(2):
        options = {"num_workers": 1, "multiprocessing_context": start} if start and rank else {}
        seen += numbers(islice(before := loader(rank), 2))
        (after := loader(rank, **options)).load_state_dict(before.state_dict())
        seen += numbers(after)
    assert sorted(seen) == list(range(COUNT)) != seen


def test_files_that_share_a_stem_are_a_record(tmp_path):
    for name, height in (("cat/a", 4), ("dog/a", 5)):
        put(tmp_path / f"{name}.PNG", png(height))
        put(tmp_path / f"{name}.depth.png", png())
        put(tmp_path / f"{name}.cls", b"%d\n" % height)
        put(tmp_path / f"{name}.json", b'{"score": 0.%d}' % height)
    for other in ("classes.txt", "cat/.DS_Store", "cat/a.PNG.bak", "README.md", "labels.json"):
        put(tmp_path / other, b"{}")
    records = sb.Records(tmp_path)
    first = records[0]
    assert (first.pop("png").shape, first.pop("depth.png").shape) == ((4, 3, 3), (2, 3, 3))
    assert first == {"cls": 4, "json": {"score": 0.4}, "path": "cat/a.PNG", "folder": "cat"}
    wanted = records.filter(lambda r: (r.length("png") == 5) & (r["folder"] == "dog") & (r["cls"] > r["json.score"]))
    assert [record["path"] for record in wanted] == ["dog/a.PNG"]
    assert sb.Records(tmp_path, fields=["__key__", "cls"], decode=False)[1] == {"__key__": "dog/a", "cls": b"5\n"}


def test_dots_in_names_do_not_merge_records(tmp_path):
    names = ["St. Bernard.png", "cat.0.png", "cat.1.png", "dog.0.png", "dog.1.png", "x.png"]
    for name in names:
        put(tmp_path / name, png())
    records = sb.Records(tmp_path)
    assert (list(records.fields), [record["path"] for record in records]) == (["png", "path", "folder"], names)


def test_speech_is_not_opened_as_its_transcripts(tmp_path):
    for split, frames in (("dev-clean", 100), ("train-clean-100", 800)):
        for number in range(2):
            put(tmp_path / split / "19" / f"19-{number}.flac", flac(frames + number))
        put(tmp_path / split / "19" / "19.trans.txt", b"19-0 A\n19-1 B\n")
    with pytest.raises(ValueError, match="has the splits"):
        sb.Records(tmp_path)
    stream = sb.BatchStream(sb.Records(tmp_path, split="train"), sb.TokenBudget(0.3), length="flac.duration")
    assert [sorted(batch.lengths["flac"].tolist()) for batch in stream] == [[800, 801]]


def test_where_rows_or_media_could_be_the_records_the_user_must_say(tmp_path):
    put(tmp_path / "rows.jsonl", [{"file": "0.png"}])
    put(tmp_path / "0.png", png())
    assert list(sb.Records(tmp_path)) == [{"file": "0.png"}]
    put(tmp_path / "1.png", png())
    with pytest.raises(ValueError, match=r"format='files'.*rows\.jsonl.*format='jsonl'.*files=\{"):
        sb.Records(tmp_path)
    assert len(sb.Records(tmp_path, format="files")) == len(sb.Records(f"{tmp_path}/*.png")) == 2
    assert sb.Records(tmp_path, format="jsonl", files={"image": "file"})[0]["image"].shape == (2, 3, 3)
    with pytest.raises(ValueError, match="a single record"):
        sb.Records(tmp_path / "0.png")


def test_any_files_can_be_records(tmp_path):
    for name in ("lang=en/a.txt", "lang=de/b.txt"):
        put(tmp_path / name, b"two\nlines")
    records = sb.Records(tmp_path, format="files", fields=["txt", "lang"])
    assert list(records) == [{"txt": "two\nlines", "lang": lang} for lang in ("de", "en")]


def test_public_arrays_read_as_numpy_reads_them(public_data):
    paths = sorted((public_data / "npy").iterdir())
    for record, path in zip(sb.Records(public_data / "npy"), paths, strict=True):
        np.testing.assert_array_equal(record["npy"], np.load(path), strict=True)


def test_only_files_near_a_change_are_measured_again(clips, monkeypatch):
    measured, measures = [], file_index._measures
    monkeypatch.setattr(file_index, "_GROUP", 4)
    monkeypatch.setattr(file_index, "_measures", lambda at, *rest: measured.append(at) or measures(at, *rest))
    for _ in range(2):
        sb.Records(clips)
    assert len(measured) == COUNT
    put(clips / "class 0" / "03b.npy", npy(np.zeros((99, 200), np.float32)))
    assert [record["path"] for record in sb.Records(clips).filter(lambda r: r.length("npy") > 9)] == ["class 0/03b.npy"]
    assert COUNT < len(measured) < 1.5 * COUNT


@pytest.mark.parametrize(
    ("kind", "harm"), [("folder", "missing"), ("folder", "changed"), ("jsonl", "missing"), ("jsonl", "cut")]
)
def test_harm_is_reported_by_file_and_can_be_skipped(clips, kind, harm):
    records, file = opened(clips.parent, kind), clips / "class 1" / "13.npy"
    file.unlink()
    if harm != "missing":
        put(file, npy(array(6))[: -9 if harm == "cut" else None])
        os.utime(file, (1, 1))
    with pytest.raises(sb.DataError, match=r"13\.npy"):
        list(sb.BatchStream(records, 8))
    assert sorted(numbers(sb.BatchStream(records, 8, on_error="skip"))) == [n for n in range(COUNT) if n != 13]


def test_the_commands_work_on_files_and_manifests(clips):
    manifest = (clips.parent / "lists" / "rows.jsonl", "--files", "npy=file")
    assert f"Measured the files of {COUNT} records" in run("index", clips).stdout
    assert "leave out --output" in run("index", clips, "--output", clips.parent / "index").stderr
    for source in ((clips,), manifest):
        assert json.loads(run("info", *source, "--length", "npy", "--json").stdout)["lengths"]["npy"]["max"] == 7
        assert (
            json.loads(run("plan", *source, "--length", "npy", "--max-tokens", 20, "--json").stdout)["records"] == COUNT
        )
        assert run("verify", *source).stdout.endswith("no damage\n")
    assert "float32 array [*, 200]" in run("info", clips).stdout
    put(clips / "class 1" / "13.npy", npy(array(6))[:-9])
    for source in ((clips,), manifest):
        [damage] = json.loads(run("verify", *source, "--json").stdout)["damage"]
        assert "13.npy" in damage["message"]


def test_a_remote_folder_and_its_cache(clips, moto, tmp_path):
    from streambatch.storage import Location

    bucket = Location("s3://bucket/loose files", moto)
    for path in sorted(clips.rglob("*.npy"))[:6]:
        (bucket / "clips" / path.name).write(path.read_bytes())
    records = opened(bucket, "folder", storage_options=moto, cache=tmp_path / "kept")
    first = numbers(sb.BatchStream(records, 4, length="npy"))
    (bucket / "clips" / "00.npy").remove()
    assert numbers(sb.BatchStream(records, 4, length="npy")) == first and sorted(first) == list(range(6))


def test_a_manifest_is_fetched_a_buffer_ahead(clips, web):
    stream = sb.BatchStream(opened(web.url, "jsonl"), 2, buffer_size="40KB")
    web.requests.clear()
    batches = iter(stream)
    first = numbers([next(batches)])
    assert len(web.requests) < COUNT / 2
    assert sorted(first + numbers(batches)) == list(range(COUNT))
    assert sum(path.endswith(".npy") for _, path, _ in web.requests) == COUNT


def test_credentials_go_only_to_the_store_of_the_manifest(clips, web):
    options = {"files": {"npy": "url"}, "storage_options": {"headers": {"X-Key": "secret"}}}
    with FileServer(clips / "class 0") as other:
        rows = [{"url": f"{other.url}/01.npy"}, {"url": f"{web.url}/clips/class%200/02.npy"}]
        local = put(clips.parent / "urls.jsonl", rows)
        assert [record["npy"][0, 0] for record in sb.Records(f"{web.url}/urls.jsonl", **options)] == [1, 2]
        with pytest.raises(ValueError, match="several stores"):
            sb.Records(local, **options)
        assert all("X-Key" in headers for *_, headers in web.requests)
        assert not any("X-Key" in headers for *_, headers in other.requests)
    put(local, [{"url": str(clips / "class 0" / "01.npy")}])
    with pytest.raises(ValueError, match="a remote manifest may not"):
        sb.Records(f"{web.url}/urls.jsonl", **options)


def test_rows_in_memory_with_paths_made_from_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2):
        put(tmp_path / "wavs" / f"{number}.flac", flac(100 * number))
    frame = pd.DataFrame({"id": [2, 1], "text": ["b", "a"]})
    with pytest.raises(FileNotFoundError, match=r"not there.*'clips/\{id\}'"):
        sb.Records(frame, files={"audio": "id"})
    records = sb.Records(frame, files={"audio": "wavs/{id}.flac"}, fields=["audio", "text"])
    [batch] = sb.BatchStream(records, 2, length="audio")
    assert sorted(zip(batch["text"], batch.lengths["audio"].tolist(), strict=True)) == [("a", 100), ("b", 200)]


def test_a_file_may_take_the_place_of_its_path_or_be_lacking(tmp_path):
    put(tmp_path / "a.png", png())
    manifest = put(tmp_path / "rows.jsonl", [{"image": "a.png", "n": 0}, {"image": None, "n": 1}])
    first, second = sb.Records(manifest, files={"image": "image"})
    assert (first["image"].shape, second) == ((2, 3, 3), {"image": None, "n": 1})
    for files, message in (({"n": "image"}, "have already"), ({"x": "imag"}, "did you mean"), ("image", "must map")):
        with pytest.raises((ValueError, TypeError), match=message):
            sb.Records(manifest, files=files)
    put(tmp_path / "a.png", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(sb.DataError, match="git lfs pull"):
        sb.Records(manifest, files={"image": "image"})


def test_kept_lengths_are_not_used_for_other_files_of_the_same_rows(tmp_path, web):
    def middle_length(folder):
        lengths = {"n": lambda record: len(record["x"])}
        return sb.Records(f"{folder}/rows.jsonl", files={"x": "{id}.npy"}, lengths=lengths).column("n")[10]

    for folder, length in (("a", 2), ("b", 3)):
        put(tmp_path / folder / "rows.jsonl", [{"id": number} for number in range(12)])
        for number in range(12):
            put(tmp_path / folder / f"{number}.npy", npy(np.zeros(length if number == 10 else 9)))
    assert [middle_length(f"{root}/{folder}") for root in (tmp_path, web.url) for folder in "ab"] == [2, 3, 2, 3]
    put(tmp_path / "a" / "10.npy", npy(np.zeros(4)))
    assert middle_length(tmp_path / "a") == 4


def test_files_on_the_hub_stay_at_the_commit_at_which_their_rows_were_opened(tmp_path):
    put(tmp_path / "data" / "a.npy", npy(array(1)))
    with HubServer(tmp_path) as hub:
        rows = {"url": [f"hf://{REPOSITORY}/data/a.npy"]}
        records = sb.Records(rows, files={"npy": "url"}, storage_options=hub.options)
        hub.push()
        put(tmp_path / "data" / "a.npy", npy(array(8)))
        assert pickle.loads(pickle.dumps(records))[0]["npy"][0, 0] == 1 and not hub.count("/resolve/main")


def fill(folder, names):
    for name in names.split():
        put(folder / name, flac(80) if name.endswith("flac") else png())
    return folder


def test_a_class_may_be_named_train_but_a_split_is_not_merged(tmp_path):
    assert len(sb.Records(fill(tmp_path / "a", "bus/1.png car/1.png train/1.png"))) == 3
    for folder, names in {"b": "holdout/1.png train/1.png", "c": "x/1.png y/1.png train/cat/1.png"}.items():
        with pytest.raises(ValueError, match="files in no split"):
            sb.Records(fill(tmp_path / folder, names))


def test_a_number_after_a_dot_makes_no_stray_field(tmp_path):
    assert len(sb.Records(fill(tmp_path, "1.png 1.5.png 2.png 3.png"))) == 4


def test_media_without_a_decoder_is_not_passed_over(tmp_path):
    fill(tmp_path, "a.png b.png c.HEIC")
    with pytest.raises(ValueError, match=r"c\.HEIC.*format='files'"):
        sb.Records(tmp_path)
    assert len(sb.Records(tmp_path, format="files")) == 3


def test_masks_in_a_folder_of_their_own_are_not_taken_for_records(tmp_path):
    fill(tmp_path / "a", "images/1.jpg images/2.jpg masks/1.png masks/2.png")
    with pytest.raises(ValueError, match="look like the labels") as error:
        sb.Records(tmp_path / "a")
    pairs = eval(re.search(r"sb\.Records\(.*\)", str(error.value))[0], {"sb": sb, "names": ["1", "2"]})
    assert [record["input"].shape == record["label"].shape for record in pairs] == [True, True]
    assert len(sb.Records(fill(tmp_path / "b", "mask/1.png no_mask/1.png"))) == 2


def test_the_advice_for_a_table_among_recordings_works(tmp_path):
    fill(tmp_path, "clips/a.flac clips/b.flac")
    put(tmp_path / "train.tsv", b"name\ttext\na\tyes\nb\tno\n")
    with pytest.raises(ValueError, match=r"files=\{'audio'.* as in 'clips/\{that_column\}\.flac'"):
        sb.Records(tmp_path)
    assert sb.Records(tmp_path, format="csv", files={"audio": "clips/{name}.flac"})[1]["audio"].shape == (80,)


def test_the_length_of_arrays_in_a_manifest_is_their_axis_that_varies(tmp_path):
    for number in range(6):
        put(tmp_path / f"{number}.npy", npy(np.ones((80, 1 + number))))
    records = sb.Records(put(tmp_path / "m.jsonl", [{"id": n} for n in range(6)]), files={"mel": "{id}.npy"})
    for size in (1, sb.TokenBudget(12)):
        assert sorted(n for batch in sb.BatchStream(records, size) for n in batch.lengths["mel"]) == [1, 2, 3, 4, 5, 6]


def test_the_advised_glob_loses_no_image(tmp_path):
    fill(tmp_path, "cat/1.jpg dog/1.png test_tube/1.JPEG")
    with pytest.raises(ValueError, match="has the splits") as error:
        sb.Records(tmp_path)
    assert len(sb.Records(str(error.value).rpartition("such as ")[2].strip("'"))) == 3
