import codecs
import csv
import gzip
import io
import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.sources import csv_file, put
from support.tars import shard_at, tables

import streambatch as sb
from streambatch import formats
from streambatch.core.columns import to_records
from streambatch.core.schema import TEXT
from streambatch.formats.base import LARGE_RECORD
from streambatch.formats.decoding import Decoding
from streambatch.index import scan

RECORDS = [
    {"id": 1, "text": 'é, "quoted";\r\nand more', "zip": "007", "score": 0.5, "ok": True},
    {"id": -2, "text": "NA", "zip": "123", "score": 2.0, "ok": False},
    {"id": 3, "text": "", "zip": "+45", "score": None, "ok": True},
]
CLEAN = csv_file(RECORDS)
FRAME = pd.DataFrame(RECORDS)
AS_SAVED = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN,
    "lf": csv_file(RECORDS, lineterminator="\n"),
    "cr": csv_file(RECORDS, lineterminator="\r"),
    "semicolons": csv_file(RECORDS, delimiter=";"),
    "tabs": csv_file(RECORDS, delimiter="\t"),
    "stated delimiter": codecs.BOM_UTF8 + b"sep=:\r\n" + csv_file(RECORDS, delimiter=":"),
    "space after the delimiter": csv_file(RECORDS, delimiter="\t", quoting=csv.QUOTE_ALL).replace(b"\t", b", "),
    "all quoted": csv_file(RECORDS, quoting=csv.QUOTE_ALL),
    "empty rows": b"\r\n,,,,\r\n" + csv_file(RECORDS, lineterminator='\n\n,,,,\n \n,\n"","","","",""\n'),
    "delimiter at the end": csv_file(RECORDS, lineterminator=",,\n"),
    "empty first column": csv_file([{"": "", **record} for record in RECORDS]),
    "no final newline": CLEAN[:-2],
    "end-of-file mark": CLEAN + b"\x1a",
    "index of pandas": FRAME.to_csv().encode(),
    "index of pandas, saved twice": FRAME.rename_axis("Unnamed: 0").to_csv().encode(),
    "named index": FRAME.set_index("id").to_csv().encode(),
    "gzip": gzip.compress(CLEAN),
}


@pytest.mark.parametrize("block_size", [10, 1000])
@pytest.mark.parametrize("variant", AS_SAVED)
def test_files_as_people_save_them_give_the_clean_records(tmp_path, monkeypatch, variant, block_size):
    monkeypatch.setattr(scan, "BLOCK_SIZE", block_size)
    records = sb.Records(put(tmp_path / "a.csv", AS_SAVED[variant]))
    assert repr(list(records)) == repr(RECORDS)
    assert len(records.filter(lambda r: (r.length("zip") == 3) & (r.length("text") >= 0))) == 3


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([" 1", "2 "], [1, 2]),
        (["1", "", str(2**63 - 1)], [1, None, 2**63 - 1]),
        (["1", "-1e3", ".5", "inf"], [1.0, -1000.0, 0.5, math.inf]),
        (["TRUE", "false", ""], [True, False, None]),
        (["1", "NA"], None),
        (["1", "true"], None),
        (["1", str(2**64)], None),
        (["0.5", str(2**53 + 1)], None),
        (["1", "12e999"], None),
        (["", ""], None),
        (["2024-01-02", "2024-01-03"], None),
        (["1,5", "1,2,3"], None),
    ],
)
@pytest.mark.parametrize("together", [True, False])
def test_a_column_has_one_type_in_all_files_and_is_text_unless_nothing_is_lost(tmp_path, cells, expected, together):
    if not together and "1,5" in cells:
        cells = ["a", "1,2,3"]
    rows = [{"row": "r", "x": cell} for cell in cells]
    for number, part in enumerate([rows] if together else [[row] for row in rows]):
        put(tmp_path / f"{number}.csv", csv_file(part))
    assert repr([record["x"] for record in sb.Records(tmp_path)]) == repr(expected or cells)


