import gzip
import json
import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset as wds
from support.media import clip, noise, picture, save_media, sound, tone
from support.tars import npy
from support.written import index_of

import streambatch as sb
from streambatch.media import audio

RATES = (8000, 22_050, 44_100)
ROWS = [
    {
        "flac": sound(tone(1001 * n, rate, channels=n % 2 + 1), rate, "FLAC"),
        "png": picture(noise(n, 4, 3), orientation=6),
    }
    for n, rate in enumerate(RATES, 1)
]
MARKED = ["a.tar", "hub.parquet", "folder"]
UNMARKED = ["own shards", "binary columns", "in memory"]


@pytest.fixture
def source(tmp_path, form):
    if form == "own shards":
        with sb.ShardWriter(tmp_path / "own") as writer:
            writer.write_all(ROWS)
        return tmp_path / "own"
    if form == "binary columns":
        pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"
    return ROWS if form == "in memory" else save_media(tmp_path / form, ROWS)


def lengths(records, name, axis=0):
    return records.subset.lengths(name, axis).tolist()


def tar_of(tmp_path, *rows):
    return save_media(tmp_path / "a.tar", rows)


@pytest.mark.parametrize("form", MARKED)
def test_files_are_decoded_by_default_and_indexed_by_their_headers(source):
    records = sb.Records(source)
    assert [record["flac"].sample_rate for record in records] == lengths(records, "flac.sample_rate") == list(RATES)
    assert [len(record["flac"]) for record in records] == lengths(records, "flac") == [1001, 2002, 3003]
    assert [record["png"].shape for record in records] == [(4, n, 3) for n in (1, 2, 3)]
    assert lengths(records, "png") == lengths(records, "png.height") == [4, 4, 4]
    assert lengths(records, "png", 1) == lengths(records, "png.width") == [1, 2, 3]


@pytest.mark.parametrize("form", MARKED + UNMARKED)
def test_lengths_and_fields_follow_the_decoders(source):
    records = sb.Records(source, decode={"flac": sb.Audio(rate=16_000, mono=True), "png": sb.Image("L", (2, 5))})
    frames = [2002, 1453, 1090]
    assert [record["flac"].shape for record in pickle.loads(pickle.dumps(records))] == [(n,) for n in frames]
    assert lengths(records, "flac") == frames and lengths(records, "flac.duration") == [n / 16_000 for n in frames]
    assert [(f.kind, f.dtype, f.shape) for f in map(records.fields.get, ("flac", "png"))] == [
        ("array", "float32", (None,)),
        ("array", "uint8", (2, 5)),
    ]
    batches = list(sb.BatchStream(records, sb.TokenBudget(3000), length="flac"))
    assert sorted((*batch["flac"].shape, *batch["png"].shape) for batch in batches) == [
        (1, 2002, 1, 2, 5),
        (2, 1453, 2, 2, 5),
    ]


@pytest.mark.parametrize("form", MARKED + UNMARKED)
def test_a_function_gets_the_bytes_and_a_handler_a_name_too(source):
    records = sb.Records(source, decode={"flac": len, "png": wds.imagehandler("pil")})
    assert [(r["flac"], r["png"].size) for r in records] == [
        (len(row["flac"]), (4, n)) for n, row in enumerate(ROWS, 1)
    ]
    assert records.fields["flac"].kind == records.fields["png"].kind == "other"


@pytest.mark.parametrize("form", MARKED)
def test_false_leaves_a_field_as_it_is_stored(source, form):
    stored, kind = ({"bytes": ROWS[0]["png"], "path": "0.png"}, "json") if "hub" in form else (ROWS[0]["png"], "bytes")
    for decode in (False, {"png": False}):
        records = sb.Records(source, decode=decode)
        assert (records[0]["png"], records.fields["png"].kind) == (stored, kind)
    assert records[0]["flac"].sample_rate == 8000


def test_numbers_and_arrays_in_a_tar_take_decoders_too(tmp_path):
    row = {"cls": b"12", "npy": npy([1]), "wav.gz": gzip.compress(sound(tone(80), 8000)), "txt.gz": gzip.compress(b"a")}
    records = sb.Records(
        tar_of(tmp_path, row), decode={"cls": float, "npy": False, "wav.gz": sb.Audio(4000), "txt.gz": len}
    )
    assert repr(records[0]["cls"]) == "12.0" and records[0]["npy"] == row["npy"]
    assert records[0]["txt.gz"] == len(row["txt.gz"]) and [len(records[0]["wav.gz"])] == lengths(records, "wav.gz") == [
        40
    ]


