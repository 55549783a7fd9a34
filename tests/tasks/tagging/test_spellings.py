"""Tags and sentence ids that differ only in spelling are the same."""

import numpy as np
import pytest

import gatework as gw
from gatework.tasks.tagging.config import FileOptions
from gatework.tasks.tagging.dataset import read_corpus
from gatework.tasks.tagging.scheme import TagScheme
from tests.tasks.tagging.examples import sentences


@pytest.mark.parametrize(
    "tags, expected, span_count",
    [
        ("b-per i-per o b-loc", "b-per i-per o b-loc", 2),
        ("b-PER i-PER O b-LOC", "b-PER i-PER O b-LOC", 2),
        ("B-PER i-per O o O B-PER I-Per", "B-PER I-PER O O O B-PER I-PER", 2),
        ("B-PER I_PER O B-PER", "B-PER I-PER O B-PER", 2),
        ("B-PER I-PER O 0 O", "B-PER I-PER O O O", 1),
        ("per-b per-i o loc-b", "per-b per-i o loc-b", 2),
        ("b m e s", "b m e s", 2),
        ("NOUN Noun NOUN verb VERB VERB", "NOUN NOUN NOUN VERB VERB VERB", 0),
        ("Vc VC n m e u", "Vc VC n m e u", 0),
    ],
)
def test_tags_take_their_most_frequent_spelling(tags, expected, span_count):
    scheme = TagScheme.from_state_dict(TagScheme.from_tags([tags.split()]).state_dict())
    (respelled,) = scheme.respell([tags.split()])
    assert respelled == scheme.decode(np.array(scheme.encode(respelled))) == expected.split()
    assert (len(scheme.find_spans(respelled)) if scheme.notation else 0) == span_count


def test_lower_case_tags_are_scored_by_span(tmp_path):
    upper = sentences(12)
    lower = [[(word, tag.lower()) for word, tag in sentence] for sentence in upper]
    expected = gw.Tagger(epochs=10, hidden=8).fit(upper, valid=upper).evaluate(upper)["f1"]
    gw.Tagger(epochs=10, hidden=8).fit(lower, valid=upper).save(tmp_path / "run")
    tagger = gw.load(tmp_path / "run")
    assert tagger.evaluate(lower)["f1"] == tagger.evaluate(upper)["f1"] == expected > 0
    assert all(tag.islower() for tags in tagger.predict(lower) for tag in tags)


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("header", ["sentence_id word tag\n", "key word tag\n", ""])
@pytest.mark.parametrize(
    "clean, dirty",
    [("{}", "{}.0"), ("{}", "0{}"), ("{}", " {} "), ("s{}", "S{}"), ("s {}", "s{}"), ("{}", "")],
)
def test_a_dirty_id_does_not_split_its_sentence(tmp_path, separator, header, clean, dirty):
    tagged = [[pair for pair in sentence if pair[0] != "#"] for sentence in sentences(6)]
    lines = [
        separator.join([(dirty if step == 1 else clean).format(row + 1), *pair]) + "\n"
        for row, pairs in enumerate(tagged)
        for step, pair in enumerate(pairs)
    ]
    (path := tmp_path / "tags").write_text(header.replace(" ", separator) + "".join(lines))
    corpus = read_corpus(path, None, FileOptions())
    assert corpus.sentences == [[word for word, _ in pairs] for pairs in tagged]
    assert corpus.groups is None
