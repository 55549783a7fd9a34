import numpy as np
import pandas as pd
import pytest
from PIL import Image

from gatework import GateworkError, Seq2Seq, load
from gatework.tasks.seq2seq.columns import ColumnRoles, InputOptions
from gatework.tasks.seq2seq.dataset import InputSpec, iter_source_chunks, read_examples
from tests.tasks.seq2seq.examples import TINY

WORDS = {"cat": "K AE T", "bat": "B AE T", "tab": "T AE B", "at": "AE T", "cab": "K AE B", "act": "AE K T"}


def format_rows(pattern):
    return "".join(pattern.format(*pair, n=n) + "\n" for n, pair in enumerate(WORDS.items()))


def read_with_keywords(data, targets=None, **options):
    return read_examples(data, targets, InputOptions.from_keywords(options))[0]


@pytest.mark.parametrize(
    "name, text, options",
    [
        ("a.tsv", format_rows("{}\t{}"), {}),
        ("a.csv", format_rows("{},{}"), {"header": False}),
        ("a.tsv", "spelling\tsounds\n" + format_rows("{}\t{}"), {}),
        ("a.csv", "\ufeffWord;Phonemes\r\n" + format_rows("{} ;{}\r"), {}),
        ("a.csv", ",word,sounds\n" + format_rows("{n},{},{}"), {}),
        ("a.csv", "note,target,source\n" + format_rows("x{n},{1},{0}"), {}),
        ("a.tsv", format_rows("{1}\t{0}\tCC-BY"), {"source": 2, "target": 1}),
        ("a.jsonl", format_rows('{{"a": "{}", "b": "{}"}}'), {}),
        ("a.dict", ";;; a comment\n" + format_rows("{}(2)  {} # remark"), {}),
    ],
)
def test_table_formats_give_the_same_examples(tmp_path, name, text, options):
    (tmp_path / name).write_bytes(text.encode())
    examples = read_with_keywords(tmp_path / name, **options)
    assert dict(zip(examples.values, examples.targets, strict=True)) == {w: [p] for w, p in WORDS.items()}


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("a.txt", "cat\n\nbat\n\n", ["cat", "", "bat"]),
        ("a.txt", "when\ncat\nwhen\n", ["cat", "when"]),
        ("a.txt", "May 3, 1979\n1 2 3\na, b, c\n", ["May 3, 1979", "1 2 3", "a, b, c"]),
        ("a.txt", "when\n", ["when"]),
        ("a.txt", "text\nword\n", ["text", "word"]),
        ("a.csv", "English\nword\n", ["word"]),
        ("a.txt", "1 2 3\n4 5 6\n", ["1 2 3", "4 5 6"]),
        ("a.txt", "soon\n2020-01-02\n2020-01-03\n2020-01-04\n", ["soon", *(f"2020-01-0{d}" for d in "234")]),
        ("a.csv", 'when\n"May 3, 1979"\n007\n', ["May 3, 1979", "007"]),
        ("a.csv", "iso,when\nx,cat\ny,bat\n", ["cat", "bat"]),
        ("a.tsv", "Title\n\nwhen\tiso\nabc\tcba\nbcd\tdcb\n", ["abc", "bcd"]),
        ("a.tsv", "when\tiso\n\tx\nbat\ty\n\t\n", ["", "bat", ""]),
        ("a.tsv", '"Hi," he said\tx\nshe said "no"\ty\n', ['"Hi," he said', 'she said "no"']),
        ("a.csv", "cat,tac\nbat,tab\n", ["cat", "bat"]),
        ("a.tsv", format_rows("{}\t{}"), list(WORDS)),
        (
            "a.tsv",
            "1/2\ta half\n3/4\tthree quarters\n" + "7\tseven\n8\teight\n" * 5,
            ["1/2", "3/4", *"78" * 5],
        ),
        (
            "a.csv",
            "when,iso\nthird of May,1979-05-03\n" + "2020-01-02,2020-01-02\n" * 9,
            ["third of May", *["2020-01-02"] * 9],
        ),
    ],
)
def test_every_row_to_predict_is_read_once(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    (tmp_path / "train.csv").write_text("when,iso\nthird of May,1979-05-03\n")
    _, spec = read_examples(tmp_path / "train.csv", None, InputOptions())
    chunks = iter_source_chunks(tmp_path / name, InputOptions(), spec)
    assert [item for chunk in chunks for item in chunk.items] == expected


def test_prediction_parses_features_with_the_training_decimal_mark(tmp_path):
    (tmp_path / "train.tsv").write_text("a\tb\tname\n1.200,5\t3,25\tlow\n2.400,5\t4,75\thigh\n")
    (tmp_path / "new.tsv").write_text("a\tb\n1.200\t3\n")
    _, spec = read_examples(tmp_path / "train.tsv", None, InputOptions(features="a,b"))
    (sources,) = iter_source_chunks(tmp_path / "new.tsv", InputOptions(), spec)
    assert sources.items[0].tolist() == [1200, 3]


def test_a_saved_run_reads_with_the_training_sheet_and_encoding(tmp_path):
    pairs = pd.DataFrame({"source": ["καλή", "μέρα"], "target": ["a", "b"]})
    pairs.to_csv(tmp_path / "greek.csv", index=False, encoding="cp1253")
    with pd.ExcelWriter(tmp_path / "two.xlsx") as writer:
        pairs.assign(source="draft").to_excel(writer, sheet_name="draft", index=False)
        pairs.to_excel(writer, sheet_name="clean", index=False)
    for name, options in {"greek.csv": {"encoding": "cp1253"}, "two.xlsx": {"sheet": "clean"}}.items():
        Seq2Seq(**TINY).fit(tmp_path / name, out=tmp_path / "run", overwrite=True, **options)
        (frame,) = load(tmp_path / "run").stream(tmp_path / name)
        assert frame["source"].tolist() == ["καλή", "μέρα"]


def test_the_target_column_alone_is_not_taken_for_the_source():
    _, spec = read_examples({"english": ["cat"], "french": ["chat"]}, None, InputOptions())
    assert next(iter_source_chunks({"words": ["dog"]}, InputOptions(), spec)).items == ["dog"]
    with pytest.raises(GateworkError, match="no column 'english'"):
        next(iter_source_chunks({"french": ["chien"]}, InputOptions(), spec))


def test_features_with_decimal_commas_are_detected(tmp_path):
    (tmp_path / "a.csv").write_text("a;b;name\n0,5;1,5;low\n3,5;4,5;high\n")
    assert read_with_keywords(tmp_path / "a.csv").values[:, 0].tolist() == [[0.5, 1.5], [3.5, 4.5]]


def test_a_feature_frame_is_matched_by_column_name():
    frame, names = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}), ["low", "high"]
    examples, spec = read_examples(frame, names, InputOptions())
    reordered = frame[["b", "a"]]
    np.testing.assert_array_equal(next(iter_source_chunks(reordered, InputOptions(), spec)).items, frame)
    np.testing.assert_array_equal(
        read_examples(reordered, names, InputOptions(), spec)[0].values, examples.values
    )
    with pytest.raises(GateworkError, match="lacks the feature columns 'b'"):
        read_examples(frame.rename(columns={"b": "c"}), names, InputOptions(), spec)


