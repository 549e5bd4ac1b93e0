import datetime
import decimal
import gzip
import io
import json
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from support.media import noise, picture, save_media, sound, tone
from support.written import index_of, read_back, same, stray_files

import streambatch as sb
from streambatch.cli import main
from streambatch.cli.common import count_bins


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def refusal(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code and isinstance(result.exception, SystemExit)
    (line,) = result.stderr.splitlines()
    return line


def save_lines(name, records):
    with (gzip.open if name.endswith(".gz") else open)(name, "wt") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def save_tar(name, members):
    with tarfile.open(name, "w") as tar:
        for member, data in members.items():
            header = tarfile.TarInfo(member)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))


def test_gsm8k_comes_back_byte_for_byte(public_data):
    source = public_data / "gsm8k" / "train.jsonl"
    run("write", source, "out", "--tokenizer", "bytes", "--text-field", "question", "--text-field", "answer")
    records = read_back("out")
    assert all(bytes(r.pop("tokens").tolist()).decode() == f"{r['question']}\n{r['answer']}" for r in records)
    assert "".join(json.dumps(record) + "\n" for record in records).encode() == source.read_bytes()


def test_every_public_file_can_be_repacked(public_data):
    sources = [
        file for folder in ("jsonl", "parquet", "speech", "webdataset") for file in (public_data / folder).iterdir()
    ]
    for source in sources:
        run("write", source, source.name)
        assert len(read_back(source.name)) == len(sb.Records(source))


def test_optional_and_mixed_fields():
    save_lines("in.jsonl", [{"a": 1, "v": [1], "m": [1]}, {"v": [], "m": [[1], "x"], "t": "é"}, {"a": 0.5, "m": 3}])
    assert "3 records" in run("write", "in.jsonl", "out")
    assert same(
        read_back("out"),
        [
            {"a": 1.0, "v": np.array([1]), "m": [1], "t": None},
            {"a": None, "v": np.empty(0, "i8"), "m": [[1], "x"], "t": "é"},
            {"a": 0.5, "v": None, "m": 3, "t": None},
        ],
    )


def test_tars_keep_their_keys_and_their_bytes():
    npy = io.BytesIO()
    np.save(npy, np.arange(3, dtype="i2"))
    members = {"d/a.jpg": b"not decoded", "d/a.cls": b"7", "d/a.json": b"[1]", "d/a.x.npy": npy.getvalue()}
    save_tar("0.tar", members)
    save_tar("1.tar", members)
    run("write", "{0..1}.tar", "out")
    expected = [{"__key__": "d/a", "jpg": b"not decoded", "cls": 7, "json": [1], "x.npy": np.arange(3, dtype="i2")}] * 2
    assert same(read_back("out", keys=True), expected)
    run("write", "out", "again", "--compression", "none")
    assert same(read_back("again", keys=True), expected)


@pytest.mark.parametrize("form", ["in.tar", "in.parquet", "folder"])
def test_media_stay_decodable_with_their_rates_and_lengths(tmp_path, form):
    rows = [{"flac": sound(tone(800 * n), 8000, "FLAC"), "png": picture(noise(n, 4, 3))} for n in (1, 2, 3)]
    save_media(tmp_path / form, rows)
    run("write", form, "out")
    run("write", "out", "again")
    for folder in ("out", "again"):
        assert "damage" not in run("verify", folder).replace("no damage", "")
        records = sb.Records(folder)
        assert [(r["flac"].sample_rate, len(r["flac"]), r["png"].shape) for r in records] == [
            (8000, 800 * n, (n, 4, 3)) for n in (1, 2, 3)
        ]
        assert len(records.filter(lambda r: r["flac.duration"] * 10 == r.length("png"))) == 3
        assert [r["flac"] for r in sb.Records(folder, decode={"flac": False})] == [row["flac"] for row in rows]
    if form == "in.parquet":
        assert records[2]["flac.path"] == "2.flac"


def test_media_can_be_added_to_a_field_of_plain_bytes():
    with sb.ShardWriter("out") as writer:
        writer.write({"png": b"first"})
    save_tar("in.tar", {"a.png": b"second"})
    run("write", "in.tar", "out", "--append")
    assert [record["png"] for record in sb.Records("out")] == [b"first", b"second"]


def test_nested_records_stay_nested():
    with sb.ShardWriter("in") as writer:
        writer.write(record := {"seen": {"x": np.arange(2), "name": "a"}, "pair": (np.arange(1), 3)})
    run("write", "in", "out")
    np.testing.assert_equal(sb.Records("out")[0], record)


def test_absolute_keys_become_relative():
    save_tar("0.tar", {"/data/a.txt": b"x"})
    run("write", "0.tar", "out")
    assert read_back("out", keys=True) == [{"__key__": "data/a", "txt": "x"}]


