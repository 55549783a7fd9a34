"""Every file format gives the same sentences, and `predict` writes the format that it read."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import gatework as gw
from gatework.tasks.tagging.config import FileOptions
from gatework.tasks.tagging.dataset import read_corpus
from gatework.tasks.tagging.scheme import TagScheme
from tests.tasks.tagging.examples import column_text, sentences

TAGGED = [[*sentence, (",", "O"), ('"', "O"), ("NA", "O"), ("a/b|c", "O")] for sentence in sentences(12)]
WORDS, TAGS = ([[pair[index] for pair in sentence] for sentence in TAGGED] for index in (0, 1))
TOKENS = pd.DataFrame(
    [
        (row // 4, row, step + 1, word, "NN", tag)
        for row, pairs in enumerate(TAGGED)
        for step, (word, tag) in enumerate(pairs)
    ],
    columns=["doc_id", "sentence_id", "position", "Word", "POS", "Tag"],
)
SPARSE = TOKENS.assign(
    sentence_id=("Sentence: " + TOKENS["sentence_id"].astype(str)).where(TOKENS["position"] == 1)
)
SPARSE = SPARSE[["sentence_id", "Word", "POS", "Tag"]].rename(columns={"sentence_id": "Sentence #"})
RECORDS = pd.DataFrame(
    {"id": range(12), "tokens": WORDS, "ner_tags": TAGS, "pos_tags": [["NN"] * len(w) for w in WORDS]}
)


def join_inline(template):
    return "".join(" ".join(template.format(*pair) for pair in sentence) + "\n" for sentence in TAGGED)


FILES = {
    "sparse ids": SPARSE.to_csv(index=False),
    "sparse ids with tabs": SPARSE.to_csv(index=False, sep="\t", quoting=3),
    "a title and an empty row": "Export,,,\n" + SPARSE.to_csv(index=False).replace("O\n", "O\n,,,\n", 1),
    "semicolons and an index": TOKENS.to_csv(sep=";"),
    "tags before words": TOKENS[["Tag", "POS", "Word", "sentence_id"]].to_csv(index=False),
    "padded tokens and ids": TOKENS[["sentence_id", "Word", "Tag"]]
    .assign(Word=TOKENS["Word"] + " ")
    .to_csv(index=False)
    .replace("\n0,", "\n\uff10 ,", 1),
    "no header": TOKENS[["sentence_id", "Word", "Tag"]].to_csv(index=False, header=False),
    "other names": TOKENS[["sentence_id", "Word", "Tag"]].to_csv(index=False, header=["Satz", "Wort", "Art"]),
    "positions": TOKENS[["position", "Word", "Tag"]].to_csv(index=False),
    "unquoted": "\n".join("".join(f"{word},{tag}\n" for word, tag in sentence) for sentence in TAGGED),
    "python lists": RECORDS.to_csv(index=False),
    "numpy lists": RECORDS.map(np.array).to_csv(index=False),
    "joined": pd.DataFrame({"text": map(" ".join, WORDS), "labels": map(" ".join, TAGS)}).to_csv(index=False),
    "json lines": RECORDS.to_json(orient="records", lines=True),
    "json array": RECORDS.to_json(orient="records", indent=1),
    "json envelope": json.dumps({"version": 1, "data": RECORDS.to_dict("records")}),
    "json columns": json.dumps({"words": WORDS, "labels": TAGS}),
    "json pairs": json.dumps(TAGGED),
    "bars": join_inline("{}|{}"),
    "bars with pos": join_inline("{}|NN|{}"),
    "slashes": join_inline("{}/{}"),
    "tabs under a title": "Export\t\t\n\n"
    + TOKENS[["doc_id", "sentence_id", "Word", "Tag"]].to_csv(sep="\t"),
    "tabs with ids last": TOKENS[["Word", "Tag", "sentence_id"]].to_csv(index=False, sep="\t", quoting=3),
    "quoted tabs": TOKENS[["sentence_id", "Word", "Tag"]].to_csv(index=False, sep="\t", quoting=1),
    "other names and ids": SPARSE.ffill().to_csv(index=False, header=["Satz", "Wort", "Typ", "Art"]),
    "an id last": TOKENS[["Word", "Tag", "sentence_id"]].to_csv(index=False, header=["word", "tag", "id"]),
    "a note last": TOKENS.rename(columns={"Tag": "entity", "POS": "x"}).assign(by="kim").to_csv(index=False),
    "columns with other names": "Wort Klasse\n" + column_text(TAGGED),
    "a rule": SPARSE.to_csv(index=False).replace("\n", "\n---,---,---,---\n", 1),
    "fenced columns": f"Here it is:\n```\nword tag\n{column_text(TAGGED)}```\n",
    "fenced json": f"```json\n// export\n{RECORDS.to_json(orient='records', lines=True)}```\n",
}


@pytest.fixture(scope="module")
def tagger():
    return gw.Tagger(epochs=10, hidden=8).fit(TAGGED, valid=sentences(4, seed=1))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@pytest.mark.parametrize("name", FILES)
def test_each_format_is_read_and_written_back(tagger, path, name):
    path.write_text(FILES[name])
    corpus = read_corpus(path, None, FileOptions())
    assert (corpus.sentences, corpus.tags) == (WORDS, TAGS)
    assert tagger.evaluate(path)["scores"][0] == tagger.evaluate(TAGGED)["scores"][0] | {
        "unseen_word_accuracy": np.nan
    }
    path.write_text("".join(tagger.stream(path)))
    corpus = read_corpus(path, None, FileOptions())
    assert (corpus.sentences, corpus.tags) == (WORDS, tagger.predict(WORDS))


@pytest.mark.parametrize(
    "text",
    [
        SPARSE.drop(columns="Tag").to_csv(index=False),
        RECORDS.drop(columns="ner_tags").to_json(orient="records", lines=True),
        RECORDS.drop(columns="ner_tags").to_csv(index=False),
    ],
    ids=["tokens", "json", "sentences"],
)
def test_predictions_are_added_beside_other_annotations(tagger, path, text):
    path.write_text(text)
    path.write_text(output := "".join(tagger.stream(path)))
    assert read_corpus(path, None, FileOptions(tag="tags")).tags == tagger.predict(WORDS)
    assert output.count("NN") == len(TOKENS)


def test_a_document_column_defines_the_groups(path):
    path.write_text(TOKENS.to_csv(index=False))
    assert read_corpus(path, None, FileOptions()).groups.ids == [str(row // 4) for row in range(12)]
    assert len(set(read_corpus(path, None, FileOptions(), group="Sentence_ID").groups.ids)) == 12


@pytest.mark.parametrize(
    "text, message",
    [
        (
            FILES["json lines"] + '{"tokens": ["a", "b"], "ner_tags": ["O"]}',
            "line 13 has 2 tokens but 1 tags",
        ),
        (FILES["json lines"] + '{"tokens": ', "line 13 is not valid JSON"),
        ('{"text": "Anna went", "labels": [[0, 4, "PER"]]}', "character offsets"),
        (FILES["bars"] + "New York|B-LOC", r"line 13: 'New' is not of the form word\|TAG"),
        (FILES["sparse ids"] + ",1,000,NN,O", "has 5 fields"),
        (TOKENS.sort_values("Word").to_csv(index=False), "are interleaved"),
    ],
    ids=["lengths", "truncated", "offsets", "space", "comma", "sorted"],
)
def test_invalid_records_are_located(path, text, message):
    path.write_text(text)
    with pytest.raises(gw.DataError, match=message):
        read_corpus(path, None, FileOptions())


@pytest.mark.parametrize(
    "tags, spans",
    [
        ("PER-B PER-I O LOC-B LOC-B", [(0, 2, "PER"), (3, 4, "LOC"), (4, 5, "LOC")]),
        ("L_B L_I - E_B", [(0, 2, "L"), (3, 4, "E")]),
        ("A-B-B A-B-E O LOC-S", [(0, 2, "A-B"), (3, 4, "LOC")]),
        ("PER-I PER-B O LOC-I", [(0, 1, "PER"), (1, 2, "PER"), (3, 4, "LOC")]),
    ],
)
def test_suffix_tags_are_spans(tags, spans):
    scheme = TagScheme.from_state_dict(TagScheme.from_tags([tags := tags.split()]).state_dict())
    assert scheme.find_spans(tags) == spans
    assert scheme.decode(np.array(scheme.encode(tags))) == tags


def test_a_suffix_tagger_scores_spans_in_either_notation(tagger):
    suffixed = [[(word, "-".join(tag.split("-")[::-1])) for word, tag in sentence] for sentence in TAGGED]
    assert tagger.evaluate(suffixed)["f1"] == tagger.evaluate(TAGGED)["f1"] > 0


@pytest.mark.parametrize(
    "header, row",
    [
        ("date,sales", "{0}-01-01,{1}"),
        ("date\tsales", "{0}-01-01\t{1}"),
        ("store,date,sales", "north,{0}-01-01,{1}"),
        ("step,value", "{0},{1}"),
        ("item,price", "item{1},{0}.5"),
        ("date,store,sales", "2024-01-0{1},north,{1}"),
        ("name,city", "person{0},city{1}"),
        ("good film overall\t1", "this is review {0}\t{1}"),
    ],
)
def test_tables_of_other_data_are_refused(path, header, row):
    path.write_text("\n".join([header, *(row.format(1950 + index, index % 7) for index in range(60))]))
    with pytest.raises(gw.DataError, match="does not look like tagged sentences"):
        read_corpus(path, None, FileOptions())


def test_parquet_workbooks_and_underscores(tmp_path):
    words, tags = [["Ann", "NA", ","], ["a_b", "7"]] * 3, [["B-PER", "O", "O"], ["O", "O"]] * 3
    pairs = [list(zip(*sentence, strict=True)) for sentence in zip(words, tags, strict=True)]
    pd.DataFrame({"tokens": words, "ner_tags": tags}).to_parquet(tmp_path / "a.parquet")
    rows = [row for sentence in pairs for row in [*sentence, (None, None)]]
    pd.DataFrame(rows, columns=["word", "tag"]).to_excel(tmp_path / "a.xlsx", index=False)
    (tmp_path / "a.txt").write_text("\n".join(" ".join(map("_".join, sentence)) for sentence in pairs))
    for name in ("a.parquet", "a.xlsx"):  # the content determines the format, not the suffix
        (tmp_path / f"{name}.csv").write_bytes((tmp_path / name).read_bytes())
    (tmp_path / "text.xls").write_bytes((tmp_path / "a.txt").read_bytes())
    for file in tmp_path.iterdir():
        corpus = read_corpus(file, None, FileOptions())
        assert (corpus.sentences, corpus.tags) == (words, tags)


def test_an_empty_token_column_is_refused(tmp_path):
    TOKENS[["sentence_id", "Word", "Tag"]].assign(Word="").to_csv(tmp_path / "tags.csv", index=False)
    with pytest.raises(gw.DataError, match="no tokens in column 'word'"):
        read_corpus(tmp_path / "tags.csv", None, FileOptions())


def test_a_csv_of_texts_is_tagged_without_options(tagger, path):
    path.write_text('id,text\n1,"we met Anna, today"\n2,it went in Oslo\n')
    assert tagger.predict(path) == tagger.predict(["we met Anna, today", "it went in Oslo"])


UNSORTED = TOKENS.sample(frac=1, random_state=0).sort_values("sentence_id", kind="stable")


@pytest.mark.parametrize("name, separator", [("Position", ","), ("token_id", "\t"), ("순서", ";")])
def test_tokens_are_sorted_by_position(tagger, path, name, separator):
    table = UNSORTED.rename(columns={"position": name})
    path.write_text(table.to_csv(index=False, sep=separator), "utf-8")
    corpus = read_corpus(path, None, FileOptions())
    assert (corpus.sentences, corpus.tags) == (WORDS, TAGS)
    output = pd.read_csv(
        io.StringIO("".join(tagger.stream(path))),
        sep=separator,
        na_filter=False,
        quoting=3 * (separator == "\t"),
    )
    expected = [tag for tags in tagger.predict(WORDS) for tag in tags]
    assert output["Word"].tolist() == table["Word"].tolist()
    assert output.iloc[:, -1].tolist() == [expected[index] for index in table.index]


def test_a_vocabulary_id_is_not_a_position(path):
    path.write_text(
        TOKENS.assign(position=TOKENS["Word"].rank(method="dense"))
        .rename(columns={"position": "token_id"})
        .to_csv(index=False)
    )
    assert read_corpus(path, None, FileOptions()).sentences == WORDS


@pytest.mark.parametrize(
    "table",
    [UNSORTED.iloc[:, 2:], UNSORTED.assign(position=UNSORTED["position"].drop(3))],
    ids=["no sentence ids", "a missing position"],
)
def test_ambiguous_positions_are_refused(path, table):
    path.write_text(table.to_csv(index=False))
    with pytest.raises(gw.DataError, match=r"token order .* is ambiguous"):
        read_corpus(path, None, FileOptions())


@pytest.mark.parametrize("line", ["Total: 40 rows", "...", ",".join(["..."] * 6)])
def test_an_ellipsis_or_a_row_count_is_not_a_token(path, line):
    path.write_text(f"{TOKENS.to_csv(index=False)}{line}\n")
    assert read_corpus(path, None, FileOptions()).sentences == WORDS