def test_an_image_is_not_read_as_a_list_of_texts(tmp_path):
    Image.new("RGB", (50, 50)).save(tmp_path / "a.png")
    with pytest.raises(GateworkError, match=r"a\.png"):
        next(
            iter_source_chunks(
                tmp_path / "a.png", InputOptions(), InputSpec(ColumnRoles("text", ["a"], ["b"], []))
            )
        )


def test_examples_that_share_a_source_or_a_group_have_the_same_group_id():
    table = pd.DataFrame(
        {
            "source": ["Run!", "run.", "Go  on", "Go on", "Hi", "Hello", "", "Bye"],
            "target": ["a", "b", "c", "d", "e", "f", "g", None],
            "speaker": ["", "1", "", "", "1", "2", "", ""],
        }
    )
    examples = read_with_keywords(table, group="speaker")
    assert examples.values == ["Run!", "run.", "Go on", "Hi", "Hello"]
    assert examples.targets[2] == ["c", "d"]
    assert examples.groups.tolist() == [0, 0, 1, 0, 2]
    assert "left out 2 rows" in examples.notes[-1]
    assert read_with_keywords(table["source"], table["target"], group=table["speaker"]).groups.tolist() == [
        0,
        0,
        1,
        0,
        2,
    ]


def test_copies_of_an_image_are_one_source_with_all_their_captions(tmp_path):
    for name, colour in {"a.png": "red", "copy.bmp": "red", "b.png": "blue"}.items():
        Image.new("RGB", (5, 5), colour).save(tmp_path / name)
    table = {"caption 1": ["x", "y", "z"], "file": ["a.png#0", "b", "copy.bmp"], "caption 2": ["w", "", ""]}
    assert read_with_keywords(table, images=tmp_path).targets == [["x", "w", "z"], ["y"]]


def test_features_come_from_columns_lists_or_arrays():
    values, names = np.array([[0.5, 1.5, 2], [3.5, 4.5, 5]]), ["low", "high"]
    wide = pd.DataFrame(values, columns=list("abc")).assign(name=names)
    for examples in (
        read_with_keywords(wide),
        read_with_keywords(wide, features="a,b,c", target="name"),
        read_with_keywords(pd.DataFrame({"embedding": list(values), "name": names})),
        read_with_keywords(values, names),
        read_with_keywords(wide[["a", "b", "c"]], wide["name"]),
    ):
        assert examples.values.tolist() == values[:, None].tolist()
        assert examples.targets == [["low"], ["high"]]