def test_a_list_of_handlers_gives_what_webdataset_gives_but_never_unpickles(tmp_path):
    row = {"png": ROWS[0]["png"], "cls": b"3", "json.gz": gzip.compress(b"[1]"), "x.raw": b"abc", "y.raw": b"d"}
    path = tar_of(tmp_path, row | {"pkl": pickle.dumps(1)})
    for own in ([], [lambda key, data: int(data) + 1 if key.endswith(".cls") else None]):
        handlers = ["rgb", wds.handle_extension("x.raw", len), wds.torch_audio, *own]
        (theirs,) = wds.WebDataset(str(path), shardshuffle=False).decode(*handlers)
        records = sb.Records(path, decode=handlers)
        np.testing.assert_equal(records[0], {name: theirs[name] for name in row} | {"pkl": pickle.dumps(1)})
        assert records.fields["cls"].kind == ("other" if own else "number")


def test_our_decoders_in_a_list_take_every_field_of_their_kind(tmp_path):
    path = tar_of(tmp_path, ROWS[0] | {"b.jpg": picture(noise(8, 8, 3), "JPEG")})
    record = sb.Records(path, decode=[sb.Image(size=3), sb.Audio(mono=True)])[0]
    assert (record["png"].shape, record["b.jpg"].shape, record["flac"].shape) == ((3, 3, 3), (3, 3, 3), (1001,))


@pytest.mark.parametrize("form", ["a.tar", "folder"])
def test_alternative_extensions_feed_one_field(tmp_path, form):
    rows = [
        {"flac": sound(tone(800), 8000, "FLAC"), "png": picture(noise(2, 4, 3))},
        {"mp3": sound(tone(4800), 16_000, "MP3"), "jpg": picture(noise(3, 4, 3), "JPEG")},
    ]
    path = save_media(tmp_path / form, rows)
    records = sb.Records(path, fields=["jpg;png;webp", "flac;mp3"], decode={"flac;mp3": sb.Audio(rate=16_000)})
    assert lengths(records, "flac;mp3.duration") == [0.1, 0.3] and lengths(records, "jpg;png;webp") == [2, 3]
    (batch,) = sb.BatchStream(records, sb.TokenBudget(10_000), length="flac;mp3", shuffle=False)
    assert {name: batch[name].shape for name in records.fields} == {"jpg;png;webp": (2, 3, 4, 3), "flac;mp3": (2, 4800)}


@pytest.mark.parametrize("form", ["a.tar", "folder"])
def test_video_stays_bytes_and_has_frames_and_seconds(tmp_path, form):
    clips = [clip(5), clip(12)]
    path = save_media(tmp_path / form, [{"mp4": data} for data in clips])
    records = sb.Records(path)
    assert [record["mp4"] for record in records] == clips and lengths(records, "mp4") == list(map(len, clips))
    assert lengths(records, "mp4.frames") == [5, 12] and lengths(records, "mp4.duration") == [0.5, 1.2]
    assert lengths(sb.Records(path, decode={"mp4": len}), "mp4") == [5, 12]


def test_a_shared_index_that_may_have_estimated_mp3_lengths_is_passed_over(tmp_path, monkeypatch):
    path = tar_of(tmp_path, {"mp3": sound(tone(4000), format="MP3")})
    with monkeypatch.context() as patch:
        patch.setattr(audio, "measure", lambda file: {"frames": 1})
        sb.build_index(path, tmp_path / "index")
    assert lengths(sb.Records(tmp_path / "index"), "mp3") == [1]
    index = index_of(tmp_path / "index")
    notes = {key: value for key, value in index.manifest.notes.items() if key != "scan"}
    (tmp_path / "index/streambatch.json").write_bytes(replace(index.manifest, notes=notes).to_bytes())
    assert lengths(sb.Records(tmp_path / "index"), "mp3") == [4000]
    assert sb.build_index(tmp_path / "index").lengths("mp3").tolist() == [4000]