def test_the_types_of_a_file_do_not_depend_on_what_was_opened_before(tmp_path):
    put(tmp_path / "b.csv", b"x\nabc\n")
    numbers = put(tmp_path / "a.csv", b"x\n1\n")
    assert list(sb.Records(tmp_path)) == [{"x": "1"}, {"x": "abc"}]
    assert list(sb.Records(numbers)) == [{"x": 1}]


def test_files_may_differ_in_their_columns_and_delimiters(tmp_path):
    put(tmp_path / "a.csv", b"x;y\n1;a\n")
    put(tmp_path / "b.tsv", b"y\tx\tz\nb, c\t2\t3\n")
    put(tmp_path / "c.csv", b"x,y\n")
    assert list(sb.Records(tmp_path)) == [{"x": 1, "y": "a"}, {"x": 2, "y": "b, c", "z": 3}]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b",0,1\n0,5,6\n", {"0": 5, "1": 6}),
        (b"0,1\n0.5,6\n", {"0": 0.5, "1": 6}),
        (b"land,2019,2020\na,5,6\n", {"land": "a", "2019": 5, "2020": 6}),
        (b"age,How was it?\n30,It was fine\n", {"age": 30, "How was it?": "It was fine"}),
        (b"Text of review\nIt was fine.\n", {"Text of review": "It was fine."}),
        (b"First name,Last name\nAda,Byron King\n", {"First name": "Ada", "Last name": "Byron King"}),
        (b",x\nAlice,1\n", {"Unnamed: 0": "Alice", "x": 1}),
        (b'size\n5" disk; used\n', {"size": '5" disk; used'}),
    ],
)
def test_odd_headers_that_leave_no_doubt(tmp_path, data, expected):
    assert list(sb.Records(put(tmp_path / "a.csv", data))) == [expected]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Sales\na,b\n1,2\n", "line 2: .*has 2 cells.* title"),
        (b"Sales\na;b\n1;2\n3;4\n", "line 1: .*title"),
        (b"Sales\na;b\n1;2\n", "line 1: .*title"),
        (b"Sales,,\n,,\na,b,c\n1,2,3\n", "line 1: .*title"),
        (b"1,a\n2,b\n", "line 1: .*add a first line that names"),
        (b"0,1,2\n3,4,5\n", "line 1: .*add a first line that names"),
        (b"Where is my card,lost\nIt is gone,lost\n", "line 1: .*add a first line that names"),
        (b"good,pos\nbad,neg\nfine,pos\n", "line 1: .*add a first line that names"),
        (b"LJ01-01|Yes\nLJ01-02|No\n", "line 1: .*add a first line that names"),
        (b"a.wav,yes\nb.wav,no\n", "line 1: .*add a first line that names"),
        (b"Where is my card?\nI lost it.\n", "line 1: .*add a first line that names"),
        (b"good morning,greeting\nsee you,farewell\n", "line 1: .*add a first line that names"),
        (b"turn it off\nplay some jazz\n", "line 1: .*add a first line that names"),
        (b"Hi,a\n" + b"see you,b\n" * 99 + b"hello there,a\n", "line 1: .*add a first line that names"),
        ("你好。,a\n再见。,b\n".encode(), "line 1: .*add a first line that names"),
        (b"a,b,a\n1,2,3\n", "line 1: several columns are named 'a'"),
        (b"a,b;c\n1,2;3\n", "line 1: the delimiter could be"),
        (b"a;b\nx;1,5\ny;2\n", "'1,5' in the column 'b'.* decimal points"),
        (b'a,b\n"x\ny",1\n2\n', "line 4: .*has 1 cells"),
        (b'a,b\nx,1\n"y,2\nz,3\n', "line 3: .*quote"),
        (b'a\tb\n"Hi" he said\t1\n', "line 2: .*quote"),
        (b"a,b\n1,2\na,b\n3,4\n", "line 3: the header comes again"),
        (b"a,\n" + b"1,\n" * 300 + b"1,2\n", "line 302: .*no name"),
        ("a,b\n1,é\n".encode("cp1252"), "line 2: .*save the file as UTF-8"),
        ("a,b\n1,2\n".encode("utf-16"), "line 1: .*UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_doubt_is_reported_with_file_line_and_cause(tmp_path, data, cause):
    with pytest.raises(sb.DataError, match=rf"a\.csv.*{cause}"):
        sb.Records(put(tmp_path / "a.csv", data))


def test_a_phrase_above_a_column_of_labels_is_a_name(tmp_path):
    rows = [{"Product name": f"Shoe {size}", "Colour": ("Red", "Blue")[size % 2]} for size in range(20)]
    assert list(sb.Records(put(tmp_path / "a.csv", csv_file(rows)))) == rows


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("Search Query", [f"buy item {n}" for n in range(60)]),
        ("Source Text,Target Text", [f"Open door {n},Ouvre la porte {n}" for n in range(60)]),
        ("word,meaning", [f"{'word' if n == 40 else 'o' * n},what entry {n} stands for" for n in range(1, 61)]),
        ("word,tag", [f"{'word' if n == 40 else 'o' * n},{'NV'[n % 2]}" for n in range(1, 61)]),
    ],
)
def test_a_column_that_sets_the_first_row_apart_settles_the_doubt(tmp_path, header, rows):
    records = sb.Records(put(tmp_path / "a.csv", "\n".join([header, *rows]).encode()))
    assert [",".join(record.values()) for record in records] == rows
    with pytest.raises(sb.DataError, match="could be data"):
        sb.Records(put(tmp_path / "b.csv", "\n".join(rows).encode()))


