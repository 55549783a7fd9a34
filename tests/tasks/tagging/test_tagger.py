import pytest

import gatework as gw
from tests.tasks.tagging.examples import column_text, sentences


@pytest.fixture(scope="module")
def tagger():
    return gw.Tagger(epochs=6, hidden=16).fit(sentences())


def test_unseen_names_are_tagged_from_shape_and_context(tagger):
    result = tagger.evaluate(sentences(40, seed=1))
    assert result["f1"] > 0.95 and result["unseen_word_accuracy"] > 0.95
    assert result["scores"][1]["f1"] < 0.1 and "beats each word's most frequent tag" in result["verdict"]


def test_span_scores_count_whole_spans_and_new_tags_are_counted(tagger):
    words = [["we", "saw", "met", "Anna", "Lima", "and", "it"], ["we", "went", "in", "Rome", "today", "it"]]
    assert tagger.predict(words) == [
        ["O", "O", "O", "B-PER", "I-PER", "O", "O"],
        ["O", "O", "O", "B-LOC", "O", "O"],
    ]
    y_true = [["O", "O", "O", "B-PER", "O", "O", "O"], ["O", "O", "O", "B-LOC", "B-DAY", "O"]]
    result = tagger.evaluate([*words, ["it"]], [*y_true, [None]])
    scores = [result[key] for key in ("precision", "recall", "f1", "accuracy")]
    assert scores == pytest.approx([1 / 2, 1 / 3, 2 / 5, 11 / 13])
    assert (result["counts"]["unseen_label"], result["counts"]["unlabelled"]) == (1, 1)


@pytest.mark.parametrize("span_tags", ["I-PER E-PER", "B-PER L-PER", "I-PER I-PER", "B_PER I_PER"])
def test_evaluation_is_independent_of_the_notation(tagger, span_tags):
    words = ["we", "saw", "met", "Anna", "Lima", "and", "it"]
    result = tagger.evaluate([words], [["O", "O", "O", *span_tags.split(), "O", "O"]])
    assert (result["f1"], result["accuracy"], result["counts"]["unseen_label"]) == (1, 1, 0)


@pytest.mark.parametrize(
    "text, message",
    [
        ("id,body\n1,Anna saw it\n", "CSV"),
        ('1;"we met Anna; it went"\n2;we saw it\n', "CSV"),
        ("B-PER Anna\nI-PER Omar\nO film\n\nO the\n", "Column 1 .* looks like tags"),
        ("B-PER\tAnna\nO\tfilm\n", "Column 1 .* looks like tags"),
    ],
)
def test_csv_and_tag_first_files_are_not_read_as_text(tagger, tmp_path, text, message):
    (path := tmp_path / "new.txt").write_text(text)
    with pytest.raises(gw.DataError, match=message):
        tagger.predict(path)
    assert tagger.predict(path, format="text")


def test_prose_with_commas_is_read_as_text(tagger, tmp_path):
    (path := tmp_path / "new.txt").write_text("Today, we met Anna\nAnna, we saw it today\n")
    assert [len(sentence) for sentence in tagger.predict(path)] == [5, 6]


def test_predict_accepts_word_tag_pairs(tagger):
    assert tagger.predict([[("we", "O"), ("met", "O"), ("Anna", "O")]]) == [["O", "O", "B-PER"]]


def test_running_text_is_split_like_the_training_data(tagger):
    tagged, empty = tagger.predict(["U.S. (we) met Anna's 3.50, see https://a.example/b.", ""])
    words = ["U.S.", "(", "we", ")", "met", "Anna", "'s", "3.50", ",", "see", "https://a.example/b", "."]
    assert [word for word, _ in tagged] == words and tagged[5][1] == "B-PER" and empty == []


def test_tags_are_independent_of_the_batch(tagger):
    words = [[word for word, _ in sentence] for sentence in sentences(20, seed=2)] + [
        [],
        [""],
        ["x" * 9999, "😀"],
    ]
    assert [tagger.predict([sentence])[0] for sentence in words] == tagger.predict(words)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("we O\nmet B-LOC\nAnna O\n\n\n# O\n", "we O\nmet O\nAnna B-PER\n\n\n# O\n"),
        ("-DOCSTART- O\n\nwe\t_\nmet\t_\nAnna\t_", "-DOCSTART- O\n\nwe\tO\nmet\tO\nAnna\tB-PER\n"),
        ("we\nmet\nAnna\n\n", "we\tO\nmet\tO\nAnna\tB-PER\n\n"),
        ("we\tPRP\nmet\tVBD\nAnna\tNNP\n", "we\tPRP\tO\nmet\tVBD\tO\nAnna\tNNP\tB-PER\n"),
        ("we met Anna\nwent in Rome\n", "we\tO\nmet\tO\nAnna\tB-PER\n\nwent\tO\nin\tO\nRome\tB-LOC\n\n"),
        (
            "1\twe met Anna\n2\tin Rome\n",
            "1\twe\tO\n1\tmet\tO\n1\tAnna\tB-PER\n\n2\tin\tO\n2\tRome\tB-LOC\n\n",
        ),
        ("s1\twe met Anna\tweb\n", "s1\twe\tweb\tO\ns1\tmet\tweb\tO\ns1\tAnna\tweb\tB-PER\n\n"),
        ("we saw\n" * 12, "we\tO\nsaw\tO\n\n" * 12),
        ("we PRP\nmet VBD\nAnna NNP\n\n", "we PRP O\nmet VBD O\nAnna NNP B-PER\n\n"),
        ("met\tcame upon\nAnna\ta first name\n\n", "met\tcame upon\tO\nAnna\ta first name\tB-PER\n\n"),
    ],
)
def test_stream_preserves_the_file_format(tagger, tmp_path, text, expected):
    (tmp_path / "new.txt").write_text(text)
    assert "".join(tagger.stream(tmp_path / "new.txt")) == expected