@pytest.mark.parametrize(
    "data, targets, options, message",
    [
        ({"a": ["x"]}, None, {}, "has one column"),
        ({"a": ["x"], "b": ["y"]}, None, {"source": "a", "target": "a"}, "both the source and the target"),
        ({"a": ["x"], "b": ["y"]}, None, {"source": "c"}, "no column 'c'"),
        ({"a": ["x", "x" * 2001], "b": ["y", "y"]}, None, {}, "row 1, column 'a' has 2,001 characters"),
        ({"a": ["x"], "b": [""]}, None, {}, "No row has both"),
        ({"a": [1.5, None], "b": ["y", "z"]}, None, {"features": "a"}, "row 1, column 'a' is missing"),
        ({"a": ["x.png"], "b": ["y"]}, None, {"images": "nowhere"}, "no directory or zip"),
        (["a", "b"], ["c"], {}, "2 sources but 1 target"),
        ([[1.0], [1.0, 2.0]], ["a", "b"], {}, "the same length"),
        (["a", "b"], None, {}, "pairs"),
    ],
)
def test_invalid_input_error_names_the_cause(data, targets, options, message):
    with pytest.raises(GateworkError, match=message):
        read_with_keywords(data, targets, **options)


@pytest.mark.parametrize("header", ["id,text", "id,sentence", ",text", "note,source", "No.,english"])
def test_a_run_trained_without_a_header_skips_an_id_column(tmp_path, header):
    (tmp_path / "train.tsv").write_text(format_rows("{}\t{}"))
    (tmp_path / "new.csv").write_text(f"{header}\n1,abc\n2,def\n")
    _, spec = read_examples(tmp_path / "train.tsv", None, InputOptions())
    options = InputOptions.from_keywords({"header": True} if header == "note,source" else {})
    assert next(iter_source_chunks(tmp_path / "new.csv", options, spec)).items == ["abc", "def"]


def test_a_source_that_all_groups_share_does_not_merge_them():
    speakers = np.arange(400) // 10
    sources = [f"text {index}" if index % 10 else "yes" for index in range(400)]
    groups = read_with_keywords(sources, sources, group=speakers).groups
    assert groups.tolist() == [0, *np.repeat(range(40), 9)]


def test_a_headerless_csv_of_sentences_is_not_split_at_commas(tmp_path):
    (tmp_path / "train.tsv").write_text(format_rows("{}\t{}"))
    (tmp_path / "new.csv").write_text("well, abc\nyes, def\n")
    _, spec = read_examples(tmp_path / "train.tsv", None, InputOptions())
    assert next(iter_source_chunks(tmp_path / "new.csv", InputOptions(), spec)).items == [
        "well, abc",
        "yes, def",
    ]


def test_an_unnamed_empty_column_is_not_selected_by_index(tmp_path):
    (tmp_path / "train.tsv").write_text(format_rows("{}\t{}"))
    (tmp_path / "new.csv").write_text("id,,text\n1,,abc\n2,,def\n")
    _, spec = read_examples(tmp_path / "train.tsv", None, InputOptions())
    assert next(iter_source_chunks(tmp_path / "new.csv", InputOptions(), spec)).items == ["abc", "def"]


@pytest.mark.parametrize(
    "header, expected",
    [
        ("id,source,french", ("source", "french")),
        ("note,source,french", ("source", "french")),
        ("key_id,english,target", ("english", "target")),
        ("input,id,result", ("input", "result")),
        ("source,note,translation", ("source", "translation")),
        ("target,english", ("english", "target")),
        ("french,source", ("source", "french")),
        ("note,source", None),
        ("id,target", None),
    ],
)
def test_a_partly_conventional_header_never_selects_ids_or_notes(header, expected):
    frame = pd.DataFrame({name: [f"{name}{index}" for index in range(9)] for name in header.split(",")})
    if expected is None:
        with pytest.raises(GateworkError, match="Set `source` and `target`"):
            read_with_keywords(frame)
    else:
        columns = read_examples(frame, None, InputOptions())[1].columns
        assert (*columns.source, *columns.target) == expected


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("header", ["note,source", "ticket,Source Text", "ref,text", "key,spelling"])
def test_ids_under_a_partly_recognised_header_are_not_sources(tmp_path, header, separator):
    (tmp_path / "train.tsv").write_text(format_rows("{}\t{}"))
    _, spec = read_examples(tmp_path / "train.tsv", None, InputOptions())
    (tmp_path / "new.csv").write_text(f"{header}\n{format_rows('n{n},{}')}".replace(",", separator))
    options = InputOptions()
    if "source" not in header.lower():
        with pytest.raises(GateworkError, match="Set `source`"):
            list(iter_source_chunks(tmp_path / "new.csv", options, spec))
        options = InputOptions(source=header.split(",")[1])
    (sources,) = iter_source_chunks(tmp_path / "new.csv", options, spec)
    assert sources.items == list(WORDS)
