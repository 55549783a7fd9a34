import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.seq2seq_tokenizer import BOS_EOS_ID, UNKNOWN_ID, Tokenizer, infer_units
from gatework.tasks.seq2seq import decoder
from gatework.tasks.seq2seq.network import Seq2SeqNetwork, infer_hyperparameters
from gatework.training import fork_seeded_rng

VOCABULARY_SIZE = 5


def make_ragged(*rows):
    return Ragged.from_lengths(np.array([*itertools.chain(*rows)]), list(map(len, rows)))


SOURCES = make_ragged([2, 3, 4, 5, BOS_EOS_ID], [6, BOS_EOS_ID], [5, 5, 2, BOS_EOS_ID])


def build_network(**changes):
    with fork_seeded_rng(1):
        network = Seq2SeqNetwork(
            replace(infer_hyperparameters(np.array([5]), True), hidden=9, input_size=4, **changes),
            [7],
            VOCABULARY_SIZE,
        )
        network.decoder.output.weight.data *= 3
    return network.eval()


@torch.no_grad()
def compute_log_probs(network, source, tokens):
    outputs = network(make_ragged(source), make_ragged(tokens)).outputs[0]
    return network.decoder.output(outputs).log_softmax(1)


@pytest.mark.parametrize(
    "changes", [{}, {"cell": "gru", "layers": 1}, {"cell": "slstm"}, {"cell": "rnn", "bidirectional": False}]
)
def test_an_exhaustive_beam_finds_the_best_hypothesis(changes):
    network, max_lengths = build_network(**changes), np.array([3, 1, 2])
    for row, token_ids in enumerate(network.generate(SOURCES, max_lengths, beam_size=40)):
        header_names = [
            [*tokens, BOS_EOS_ID]
            for length in range(1, max_lengths[row] + 1)
            for tokens in itertools.product(range(2, VOCABULARY_SIZE), repeat=length)
        ]
        best = max(
            header_names, key=lambda t: compute_log_probs(network, SOURCES[row], t)[range(len(t)), t].mean()
        )
        assert [*token_ids, BOS_EOS_ID] == best


def test_beam_size_one_is_greedy_search():
    network = build_network()
    for row, token_ids in enumerate(network.generate(SOURCES, np.array([9, 4, 6]), beam_size=1)):
        log_probs = compute_log_probs(network, SOURCES[row], [*token_ids, BOS_EOS_ID])
        log_probs[:, UNKNOWN_ID] = log_probs[0, BOS_EOS_ID] = -np.inf
        assert log_probs.argmax(1).tolist()[:-1] == token_ids
        assert log_probs[-1].argmax() == BOS_EOS_ID or len(token_ids) == [9, 4, 6][row]


# Training mode selects the fused attention, and a large vocabulary the fused softmax.
@pytest.mark.parametrize("is_training, max_unfused_logits", [(True, 1000), (False, 0)])
def test_loss_is_smoothed_cross_entropy_independent_of_padding(is_training, max_unfused_logits, monkeypatch):
    monkeypatch.setattr(decoder, "_MAX_UNFUSED_LOGITS", max_unfused_logits)
    network, targets = (
        build_network(dropout=0.0),
        make_ragged([2, BOS_EOS_ID], [3, 4, 4, 2, 3, BOS_EOS_ID], [4, 2, BOS_EOS_ID]),
    )
    with fork_seeded_rng(0):
        for parameter in (network.decoder.query_scale, *network.decoder.norms.parameters()):
            parameter.data.normal_()
    actual = network.train(is_training).compute_loss(SOURCES, targets, 1.0).objective
    network.eval()
    unpadded_outputs = [
        network(make_ragged(SOURCES[row]), make_ragged(targets[row])).outputs[0] for row in range(3)
    ]
    logits, target_ids = network.decoder.output(torch.cat(unpadded_outputs)), torch.from_numpy(targets.values)
    expected = functional.cross_entropy(logits, target_ids, reduction="sum", label_smoothing=0.1)
    torch.testing.assert_close(actual, expected)
    weights = list(network.parameters())
    torch.testing.assert_close(torch.autograd.grad(actual, weights), torch.autograd.grad(expected, weights))


@pytest.mark.parametrize("units", ["words", "characters"])
def test_tokenizer_round_trip(units):
    texts = ['He said: "don\'t go!"', "go, go... (said he)", "¿Qué? 3.14 -- 가지 마.", "नमस्ते दुनिया"]
    tokenizer = Tokenizer.fit(texts, units)
    tokens = tokenizer.encode([*texts, "dose hood"])
    assert [tokenizer.decode(tokens[row]) for row in range(5)] == [*texts, "dose hood"]
    assert (" go" in tokenizer.tokens) == (units == "words")


def test_unseen_case_and_unicode_variants_map_to_known_tokens():
    for units in ("words", "characters"):
        tokenizer = Tokenizer.fit(["the cat", "the hat's"], units)
        assert tokenizer.decode(tokenizer.encode(["THE Ｃat’s z"])[0]) == "the cat's \ufffd"


def test_units_are_inferred_from_the_singleton_rate():
    assert infer_units(["cat", "cat", "bat", "tab"], False) == "characters"
    assert infer_units(["K AE T", "B AE T", "T AE B", "B AE K"], False) == "words"
    assert infer_units(["我们走吧", "你好", "再见"], True) == "characters"
