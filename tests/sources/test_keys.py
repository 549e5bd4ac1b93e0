"""`fields=["__key__"]` gives the records' keys, or is refused at once."""

import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest

import streambatch as sb

WRITERS = {
    "jsonl": lambda table, path: path.write_text("\n".join(map(json.dumps, table.to_pylist()))),
    "parquet": pyarrow.parquet.write_table,
    "arrow": pyarrow.feather.write_feather,
    "csv": pyarrow.csv.write_csv,
}
NO_KEY = "fields names '__key__', but the records have only .*leave it out"


@pytest.mark.parametrize("extension", WRITERS)
@pytest.mark.parametrize("files", [None, {"blob": "path"}], ids=["alone", "with files"])
def test_a_table_gives_its_keys_or_says_that_it_has_none(tmp_path, extension, files):
    (tmp_path / "blob.bin").write_bytes(b"blob")
    table = pa.table({"__key__": ["007", "008"], "path": ["blob.bin"] * 2})
    keyed, plain = tmp_path / f"keyed.{extension}", tmp_path / f"plain.{extension}"
    WRITERS[extension](table, keyed)
    WRITERS[extension](table.drop_columns("__key__"), plain)

    records = sb.Records(keyed, fields=["__key__", *(files or ())], files=files)
    assert [batch["__key__"] for batch in sb.BatchStream(records, 2, shuffle=False)] == [["007", "008"]]
    with pytest.raises(ValueError, match=NO_KEY):
        sb.Records(plain, fields=["__key__"], files=files)
    with pytest.raises(ValueError, match="unpickle names '__key__'"):
        sb.Records(plain, unpickle=["__key__"], files=files)


@pytest.mark.parametrize("extension", WRITERS)
def test_keys_that_only_a_later_file_has_are_given(tmp_path, extension):
    WRITERS[extension](pa.table({"x": [1]}), tmp_path / f"a.{extension}")
    WRITERS[extension](pa.table({"x": [2], "__key__": ["k"]}), tmp_path / f"b.{extension}")
    assert list(sb.Records(tmp_path, fields=["__key__", "x"])) == [{"x": 1}, {"__key__": "k", "x": 2}]


@pytest.mark.parametrize("format", ["text", sb.TokenFile("uint16", eos=0x0A0A)], ids=["text", "tokens"])
def test_text_and_tokens_have_no_keys(tmp_path, format):
    (tmp_path / "data").write_bytes(b"ab\n\n")
    with pytest.raises(ValueError, match=NO_KEY):
        sb.Records(tmp_path / "data", format=format, fields=["__key__"])


def test_in_memory_the_key_is_a_field_like_any_other():
    table = pa.table({"__key__": ["a", "b"], "x": [1, 2]})
    for data in table, table.to_pylist():
        assert sb.Records(data)[1] == {"__key__": "b", "x": 2}
        assert sb.Records(data, fields=["__key__"])[1] == {"__key__": "b"}