@pytest.mark.parametrize("text", ["we PRP\nmet VBD\nAnna NNP\n", "Anna Lima\nOmar Khan\n" * 6])
def test_a_file_that_may_be_text_or_columns_is_refused(tagger, tmp_path, text):
    (path := tmp_path / "new.txt").write_text(text)
    with pytest.raises(gw.DataError, match="format="):
        tagger.predict(path)
    for format, tokens_per_line in (("text", 2), ("columns", 1)):
        assert sum(map(len, tagger.predict(path, format=format))) == tokens_per_line * text.count("\n")


@pytest.mark.parametrize("values", [(0, 1), (False, True), (" <=50K", " >50K"), (0.5, 2.0)])
def test_python_tag_values_round_trip(tmp_path, values):
    tagger = gw.Tagger(epochs=1, hidden=4).fit([["a", "b"]], y=[values], out=tmp_path / "run")
    for model in (tagger, gw.load(tmp_path / "run")):
        predicted = [*model.predict([["a", "b"]])[0], model.predict(["a"])[0][0][1]]
        assert set(map(repr, predicted)) <= set(map(repr, model.tags)) == set(map(repr, values))
        assert model.evaluate([["a", "b"]], y=[values])["counts"]["unseen_label"] == 0


@pytest.mark.parametrize("method", ["fit", "predict", "evaluate", "stream"])
def test_unknown_keywords_are_refused_by_name(tagger, method):
    with pytest.raises(gw.SettingError, match="no keyword 'tokn'"):
        getattr(tagger, method)("a.txt", tokn=1)


@pytest.mark.parametrize(
    "training, new, expected",
    [
        (
            "# global.columns = ID FORM NER\n1\tkot\tN\n2\tśpi\tV\n",
            "# global.columns = ID LEMMA FORM\n1\tx\tśpi\n",
            "# global.columns = ID LEMMA FORM NER\n1\tx\tśpi\t{}\n",
        ),
        ("d1 kot N\nd1 śpi V\n\nd2 śpi V\nd2 kot N\n", "d9 śpi\n", "d9 śpi {}\n"),
    ],
)
def test_prediction_uses_the_stored_columns_and_encoding(tmp_path, training, new, expected):
    (tmp_path / "a.txt").write_text(training, encoding="cp1250")
    (tmp_path / "new.txt").write_text(new, encoding="cp1250")
    gw.Tagger(epochs=1, hidden=4).fit(tmp_path / "a.txt", encoding="cp1250", out=tmp_path / "run")
    tagger = gw.load(tmp_path / "run")
    assert "".join(tagger.stream(tmp_path / "new.txt")) == expected.format(*tagger.predict([["śpi"]])[0])


def test_numeric_tokens_are_not_read_as_token_ids(tmp_path):
    (path := tmp_path / "a.txt").write_text(column_text(sentences(5)))
    tagger = gw.Tagger(epochs=1, hidden=4).fit(path)
    path.write_text("1 O\n2 O\n3 O\n\n1 O\n")
    assert [[word for word, _ in sentence] for sentence in tagger.predict(path)] == [["1", "2", "3"], ["1"]]


def test_an_undetermined_encoding_is_refused(tagger, tmp_path):
    (path := tmp_path / "new.txt").write_text(
        "Łódź jest piękna.\nMieszkam w Gdańsku od lat.\n", encoding="cp1250"
    )
    with pytest.raises(gw.DataError, match="encoding"):
        tagger.predict(path)
    assert tagger.predict(path, encoding="cp1250")[0][0][0] == "Łódź"


def test_invalid_bio_in_training_is_repaired_and_counted(tmp_path):
    (tmp_path / "a.txt").write_text(column_text([*sentences(5), [("Rome", "I-LOC"), ("<b>", "O")]]))
    tagger = gw.Tagger(epochs=1, hidden=4).fit(tmp_path / "a.txt")
    assert "1 sentence breaking the notation" in tagger.metrics["notes"][-1] and "too few" in tagger.verdict
    assert not tagger.predict([["Rome"]])[0][0].startswith("I")


@pytest.mark.parametrize(
    "data, tags, message",
    [
        ([["a", "b"]], [["X"]], "2 tokens but 1 tags"),
        ([["a", "b"]], None, "no tags"),
        (["a b"], [["X", "Y"]], "a list for each sentence"),
        ([["a", "b"]], [["X", "X"]], "has 1 tag"),
        ([], [], "no sentence"),
        ("absent.conllu", None, "no file"),
    ],
)
def test_invalid_input_raises(data, tags, message):
    with pytest.raises(gw.DataError, match=message):
        gw.Tagger().fit(data, tags)


def test_a_word_with_thousands_of_numbers_is_split(tagger):
    assert tagger.pipeline.pretokenizer.split_text("1.5/" * 1200) == ["1.5", "/"] * 1200
