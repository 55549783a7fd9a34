import json
import shutil
import unicodedata

import numpy as np
import pytest
import torch

import gatework as gw
from gatework.errors import SettingError
from gatework.preprocessing.text.tokenization import find_word_spans, tokenize_texts
from gatework.tasks.common.encoder import PretrainedTextEncoder
from tests.export.helpers import export_and_serve, make_unicode_texts
from tests.tasks.common.tiny_encoder import save_tiny_encoder
from tests.tasks.tagging.examples import sentences

CPU = torch.device("cpu")
TEXTS = [
    "Straße, it’s  OK!",
    "",
    "ｆｕｌｌ cafe\u0301 x\u00ady 東京",
    "a" * 70 + " end",
    "\ud800 b",
    "hi you",
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def encoder(directory):
    return PretrainedTextEncoder.from_pretrained(directory, CPU)


def compute_reference(encoder, text):
    with torch.no_grad():
        return encoder.model(torch.tensor([encoder.tokenizer.encode(text).ids])).last_hidden_state[0].numpy()


def test_word_spans_locate_the_tokens():
    texts = [unicodedata.normalize("NFKC", text) for text in TEXTS]
    spans = find_word_spans(texts)
    assert [[text[start:end] for start, end in spans[row]] for row, text in enumerate(texts)] == [
        ["Straße", ",", "it’s", "OK", "!"],
        [],
        ["full", "café", "x\u00ady", "東", "京"],
        ["a" * 30, "a" * 30, "a" * 10, "end"],
        ["b"],
        ["hi", "you"],
    ]


def test_word_spans_do_not_depend_on_other_texts():
    # The tokenizer drops a combining mark after a space, which NFKC makes of an acute accent.
    texts = [unicodedata.normalize("NFKC", text) for text in ["it´s", *make_unicode_texts(300)]]
    spans, tokenized = find_word_spans(texts), tokenize_texts(texts)
    assert spans[0].tolist() == [[0, 2], [4, 5]]
    assert spans.lengths.tolist() == tokenized.lengths.tolist()
    for row, text in enumerate(texts):
        np.testing.assert_array_equal(spans[row], find_word_spans([text])[0])


def test_word_vectors_average_the_subwords(encoder):
    encoded, states = encoder.encode_texts(TEXTS), compute_reference(encoder, "hi you")
    assert encoded.words.lengths.tolist() == tokenize_texts(TEXTS).lengths.tolist()
    expected = [states[1:3].mean(0), states[3:6].mean(0)]
    np.testing.assert_allclose(encoded.words[5], expected, atol=2e-3)  # float16
    np.testing.assert_allclose(encoded.pooled[5], states.mean(0), atol=1e-5)
    sentences = encoder.encode_sentences([["a"], [], ["hi", "\u00ad", "you"]])
    np.testing.assert_allclose(sentences.words[2], [expected[0], np.zeros(8), expected[1]], atol=2e-3)


def test_a_long_text_is_encoded_in_overlapping_windows(encoder):
    words = list("abcdefghijklmnopqrstuvwxyz0123456789")
    vectors = encoder.encode_sentences([words]).words[0]
    for start, first, last in [(0, 0, 16), (14, 16, 32), (16, 32, 36)]:
        states = compute_reference(encoder, " ".join(words[start : start + 20]))[1:]
        np.testing.assert_allclose(vectors[first:last], states[first - start : last - start], atol=2e-3)


def test_duplicate_texts_are_encoded_once(encoder):
    sizes = []
    with encoder.model.register_forward_hook(lambda *call: sizes.append(len(call[-1].last_hidden_state))):
        encoded = encoder.encode_texts(["a b", "c", "a b"])
    assert sum(sizes) == 2
    np.testing.assert_array_equal(encoded.words[0], encoded.words[2])


def test_the_saved_state_restores_the_encoder(encoder):
    state = json.loads(json.dumps(encoder.state_dict()))
    restored = PretrainedTextEncoder.from_state_dict(state, encoder.get_weights(), CPU)
    assert restored.revision == encoder.revision and encoder.revision.startswith("sha256:")
    np.testing.assert_array_equal(*(each.encode_texts(TEXTS).words.values for each in (restored, encoder)))


def test_a_model_without_a_tokenizer_is_refused(encoder, tmp_path):
    encoder.model.save_pretrained(tmp_path)
    with pytest.raises(SettingError, match="cannot be used"):
        PretrainedTextEncoder.from_pretrained(str(tmp_path), CPU)


def test_a_tagger_uses_the_encoder_and_saves_it(tmp_path):
    directory = save_tiny_encoder(tmp_path / "tiny")
    tagger = gw.Tagger(encoder=directory, epochs=2, hidden=8).fit(sentences(20), valid=sentences(4, seed=1))
    tagger.save(tmp_path / "run")
    shutil.rmtree(directory)
    loaded, test = gw.load(tmp_path / "run"), sentences(10, seed=2)
    scores = loaded.evaluate(test)["scores"]
    assert scores == tagger.evaluate(test)["scores"]
    assert [row["model"] for row in scores] == ["network", "most frequent tag", "logistic regression"]
    assert loaded.pipeline.encoder.revision in (tmp_path / "run" / "run.json").read_text()
    predictions = loaded.predict(test)
    loaded.pipeline.network.context_projection.weight.data *= -1000
    assert loaded.predict(test) != predictions
    words = [[], *([word for word, _ in sentence] for sentence in test)]
    assert export_and_serve(loaded, tmp_path)[1](words) == loaded.predict(words)
    updated = gw.Tagger(epochs=1).fit(test[:2], init_from=tmp_path / "run")
    assert updated.pipeline.encoder.revision == tagger.pipeline.encoder.revision
