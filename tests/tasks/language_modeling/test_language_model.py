import io
import json
import math
import random
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import gatework as gw
from gatework.cli.main import build_app
from gatework.data.text.corpus import encode_corpus, open_text, read_corpus
from gatework.tasks.language_modeling import network as network_module
from gatework.tasks.language_modeling.config import (
    LanguageModelHyperparameters,
    infer_hyperparameters,
)
from gatework.tasks.language_modeling.generation import SamplingConfig
from gatework.tasks.language_modeling.network import LanguageModelNetwork, iter_token_losses

SAVED_RUN = Path(__file__).with_name("saved_run")


def make_sentences(count, seed=0):
    """The last word repeats the first, beyond the n-gram context. Each line has 3 bits of entropy."""
    choose = random.Random(seed).choice
    first_words = [choose(["red", "blue", "<b>", "초록"]) for _ in range(count)]
    return [f"{first} {choose(['cats', 'dogs'])} are always so very {first}" for first in first_words]


@pytest.fixture(scope="module")
def model():
    # With fewer epochs, some seeds and devices do not learn the repeated word.
    return gw.LanguageModel(epochs=48, dropout=0.05).fit(make_sentences(600))


def test_perplexity_approaches_the_entropy_and_beats_the_ngram(model):
    assert (
        2 ** (3 / 8) * 0.99 < model.evaluate(make_sentences(200, seed=1))["perplexity"] < 2 ** (3 / 8) * 1.03
    )
    assert "lstm beats" in model.verdict


def test_verdict_claims_no_win_on_random_text():
    noise = ["".join(random.Random(0).choices("abcd", k=3000))]
    assert "beats" not in gw.LanguageModel(unit="characters", epochs=1).fit(noise).verdict


def test_mostly_unknown_words_get_no_verdict(model):
    # One word per line: line ends keep <unk> below half of all tokens.
    names = [f"name{index}" if index % 10 else "anna" for index in range(300)]
    trained = gw.LanguageModel(unit="words", epochs=1, hidden=4, layers=1).fit(names)
    assert trained.metrics["unknown_share"] < 0.5
    for verdict in (trained.verdict, model.evaluate(names)["verdict"]):
        assert verdict.startswith("No verdict") and '`unit="characters"`' in verdict


@pytest.mark.parametrize("unit", ["words", "characters"])
def test_validation_text_that_duplicates_training_text_gets_no_verdict(unit):
    rng, words = random.Random(0), ["red", "blue", "green", "cats", "dogs", "run", "sleep", "and"]
    lines = [" ".join(rng.choices(words, k=25)) for _ in range(30)]
    model = gw.LanguageModel(unit=unit, epochs=1, hidden=4, layers=1)
    assert "duplicates training text" in model.fit(lines[:20], rng.sample(lines[:20], 10)).verdict
    assert "-gram model" in model.fit(lines[:20], lines[20:]).verdict


def test_perplexity_matches_float64_pytorch(model, monkeypatch):
    monkeypatch.setattr(network_module, "_TOKENS_PER_CHUNK", 50)
    lines, network = [*make_sentences(20, seed=2), "", "unseen cats"], deepcopy(model.pipeline.network).cpu()
    with open_text(lines, None) as stream:
        tokens = torch.tensor([1, *encode_corpus(model.pipeline.vocabulary, stream)]).long()
    x = network.embedding.weight.double()[tokens[:-1]]
    for layer in network.layers:
        reference = torch.nn.LSTM(layer.input_size, layer.hidden_size).double()
        reference.load_state_dict(layer.state_dict())
        x = x + reference(x / (x.square().mean(1, keepdim=True) + 1e-7).sqrt())[0]
    loss = torch.nn.functional.cross_entropy(
        x @ network.embedding.weight.double().T + network.bias, tokens[1:]
    )
    expected = {"perplexity": math.exp(loss.item()), "tokens": 164, "unknown_share": 1 / 164}
    assert model.evaluate(lines) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("cell", ["rnn", "lstm", "gru", "slstm", "mingru"])
def test_network_is_causal(cell):
    network = LanguageModelNetwork(LanguageModelHyperparameters(9, cell, 20, 2, tied=False)).eval()
    tokens = np.arange(40) % 9
    changed = np.concatenate([tokens[:25], (tokens[25:] + 1) % 9])
    before, after = (np.concatenate(list(iter_token_losses(network, [ids]))) for ids in (tokens, changed))
    assert (before[:25] == after[:25]).all()
    assert (before[25:] != after[25:]).all()
    # The probabilities at one position sum to 1, so the target does not leak into its own prediction.
    last = [next(iter_token_losses(network, [np.append(tokens, token)]))[-1] for token in range(9)]
    assert np.exp(-np.array(last)).sum() == pytest.approx(1, rel=1e-5)


def test_lines_are_scored_independently_and_in_order(model, monkeypatch):
    monkeypatch.setattr(network_module, "_TOKENS_PER_CHUNK", 5)
    lines = ["red cats are always so very blue", "", "red cats are always so very red", "red " * 30, "what"]
    actual = model.predict(lines)
    assert actual.perplexity.tolist() == pytest.approx(
        [model.evaluate([line])["perplexity"] for line in lines], rel=1e-4
    )
    assert (actual.tokens.tolist(), actual.unknown.tolist()) == ([8, 1, 8, 31, 2], [0, 0, 0, 0, 1])
    assert actual.prediction[2] > actual.prediction[0] + 3


