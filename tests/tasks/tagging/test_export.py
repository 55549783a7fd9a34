"""The export, served at other sizes than were traced, matches Gatework's predictions."""

from pathlib import Path

import gatework as gw
from tests.cli.conftest import command  # noqa: F401
from tests.export.helpers import export_and_serve, make_unicode_texts

TASKS_DIRECTORY = Path(__file__).parents[1]


def test_a_tagger_is_served(tmp_path):
    tagger = gw.load(TASKS_DIRECTORY / "saved_labellers" / "tagger")
    export, served = export_and_serve(tagger, tmp_path)
    assert not export.left_out
    sentences = [["We", "met", "Anna", "Lima", "'s", "U.S.", "team"], [], ["Rome"], make_unicode_texts(150)]
    assert served(sentences) == tagger.predict(sentences)
    assert served(sentences[2:3]) == tagger.predict(sentences[2:3])
    texts = ["We met Anna Lima's U.S. team (today), at 12.5.", ""]
    assert served(texts) == [list(map(list, pairs)) for pairs in tagger.predict(texts)]


def test_adjacent_spans_are_served_in_the_training_notation(tmp_path):
    words, tags = [list("abcde")], [["I-X", "E-X", "I-X", "O", "I-X"]]
    tagger = gw.Tagger(hidden=8, epochs=20).fit(words * 4, tags * 4)
    assert export_and_serve(tagger, tmp_path)[1](words) == tagger.predict(words) == tags
