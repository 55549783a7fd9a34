"""JSON documents, Parquet datasets and workbook formats."""

import datetime
import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from gatework import DataError
from gatework.data import ReadOptions, iter_table_chunks, read_series, read_table

DATES, VALUES = [f"2024-01-0{day}" for day in range(1, 7)], [1.5, 2, 3, 4, 5, 6]
PAIRS = list(zip(DATES, VALUES, strict=True))
RECORDS = [{"date": date, "value": value} for date, value in PAIRS]
UNIX_SECONDS = [int(pd.Timestamp(date).timestamp()) for date in DATES]
DOCUMENTS = {
    "envelope": {"status": "ok", "messages": ["a"], "links": [{"rel": "x"}], "response": {"data": RECORDS}},
    "metadata, then records": [{"page": 1}, RECORDS],
    "arrays": {"units": {"time": "iso"}, "latitude": 52.5, "daily": {"time": DATES, "value": VALUES}},
    "arrays beside scalars": {"name": "x", "t": UNIX_SECONDS, "value": VALUES},
    "names and rows": {"dataset": {"column_names": ["Date", "Value"], "data": PAIRS}},
    "header row": [["date", "value"], *PAIRS],
    "pairs": {"prices": [[1000 * t, value] for t, value in zip(UNIX_SECONDS, VALUES, strict=True)]},
    "rows by date": {"Meta Data": {"1. Symbol": "X"}, "Series": {d: {"close": str(v)} for d, v in PAIRS}},
    "values by date": dict(PAIRS),
    "series with records": {"Results": {"series": [{"seriesID": "A", "data": RECORDS}]}},
    "series with arrays": [{"id": "a", "date": DATES, "value": VALUES}],
    "series with nested arrays": {"result": [{"timestamp": UNIX_SECONDS, "quote": [{"close": VALUES}]}]},
    "records with lists": [{"when": date, "v": value, "tags": [1, 2]} for date, value in PAIRS],
    "deep records": [{"date": date, "a": {"b": {"c": value}}} for date, value in PAIRS],
    **{
        orient: json.loads(pd.DataFrame({"v": VALUES}, DATES).to_json(orient=orient))
        for orient in ("split", "index", "columns", "table")
    },
}


def assert_expected_series(data):
    assert (data.values.tolist(), [time[:10] for time in data.span]) == (VALUES, DATES[::5])


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("name", DOCUMENTS)
def test_json_document(write_file, name, indent):
    assert_expected_series(read_series(write_file(json.dumps(DOCUMENTS[name], indent=indent))))


def test_json_table_is_selected_by_sheet_or_columns(write_file):
    path = write_file(
        json.dumps({"a": RECORDS * 2, "b": [{"date": date, "x": value} for date, value in PAIRS]})
    )
    assert_expected_series(read_series(path, ReadOptions(sheet="b")))
    assert_expected_series(read_series(path, ReadOptions(target="x")))
    with pytest.raises(DataError, match="Its tables are 'a', 'b'"):
        read_table(path, ReadOptions(sheet="c"))


def test_json_lines_of_whole_series(write_file):
    lines = [json.dumps({"item_id": name, "date": DATES, "target": VALUES}) for name in "ab"]
    data = read_series(write_file("\n".join(lines)))
    assert (data.ids, data.values.tolist()) == (["a", "b"], VALUES * 2)


def test_json_lines_with_a_new_key_in_every_record_are_refused(write_file):
    with pytest.raises(DataError, match="3,001 distinct keys"):
        read_table(write_file("".join(f'{{"t": {i}, "k{i}": 1}}\n' for i in range(3000))))


def test_parquet_directory_with_partitions_and_structs(tmp_path):
    for shop in ("007", "7"):
        (tmp_path / f"shop={shop}").mkdir()
        table = pa.table({"date": DATES, "sales": [{"net": {"eur": float(value)}} for value in VALUES]})
        pyarrow.parquet.write_table(table, tmp_path / f"shop={shop}" / "part-0.parquet")
    (tmp_path / "_SUCCESS").touch()
    data = read_series(tmp_path, ReadOptions(id="shop", target="sales.net.eur"))
    assert (data.ids, data.values.tolist()) == (["007", "7"], VALUES * 2)
    assert sum(map(len, iter_table_chunks(tmp_path, rows=4))) == 12
    (tmp_path / "notes.txt").write_text("text")
    with pytest.raises(DataError, match="cannot be read as a Parquet dataset"):
        read_table(tmp_path)


@pytest.mark.parametrize("variant", ["1904 epoch", "Strict Open XML", "Korean date format"])
def test_xlsx_variants(tmp_path, variant):
    book = openpyxl.Workbook()
    if variant == "1904 epoch":
        book.epoch = CALENDAR_MAC_1904
    for row in [("when", "v"), *((datetime.date.fromisoformat(date), value) for date, value in PAIRS)]:
        book.active.append(row)
        book.active.cell(book.active.max_row, 1).number_format = "mm-dd-yy"  # built-in format 14
    book.save(tmp_path / "a.xlsx")
    replacements = {
        "Korean date format": {'numFmtId="14"': 'numFmtId="31"'},
        "Strict Open XML": {
            f"schemas.openxmlformats.org/{name}/2006": f"purl.oclc.org/ooxml/{name}"
            for name in ("spreadsheetml", "officeDocument")
        },
    }
    with zipfile.ZipFile(tmp_path / "a.xlsx") as source, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as copy:
        for member in source.namelist():
            text = source.read(member).decode()
            for old, new in replacements.get(variant, {}).items():
                text = text.replace(old, new)
            copy.writestr(member, text)
    assert_expected_series(read_series(tmp_path / "b.xlsx"))


def test_ods_and_its_uncached_formulas(tmp_path):
    def save_ods(extra_cell):
        rows = "".join(
            f'<table:table-row><table:table-cell office:value-type="date" office:date-value="{date}"/>'
            f'<table:table-cell office:value-type="float" office:value="{value}"/>'
            f"{extra_cell}</table:table-row>"
            for date, value in PAIRS
        )
        with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
            archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            archive.writestr("content.xml", f'<table:table table:name="Data">{rows}</table:table>')
        return tmp_path / "a.ods"

    assert_expected_series(read_series(save_ods("")))
    with pytest.raises(DataError, match="holds a formula"):
        read_series(save_ods('<table:table-cell table:formula="of:=[.B1]"/>'))


def test_a_text_in_place_of_a_path_is_explained():
    with pytest.raises(DataError, match="A string is a path"):
        read_table("a splendid film")