def test_a_length_function_is_run_again_for_another_decoder(tmp_path):
    path = tar_of(tmp_path, *ROWS)
    sources = [
        sb.Records(path, decode=decode).subset.source for decode in (True, {"flac": sb.Audio(8000)}, sb.Audio(9000))
    ]
    assert len({source.named_ranges()[0][0] for source in sources}) == 3


def test_a_file_that_fails_names_its_record_and_can_be_skipped(tmp_path):
    good = {"png": ROWS[0]["png"]}
    records = sb.Records(tar_of(tmp_path, *[good] * 150, {"png": b"?"}), decode={"png": sb.Image(size=2)})
    with pytest.raises(sb.DataError, match=r"record 150 .*a.tar.*'png' cannot be decoded"):
        list(sb.BatchStream(records, 200))
    assert sum(len(batch["png"]) for batch in sb.BatchStream(records, 200, on_error="skip")) == 150


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"decode": "pil"}, r"decode=\['pil'\]"),
        ({"decode": None}, "not understood"),
        ({"decode": len}, "not understood"),
        ({"decode": ["pill8"]}, "none of"),
        ({"decode": [len]}, "no handler"),
        ({"decode": [wds.torch_video]}, "nothing in decode= fits"),
        ({"decode": {"pgn": False}}, "did you mean 'png'"),
        ({"decode": {"png": "pil"}}, "imagehandler"),
        ({"decode": {"png": sb.Image}}, r"sb.Image\(\)"),
        ({"decode": {"png": False}, "fields": ["flac"]}, "decode names 'png'"),
        ({"unpickle": True}, "names of fields"),
        ({"unpickle": "png"}, "no pkl"),
        ({"unpickle": "png", "decode": False}, "says otherwise"),
    ],
)
def test_options_that_would_do_nothing_are_refused(tmp_path, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        sb.Records(tar_of(tmp_path, *ROWS), **options)


@pytest.mark.parametrize(("name", "words"), [("path", "pass files="), ("id", "transform"), ("meta", "transform")])
def test_a_field_that_holds_no_files_takes_no_decoder(tmp_path, name, words):
    (tmp_path / "a.jsonl").write_text(json.dumps({"path": "a.wav", "id": 1, "meta": {"a": 1}}))
    with pytest.raises(ValueError, match=f"not the bytes of files.*{words}"):
        sb.Records(tmp_path / "a.jsonl", decode={name: sb.Audio()})


@pytest.mark.parametrize("form", ["a.tar", "folder"])
@pytest.mark.parametrize("decode", [[sb.Image(size=4)], {"jpg": sb.Image(size=4)}])
def test_stray_extensions_join_the_commonest(tmp_path, form, decode):
    rows = [{name: picture(noise(5, 6, 3))} for name in ("png", "jpg", "JPEG", "jpg")]
    (batch,) = sb.BatchStream(sb.Records(save_media(tmp_path / form, rows), decode=decode), 4)
    assert batch.jpg.shape == (4, 4, 4, 3) and not {"png", "jpeg"} & batch.keys()
    with_mask = save_media(tmp_path / f"masked-{form}", [*rows, rows[0] | rows[1]])
    assert {"jpg", "png"} <= sb.Records(with_mask, decode=decode).fields.keys()


def test_a_key_comes_only_when_it_is_asked_for(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"__key__": "a", "x": 1}\n')
    records = sb.Records(tmp_path, lengths={"fields": len})
    assert list(records) == [records[0]] == [{"x": 1}]
    assert len(records.filter(lambda r: r.length("fields") == 1)) == 1


def test_a_hugging_face_dataset_may_have_only_the_paths_of_its_images(tmp_path):
    datasets = pytest.importorskip("datasets")
    folder = save_media(tmp_path / "photos", [{"png": picture(noise(n + 1, 4, 3))} for n in range(20)])
    paths = [str(folder / f"{n}.png") for n in range(20)]
    dataset = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    (batch,) = sb.BatchStream(sb.Records(dataset, decode=[sb.Image(size=2)]), 20)
    assert batch.image.shape == (20, 2, 2, 3)
    assert np.array_equal(sb.Records(dataset.with_format("pandas"))[3]["image"], noise(4, 4, 3))
    (folder / "1.png").unlink()
    assert len(sb.BatchStream(dataset, 4)) == 5  # Only a few files are read up front.