def test_parquet_types_that_json_lacks():
    row = {"day": datetime.date(2020, 1, 2), "in": {"price": decimal.Decimal("1.10")}, "image": {"bytes": b"x"}}
    row["blobs"] = [b"y"]
    pq.write_table(pa.Table.from_pylist([row, {}]), "in.parquet")
    assert "field 'blobs' holds a bytes" in refusal("write", "in.parquet", "out")
    run("write", "in.parquet", "out", "--field", "day", "--field", "in", "--field", "image")
    assert read_back("out") == [
        {"day": "2020-01-02", "in": {"price": "1.10"}, "image.bytes": b"x"},
        {"day": None, "in": None, "image.bytes": None},
    ]


def test_jobs_share_one_file_and_change_nothing():
    save_lines("a.jsonl", ({"text": f"{i} " * 500} for i in range(1200)))
    save_lines("b.jsonl.gz", [{"text": "last"}])
    run("write", "a.jsonl", "b.jsonl.gz", "one", "--tokenizer", "bytes")
    run("write", "a.jsonl", "b.jsonl.gz", "two", "--tokenizer", "bytes", "--jobs", 2)
    assert same(read_back("one", keys=True), read_back("two", keys=True))
    assert len(index_of("two").shards) == 2 and not stray_files("two")


def test_a_tokenizer_file_never_cuts_or_pads(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=2)
    tokenizer.save("tokenizer.json")
    (tmp_path / "in.txt").write_text("a b c a\n\nb\n")
    run("write", "in.txt", "out", "--tokenizer", "tokenizer.json")
    assert [record["tokens"].tolist() for record in read_back("out")] == [[1, 2, 0, 1], [2]]
    assert "cannot be loaded" in refusal("write", "in.txt", "other", "--tokenizer", "missing.json")


def test_records_can_end_with_eos_and_keep_their_tokens_alone():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save("tokenizer.json")
    save_lines("in.jsonl", [{"text": "a " * (n % 7) + "<end>" * (n % 2), "tokens": n} for n in range(4100)])
    for eos in ("<end>", 2):
        run("write", "in.jsonl", "out", "--tokenizer", "tokenizer.json", "--eos", eos, "--field=tokens", "--overwrite")
        assert same(read_back("out"), [{"tokens": np.array([1] * (n % 7) + [2], "i4")} for n in range(4100)])
    for eos in ("</s>", 3):
        assert "such as '<end>'" in refusal("write", "in.jsonl", "other", "--tokenizer", "tokenizer.json", "--eos", eos)
    assert "such as 256" in refusal("write", "in.jsonl", "other", "--tokenizer", "bytes", "--eos", "<end>")
    assert "--eos has no effect" in refusal("write", "in.jsonl", "other", "--eos", 0)


@pytest.mark.parametrize("name", ["text", "tokens"])
def test_the_text_that_is_tokenised_need_not_be_kept(name):
    save_lines("in.jsonl", [{"id": 1, name: "ab"}])
    run("write", "in.jsonl", "out", "--tokenizer", "bytes", "--text-field", name, "--field", "id")
    assert same(read_back("out"), [{"id": 1, "tokens": np.array([97, 98], "i4")}])


@pytest.mark.parametrize(
    ("record", "cause"), [({"id": 1}, "it has no 'text'"), ({"text": "", "id": "\ud83d"}, "field 'id' has the lone")]
)
def test_a_record_that_cannot_be_written_is_named_by_its_file(tmp_path, record, cause):
    save_lines("a.jsonl", [{"text": "a"}] * 3)
    save_lines("b.jsonl", [{"text": "b"}, record])
    line = refusal("write", "a.jsonl", "b.jsonl", "out", "--tokenizer", "bytes")
    assert f"record number 2 of {tmp_path}/b.jsonl cannot be copied: {cause}" in line


def test_overwrite_and_append():
    save_lines("in.jsonl", [{"a": 1}])
    run("write", "in.jsonl", "out")
    assert "--overwrite" in refusal("write", "in.jsonl", "out")
    for jobs in (1, 2):
        assert "--append-again" in refusal("write", "in.jsonl", "out", "--append", "--jobs", jobs)
    run("write", "in.jsonl", "out", "--append-again")
    assert [record["__key__"] for record in read_back("out", keys=True)] == ["000000000", "000000001"]
    assert "holds the input" in refusal("write", "out", "out", "--overwrite")
    run("write", "in.jsonl", "out", "--overwrite")
    assert len(read_back("out")) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("write d/in.jsonl", "Missing argument 'OUTPUT'"),
        ("write d/in.jsonl d --overwrite", "holds the input"),
        ("write */in.jsonl d --overwrite", "holds the input"),
        ("write d d/out", "part of the input"),
        ("write d/in.jsonl empty.txt --overwrite", "is a file"),
        ("write missing.jsonl out", "no file"),
        ("write empty.txt out", "no records"),
        ("write d out --tokenizer bytes", "did you mean 'txet'"),
        ("write d out --text-field txet", "--tokenizer"),
        ("write d out --field text", "did you mean 'txet'"),
        ("write d out --shard-size 0", "above zero"),
        ("write d out --compression gzip", "'gzip' is not one of"),
        ("write d out --storage-options {secret", "JSON object"),
        ("info d --length size", "no field 'size'"),
        ("wirte", "No such command"),
    ],
)
def test_every_error_is_one_line(tmp_path, arguments, words):
    (tmp_path / "d").mkdir()
    (tmp_path / "empty.txt").touch()
    save_lines("d/in.jsonl", [{"txet": "a"}])
    line = refusal(*arguments.split())
    assert words in line and "secret" not in line
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["d", "empty.txt", "in.jsonl"]


