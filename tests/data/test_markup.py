"""A table that is pasted from a chat, a README or a SQL client has the rows of the clean file."""

import pytest

from gatework import DataError
from gatework.data import ReadHints, iter_table_chunks, read_table

ROWS = [("good, really", "pos"), ("a | b", "neg"), ('5" screen', "pos"), ("dull", "neg")]
HEADER, BODY = "text,label\n", '"good, really",pos\na | b,neg\n"5"" screen",pos\ndull,neg\n'
CELLS = [" {:14} | {} ".format(text.replace("|", "\\|"), label) for text, label in ROWS]
BORDERED, BORDER = "".join(f"|{cells}|\n" for cells in CELLS), "+------+-------+\n"
FILES = {
    "fence": f"```csv\n{HEADER}{BODY}```",
    "tildes and crlf": f"~~~\n{HEADER}{BODY}~~~\n".replace("\n", "\r\n"),
    "opening fence": f"```\n{HEADER}{BODY}",
    "closing fence": f"{HEADER}{BODY}```\n",
    "prose": f"Sure, here it is:\n\n```\n{HEADER}{BODY}```\n\nAsk, if you need more.\n",
    "two blocks": f"One:\n```\n{HEADER}```\nTwo:\n```\n{HEADER}{BODY}```\n",
    "sqlcmd": f"{HEADER}----,-----\n{BODY}\n(4 rows affected)\n",
    "rule cells": f"{HEADER}---,---\n{BODY}",
    "a last rule": f"{HEADER}{BODY}---,---\n",
    "rule lines": f"{HEADER}----------\n{BODY}==========\n* * *\n",
    "markdown": f"## Data\n\n| **text** | **label** |\n|:-|-:|\n{BORDERED}",
    "fenced markdown": f"```\n| text | label |\n|---|---|\n{BORDERED}```\n",
    "mysql": f"{BORDER}| text | label |\n{BORDER}{BORDERED}{BORDER}4 rows in set\n",
    "psql": " text | label\n------+------\n" + "\n".join(CELLS) + "\n(4 rows)\n",
}


def get_rows(table):
    return list(zip(*map(table.get_texts, table.names), strict=True))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_markup_is_not_data(write_file, name, encoding):
    table = read_table(path := write_file(FILES[name], encoding))
    assert (table.names, get_rows(table)) == (["text", "label"], ROWS)
    assert "dull" in FILES[name].splitlines()[table.lines[-1] - 1]
    chunks = iter_table_chunks(path, schema=table.get_schema())
    assert [row for chunk in chunks for row in get_rows(chunk)] == ROWS


@pytest.mark.parametrize(
    "text, expected",
    [
        ("```\nfine, thanks\n\nnot good\n```\n", ["fine, thanks", "", "not good"]),
        ("| text |\n|---|\n| fine, thanks |\n| no, bad |\n", ["fine, thanks", "no, bad"]),
        ("very fine\n---\nnot good\n", ["very fine", "---", "not good"]),
    ],
)
def test_a_list_has_one_row_per_text(write_file, text, expected):
    (table,) = iter_table_chunks(write_file(text), hints=ReadHints(allow_lines=True))
    assert get_rows(table) == [(text,) for text in expected]


def test_markup_inside_a_cell_is_text(write_file):
    cell = "Try:\n```\na | b\n--- | ---\n1 | 2\n3 | 4\n5 | 6\n7 | 8\n```\nthanks"
    table = read_table(write_file(f'{HEADER}"{cell}",pos\n---,neg\n'))
    assert get_rows(table) == [(cell, "pos"), ("---", "neg")]


def test_dashes_among_numbers_are_a_missing_step(read):
    assert read("a,b\n1,2\n3,4\n---,---\n7,8\n9,10\n", target="b", time="none").values[3] == 8


@pytest.mark.parametrize(
    "line",
    [
        "...",
        "…,…",
        "...,",
        "... (36 more rows)",
        "Total: 1,200 rows",
        "Total rows: 4,",
        "[4 rows x 2 columns]",
    ],
)
def test_an_ellipsis_or_a_row_count_is_not_data(write_file, line):
    table = read_table(write_file(f"{HEADER}{BODY}{line}\n"))
    assert get_rows(table) == ROWS
    assert "line 6" in table.notes[-1]


def test_a_text_that_resembles_a_remark_is_data(write_file):
    rows = [("...", "neg"), ("40 rows", "pos"), ("total mess", ""), ("12", "rows")]
    path = write_file(HEADER + BODY + "".join(f"{text},{label}\n" for text, label in rows))
    assert get_rows(read_table(path)) == ROWS + rows
    (table,) = iter_table_chunks(write_file(f"{HEADER}{BODY}...,\n"))
    assert get_rows(table) == [*ROWS, ("...", "")]


def test_errors_have_the_line_numbers_of_the_file(write_file):
    with pytest.raises(DataError, match="line 7 has 3 cells"):
        read_table(write_file(f"```\n{HEADER}{BODY}a,b,c\n```\n"))