def test_weights_are_independent_of_the_test_set():
    def train_weights(test_lines):
        trained = gw.LanguageModel(epochs=1, cell="gru").fit(
            make_sentences(50), make_sentences(5, 1) + test_lines
        )
        return trained.pipeline.network.state_dict()

    torch.testing.assert_close(
        train_weights(make_sentences(5, 2)), train_weights(["a b c d e f g"] * 5), rtol=0, atol=0
    )


def test_generation_follows_the_prompt_and_the_seed(model):
    assert model.generate("초록 cats", length=6, temperature=0) == "초록 cats are always so very 초록\n"
    assert model.generate(seed=1) == model.generate(seed=1) != model.generate(seed=2)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, [1, 5, 4]),
        ({"temperature": 0.5}, [1, 25, 16]),
        ({"temperature": 0}, [0, 1, 0]),
        ({"top_k": 2}, [0, 5, 4]),
        ({"top_p": 0.45}, [0, 1, 0]),
        ({"top_p": 0.55}, [0, 5, 4]),
        ({"top_p": 0.95}, [1, 5, 4]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0]),
        ({"top_k": 9, "top_p": 0.45, "temperature": 0}, [0, 1, 0]),
    ],
)
def test_sampling_distribution(options, expected):
    ids, weights = SamplingConfig(**options).select_candidates(np.log([9.0, 1, 5, 4]))
    probabilities = np.bincount(ids, weights / weights.sum(), 4)
    assert probabilities == pytest.approx(np.array([0, *expected]) / sum(expected))


def test_larger_budget_increases_hidden_size_and_dropout():
    (small, small_epochs), (large, large_epochs) = (
        infer_hyperparameters(gw.LanguageModel(max_time=1).config, 10_000, 10**6, budget)
        for budget in (1e13, 1e14)
    )
    assert small.hidden_size < large.hidden_size
    assert small.dropout < large.dropout
    assert (small_epochs * small.cost_per_token, large_epochs * large.cost_per_token) == pytest.approx(
        (1e7, 1e8)
    )


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: gw.LanguageModel().fit(["too short"]), "at least 100"),
        (lambda: gw.LanguageModel().fit([]), "at least 100"),
        (lambda: gw.LanguageModel(unit="words").fit([f"第{n}行" for n in range(200)]), 'unit="characters"'),
        (lambda: gw.LanguageModel(unit="letters"), "'words', 'characters'"),
        (lambda: gw.LanguageModel(dropout=1), "dropout"),
        (lambda: gw.LanguageModel(hidden=2.5), "`hidden` is 2.5, but it must be an integer"),
        (lambda: gw.LanguageModel(layers=None), "`layers` is None"),
        (lambda: gw.LanguageModel(max_time="60"), "`max_time` is '60'"),
        (lambda: gw.load(SAVED_RUN).generate(top_p=0), "top_p"),
        (lambda: gw.load(SAVED_RUN).generate(topk=2), "no keyword 'topk'"),
    ],
)
def test_invalid_input_raises(action, message):
    with pytest.raises(gw.GateworkError, match=message):
        action()


def test_commands_match_the_python_api(tmp_path, monkeypatch):
    def invoke(*arguments):
        return CliRunner().invoke(build_app(), arguments, catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("\n".join(make_sentences(60)), encoding="cp949")
    metrics = json.loads(
        invoke("lm", "a.txt", "--unit", "characters", "--max-time", "3", "--out", "run", "--json")
    )
    assert metrics["bits_per_character"] == pytest.approx(math.log2(metrics["perplexity"]))
    model = gw.load("run")
    assert "bits per character" in invoke("evaluate", "run", "a.txt")
    assert json.loads(invoke("evaluate", "run", "a.txt", "--json")) == model.evaluate(make_sentences(60))
    pd.testing.assert_frame_equal(
        pd.read_csv(io.StringIO(invoke("predict", "run", "a.txt"))), model.predict(make_sentences(60))
    )
    assert (
        invoke("generate", "run", "--prompt", "초록", "--top-k", "3")
        == model.generate("초록", top_k=3) + "\n"
    )


def test_prediction_uses_the_stored_encoding(tmp_path):
    lines = ["Łódź jest piękna"] * 40
    (path := tmp_path / "a.txt").write_text("\n".join(lines), encoding="cp1250")
    gw.LanguageModel(epochs=1, hidden=4, layers=1).fit(path, encoding="cp1250", out=tmp_path / "run")
    model = gw.load(tmp_path / "run")
    assert model.evaluate(path) == model.evaluate(lines)
    assert model.predict(path).unknown.tolist() == [0] * 40


def test_corrupt_utf8_raises(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("le café était très bon\n".encode() * 200 + b"caf\xe9\n")
    with pytest.raises(gw.DataError, match="encoding"):
        gw.LanguageModel().fit(path)


def test_report_escapes_html(model, tmp_path):
    model.save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;" in page
    assert "very <b>" not in page


def test_format_1_run_reproduces_its_scores():
    expected = json.loads((SAVED_RUN / "expected.json").read_text(encoding="utf-8"))
    assert gw.load(SAVED_RUN).predict(list(expected)).prediction.tolist() == pytest.approx(
        list(expected.values()), rel=1e-4
    )


def test_an_overlong_word_is_not_in_the_vocabulary():
    corpus = read_corpus([f"a {'b' * 1001}"] * 20, None, "words", 100)
    assert corpus.vocabulary.tokens == ["<unk>", "<eos>", "a"]