def test_info():
    with sb.ShardWriter("data") as writer:
        writer.write_all({"mel": np.zeros((2, i), "f4"), "\x1b[2J": "text"} for i in range(1, 21))
    report = json.loads(run("info", "data", "--json"))
    assert (report["records"], report["shards"], report["fields"]["mel"]["shape"]) == (20, 1, [2, None])
    assert report["stored_bytes"] == index_of("data").shards[0].location.stat().size
    assert report["lengths"]["mel"]["total"] == 210
    assert report["lengths"]["mel"]["histogram"][-1] == {"low": 19, "high": 20, "records": 2}
    text = run("info", "data")
    assert "float32 array [2, *]" in text and "19 - 20  ###" in text and "\\x1b[2J" in text


def test_info_on_lengths_that_some_records_lack():
    save_lines("in.jsonl", [{"ids": [1, 2]}, {"ids": []}, {"ids": None}, {}, {"ids": [1] * 5}])
    text = run("info", "in.jsonl")
    assert "total 7, missing in 2" in text and "0 - 1  #" in text
    spread = json.loads(run("info", "in.jsonl", "--json"))["lengths"]["ids"]
    assert repr([spread[key] for key in ("min", "max", "missing")]) == "[0, 5, 2]"


@pytest.mark.parametrize("values", [[5], [0, 255], [1, 2, 2], [0.5, 1.5, 9.0], list(range(33))])
def test_bins_hold_what_they_say(values):
    bins = count_bins(np.array(values, "u1" if isinstance(values[0], int) else "f8"))
    assert [count for *_, count in bins] == [sum(low <= value <= high for value in values) for low, high, _ in bins]
    assert sum(count for *_, count in bins) == len(values)


@pytest.mark.parametrize("arguments", [["--help"], ["write", "in.jsonl", "out"]])
def test_no_heavy_imports(arguments):
    save_lines("in.jsonl", [{"a": 1}])
    command = [sys.executable, "-X", "importtime", "-m", "streambatch", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "pyarrow"}


def test_the_script_to_copy(request):
    script = request.config.rootpath / "scripts" / "write_shards.py"
    subprocess.run([sys.executable, script, "out"], check=True, capture_output=True)
    assert index_of("out").lengths("tokens").sum() > 100_000


@pytest.mark.parametrize("name", ["in.parquet", "in.csv", "in.jsonl"])
def test_a_column_of_keys_is_kept_like_any_other(name):
    records = [{"__key__": "d/a", "x": 1}, {"__key__": "b", "x": 2}]
    table = pa.Table.from_pylist(records)
    pq.write_table(table, "in.parquet")
    pyarrow.csv.write_csv(table, "in.csv")
    save_lines("in.jsonl", records)
    for fields in ([], ["--field", "x", "--field", "__key__"]):
        run("write", name, "out", "--overwrite", *fields)
        assert read_back("out", keys=True) == records
    run("write", name, "out", "--overwrite", "--field", "x")
    assert [record["__key__"] for record in read_back("out", keys=True)] == ["000000000", "000000001"]


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl"])
def test_keys_that_are_missing_or_numbers_or_no_names(name):
    def save(*keys):
        pq.write_table(pa.table({"__key__": keys, "x": range(len(keys))}), "in.parquet")
        save_lines("in.jsonl", [{"x": x} | ({"__key__": key} if key else {}) for x, key in enumerate(keys)])

    save(None, 17)
    run("write", name, "out")
    assert [record["__key__"] for record in read_back("out", keys=True)] == ["000000000", "17"]
    save("a.jpg")
    assert "with --field" in refusal("write", name, "numbered")
    run("write", name, "numbered", "--field", "x")
    assert read_back("numbered", keys=True) == [{"__key__": "000000000", "x": 0}]


def test_keys_that_the_input_lacks_cannot_be_named():
    save_lines("in.jsonl", [{"x": 1}])
    assert "'__key__' is not one of 'x'" in refusal("write", "in.jsonl", "out", "--field", "x", "--field", "__key__")


def test_keys_that_only_one_of_many_files_has_are_kept():
    for number in range(20):
        pq.write_table(pa.table({"x": [number]} | ({"__key__": ["a"]} if number == 1 else {})), f"{number:02d}.parquet")
    run("write", "*.parquet", "out")
    assert [record["__key__"] for record in read_back("out", keys=True)][:3] == ["000000000", "a", "000000002"]
