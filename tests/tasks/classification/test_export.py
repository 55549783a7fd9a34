"""The export, served at other sizes than were traced, matches Gatework's predictions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import gatework as gw
from gatework.preprocessing.sequences import concatenate_sequences
from gatework.serving import Served
from tests.cli.conftest import command  # noqa: F401
from tests.export.helpers import export_and_serve, get_predictions, make_unicode_texts, serve_in_isolation
from tests.tasks.classification.examples import reviews, slopes
from tests.tasks.common.tiny_encoder import save_tiny_encoder

TASKS_DIRECTORY = Path(__file__).parents[1]


def test_text_export_matches_the_blend(tmp_path):
    classifier = gw.load(TASKS_DIRECTORY / "saved_labellers" / "text")
    export, served = export_and_serve(classifier, tmp_path)
    assert classifier.pipeline.selected_model != "network" and not export.left_out
    texts = ["", "A SPLENDID film, isn’t it?", "dreadful " * 400 + "plot " * 300, *make_unicode_texts(200)]
    expected = softmax(classifier.pipeline.predict_logits(texts), 1)
    for rows in (slice(None), slice(0, 1), slice(1, 2)):
        actual = [response["probabilities"] for response in served(texts[rows])]
        np.testing.assert_allclose(actual, expected[rows], atol=1e-5)
    assert get_predictions(serve_in_isolation(export.model, texts)) == list(classifier.predict(texts))


def test_sequence_regression_export_matches_predict(tmp_path):
    (x, slope), (new, _) = slopes(30), slopes(5, seed=1)
    x, new = (
        [np.c_[item.repeat(20, axis=0)[1:], np.ones(20 * len(item) - 1)] for item in part]
        for part in (x, new)
    )
    new[0], new[1][3, 0] = new[0][:1], np.nan
    new[2][-9:] = np.nan  # padding, in a table with a row per sequence
    names = [f"channel_{letter}" for letter in "abcdef"[: x[0].shape[1]]]
    training_table, new_table = (
        pd.DataFrame([item.T.tolist() for item in part], columns=names) for part in (x, new)
    )
    classifier = gw.Classifier(epochs=1, hidden=4, cell="gru")
    pipeline = classifier.fit(training_table.assign(label=1.7e9 + 50 * slope)).pipeline
    assert pipeline.encoder.stride > 1
    pipeline.logit_weights[pipeline.selected_model] = {"network": 0.5, "linear": 0.5}
    pipeline.linear.weights[:] += np.float32(0.01)  # in case the convolutions were not selected
    _, served = export_and_serve(classifier, tmp_path)
    reordered = [pd.DataFrame(item, columns=names).iloc[:, ::-1] for item in new]
    expected = classifier.predict(new_table).prediction
    for requests in (new, reordered, [frame.to_dict("list") for frame in reordered]):
        np.testing.assert_allclose(get_predictions(served(requests)), expected, rtol=0, atol=1e-3)
    with pytest.raises(gw.DataError, match="no column 'channel_a'"):
        served([reordered[0].rename(columns={"channel_a": "other"})])


def test_multi_label_export_with_an_encoder_matches_predict(tmp_path, monkeypatch):
    frame, encoder = reviews(24), save_tiny_encoder(tmp_path / "encoder")
    labels = [
        [label, "long"][: 1 + (len(text) > 25)] for text, label in zip(frame.text, frame.label, strict=True)
    ]
    classifier = gw.Classifier(encoder=encoder, epochs=1, hidden=4)
    pipeline = classifier.fit(
        list(frame.text), labels, valid=(list(frame.text[:8] + "!"), labels[:8])
    ).pipeline
    pipeline.logit_weights[pipeline.selected_model] = {"network": 2, "linear": 2, "intercept": 0.5}
    export, served = export_and_serve(classifier, tmp_path)
    assert export.packages == ["numpy", "onnxruntime", "tokenizers<1"]
    texts = ["", "plot " * 600 + "end", *reviews(30, seed=1).text, *make_unicode_texts(30)]
    responses, expected = served(texts), expit(pipeline.predict_logits(texts))
    np.testing.assert_allclose([response["probabilities"] for response in responses], expected, atol=1e-3)
    assert get_predictions(responses) == list(map(list, classifier.predict(texts)))
    assert len({len(labels) for labels in get_predictions(responses)}) > 1
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(gw.GateworkError, match='pip install "tokenizers<1"'):
        Served(export.model)


def test_a_causal_model_streams_in_chunks(tmp_path):
    sequences, _ = slopes(20)
    classifier = gw.Classifier(epochs=1, hidden=4, layers=2, bidirectional=False)
    pipeline = classifier.fit(sequences, [x[:, 0].cumsum() > 0 for x in sequences]).pipeline
    pipeline.logit_weights[pipeline.selected_model] = {"network": 5, "linear": 0.5}
    _, served = export_and_serve(classifier, tmp_path)
    new = [np.concatenate(slopes(4, seed=1)[0]), sequences[0]]
    new[0][2, 0] = np.nan
    responses = served(new)
    assert get_predictions(responses) == [list(labels) for labels in classifier.predict(new)]
    state, chunks = None, []
    for chunk in np.split(new[0], [1, 2, 3, 10, 11]):
        response, next_state = served.stream(chunk, state)
        assert served.stream(chunk, state)[0] == response
        state, chunks = next_state, chunks + response["probabilities"]
    expected = softmax(pipeline.predict_logits(concatenate_sequences(new[:1])), 1)
    np.testing.assert_allclose([chunks, responses[0]["probabilities"]], [expected] * 2, atol=1e-5)