def test_a_part_without_the_header_is_refused(tmp_path):
    put(tmp_path / "part-0.csv", b"en,de\ncat,Katze\n")
    put(tmp_path / "part-1.csv", b"dog,Hund\ncow,Kuh\n")
    with pytest.raises(sb.DataError, match=r"part-1\.csv starts with 'dog', 'Hund'.* give every part a header"):
        sb.Records(tmp_path)
    put(tmp_path / "part-1.csv", b"en,de\ndog,Hund\ncow,Kuh\n")
    assert [record["en"] for record in sb.Records(tmp_path)] == ["cat", "dog", "cow"]


def test_a_large_row_is_a_block_of_its_own(tmp_path):
    rows = [{"text": text} for text in ("a", "b", "c\n" * LARGE_RECORD, "d" * 1_500_000, "e")]
    records = sb.Records(put(tmp_path / "a.csv", csv_file(rows)))
    assert list(records) == rows and records.subset.source.blocks.counts.tolist() == [2, 1, 1, 1]


CELLS = st.lists(st.sampled_from(["a", "é", ",", '"', "\n", "\r", " ", "\ufeff", "\\"]), max_size=5).map("".join)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=12), st.integers(1, 60))
def test_cells_are_those_that_python_reads(tmp_path_factory, rows, block_size):
    data = b"sep=,\n" + csv_file([{"x": x, "y": y} for x, y in [("first", "row"), *rows]])
    expected = csv.DictReader(io.StringIO(data[6:].decode(), newline=""))
    shard = shard_at(tmp_path_factory.getbasetemp() / "cells", data)
    reader = formats.get("csv", {"x": TEXT, "y": TEXT}, Decoding())
    blocks = [block for block, _ in reader.scan(shard, block_size)]
    found = [record for table in tables(reader, shard, blocks) for record in to_records(table)]
    assert found == [row for row in expected if (row["x"] + row["y"]).strip(" ")]


@pytest.mark.parametrize("first", ["I THINK SO", "WE COULD MAKE IT OUT OF RUBBER"])
def test_a_first_row_like_some_of_the_text_below_is_not_taken_as_a_header(tmp_path, first):
    rows = [" ".join([chr(65 + n % 26) + chr(65 + n // 26)] * (1, 3, 9)[n % 3]) for n in range(120)]
    (tmp_path / "bare.csv").write_text("\n".join([first, *rows]))
    with pytest.raises(sb.DataError, match="could be data"):
        sb.Records(tmp_path / "bare.csv")
    (tmp_path / "named.csv").write_text("\n".join(["spoken text", *rows]))
    assert [record["spoken text"] for record in sb.Records(tmp_path / "named.csv")] == rows
