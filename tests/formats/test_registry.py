import gzip
import subprocess
import sys

import numpy as np
import pytest
from support.sources import arrow, csv_file, jsonl, parquet, plain, put, webdataset

import streambatch as sb
from streambatch import formats
from streambatch.core.columns import Encoded
from streambatch.formats.lines import Lines

RECORDS = [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}]


def parse(line):
    return np.array(line.split(), np.int64)


class Numbers(Lines):
    def table(self, lines):
        return {"values": Encoded(lines, parse)}


def test_a_new_format_takes_one_method_and_one_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "streambatch.formats.numbers", sys.modules[__name__])
    monkeypatch.setitem(formats.REGISTRY, "numbers", formats.FormatEntry("numbers.Numbers", ("nums",)))
    put(tmp_path / "a.nums", b"1 2 3\n4\n")
    put(tmp_path / "b.nums.gz", gzip.compress(b"5 6\n"))
    assert plain(list(sb.Records(tmp_path))) == [{"values": [1, 2, 3]}, {"values": [4]}, {"values": [5, 6]}]
    (batch,) = sb.BatchStream(tmp_path, sb.TokenBudget(9), length="values")
    assert sorted(batch.lengths["values"].tolist()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("format", "write"),
    [("csv", csv_file), ("json", jsonl), ("jsonl", jsonl), ("parquet", parquet), ("feather", arrow)],
)
def test_the_format_that_is_named_wins_over_the_extension(tmp_path, format, write):
    assert list(sb.Records(put(tmp_path / "a.txt", write(RECORDS)), format=format)) == RECORDS


@pytest.mark.parametrize("format", ["excel", "streambatch", "tokens", "tokens?eos=1", "csv?delimiter=;", 7])
def test_an_unknown_format_is_refused_with_the_choices(tmp_path, format):
    with pytest.raises((ValueError, TypeError), match=r"'parquet'.*TokenFile"):
        sb.Records(put(tmp_path / "a.jsonl", RECORDS), format=format)


def test_a_table_beside_shards_is_passed_over_only_if_it_is_the_smaller(tmp_path):
    put(tmp_path / "part.jsonl", RECORDS)
    put(tmp_path / "counts.csv", b"rows\n2\n")
    assert list(sb.Records(tmp_path)) == RECORDS
    put(tmp_path / "more.csv", csv_file(100 * RECORDS))
    with pytest.raises(ValueError, match="several formats"):
        sb.Records(tmp_path)


def test_reading_tars_does_not_import_pyarrow(tmp_path):
    path = put(tmp_path / "a.tar", webdataset([{"id": 1, "tokens": [1], "text": "a"}]))
    script = "import sys, streambatch as sb; assert list(sb.Records(sys.argv[1])) and 'pyarrow' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, path], check=True)
