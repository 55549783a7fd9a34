"""Training, scoring and generation speed of `lm`'s default networks, beside the same weights in `torch.nn`.

    python -m benchmarks.language_speed --data DIR [shakespeare] [ptb]

Both run in one process, interleaved. The peer has `torch.nn.LSTM`, fused AdamW and the full softmax, and no
recurrent dropout, which oneDNN lacks. It generates with `torch.nn.LSTMCell`, which is faster for one step.
"""

import argparse
from collections import deque
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import gatework as gw
from benchmarks.forecasting import find_file
from benchmarks.timing import time_interleaved
from gatework.cli.allocator import tune_memory
from gatework.data.text.corpus import read_corpus
from gatework.preprocessing.text.lm_tokens import EOS_ID
from gatework.tasks.language_modeling.config import DEFAULT_COMPUTE_BUDGET, infer_hyperparameters
from gatework.tasks.language_modeling.generation import SamplingConfig, generate_token_ids
from gatework.tasks.language_modeling.network import LanguageModelNetwork, iter_token_losses
from gatework.tasks.language_modeling.sampled_softmax import SampledSoftmaxLoss
from gatework.training import BPTTBatches
from gatework.training.grad_clipping import clip_global_norm

CASES = {"shakespeare": ("tinyshakespeare.txt", "characters"), "ptb": ("ptb.train.txt.gz", "words")}
BATCH_SIZE, BPTT_LENGTH, SCORED_COUNT, GENERATED_COUNT = 24, 35, 2048, 200


class TorchModel(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.dropout, (vocabulary_size, size) = original.hyperparameters.dropout, original.output_weight.shape
        self.embedding, self.bias = nn.Embedding(vocabulary_size, size), nn.Parameter(original.bias.clone())
        self.layers = nn.ModuleList(nn.LSTM(size, size) for _ in original.layers)
        self.load_state_dict(original.state_dict())
        self.cells = [nn.LSTMCell(size, size) for _ in self.layers]
        for cell, layer in zip(self.cells, self.layers, strict=True):
            cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh = layer.parameters()

    def drop_features(self, x):
        return x * functional.dropout(torch.ones(x.shape[1:]), self.dropout) if self.training else x

    def compute_loss(self, inputs, targets, states):
        x = self.embedding(inputs)
        x = x * functional.dropout(torch.ones(*inputs.shape, 1), self.dropout / 4, self.training)
        for index, layer in enumerate(self.layers):
            h, state = layer(self.drop_features(functional.rms_norm(x, x.shape[-1:])), states[index])
            x, states[index] = x + h, [part.detach() for part in state]
        logits = functional.linear(self.drop_features(x), self.embedding.weight, self.bias)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten().long())

    @torch.inference_mode()
    def generate_ids(self, top_k=None):
        token_id, states = EOS_ID, [None] * len(self.cells)
        for _ in range(GENERATED_COUNT):
            x = self.embedding.weight[token_id, None]
            for index, cell in enumerate(self.cells):
                states[index] = cell(functional.rms_norm(x, x.shape[-1:]), states[index])
                x = x + states[index][0]
            logits = functional.linear(x, self.embedding.weight, self.bias)[0]
            logits, ids = logits.topk(top_k) if top_k else (logits, range(len(logits)))
            yield (token_id := int(ids[torch.multinomial(logits.softmax(0), 1)]))


def make_training_steps(network, peer, corpus):
    batches = list(BPTTBatches(torch.tensor(corpus.training[:100_000]), BATCH_SIZE, BPTT_LENGTH))[:-1]
    own_batches, peer_batches = cycle(batches), cycle(batches)
    optimizer, compute_loss = network.build_optimizer(), SampledSoftmaxLoss(network, corpus.token_counts)
    peer_optimizer = torch.optim.AdamW(peer.parameters(), 0.005, (0.9, 0.99), weight_decay=0.1, fused=True)
    own_states, peer_states = ([None] * len(peer.layers) for _ in range(2))

    def run_step():
        inputs, targets = next(own_batches)
        network.zero_grad()
        hidden, own_states[:] = network(inputs, own_states)
        compute_loss(hidden, targets).backward()
        clip_global_norm(network.parameters(), 0.25)
        optimizer.step()

    def run_peer_step():
        peer.zero_grad()
        peer.compute_loss(*next(peer_batches), peer_states).backward()
        nn.utils.clip_grad_norm_(peer.parameters(), 0.25)
        peer_optimizer.step()

    return run_step, run_peer_step


def compare_speed(name, options):
    (file_name, unit), config = CASES[name], gw.LanguageModel().config
    corpus = read_corpus(find_file(options.data, file_name), None, unit, config.vocabulary, None, None)
    sizes = len(corpus.vocabulary), len(corpus.training)
    hyperparameters, _ = infer_hyperparameters(config, *sizes, DEFAULT_COMPUTE_BUDGET)
    network = LanguageModelNetwork(hyperparameters).eval()
    peer, token_ids = TorchModel(network).eval(), np.array(corpus.training[:SCORED_COUNT])
    print(f"{name}: {hyperparameters}; tokens a second on {torch.get_num_threads()} threads")

    def print_rates(label, token_count, *functions):
        ours, theirs = (token_count / t for t in time_interleaved(*functions, seconds=options.seconds))
        print(f"  {label}: {ours:,.0f} against {theirs:,.0f}, {ours / theirs:.2f}x", flush=True)

    def score_text():
        return next(iter_token_losses(network, [token_ids])).mean()

    @torch.inference_mode()
    def score_text_by_peer():
        ids = torch.tensor(np.r_[EOS_ID, token_ids])[:, None]
        return peer.compute_loss(ids[:-1], ids[1:], [None] * len(peer.layers)).item()

    np.testing.assert_allclose(score_text(), score_text_by_peer(), rtol=1e-4)
    print_rates("scoring", SCORED_COUNT, score_text, score_text_by_peer)
    for top_k in (None, 40):
        sampling = SamplingConfig(GENERATED_COUNT, top_k=top_k)
        print_rates(
            f"generation, top_k={top_k}",
            GENERATED_COUNT,
            lambda sampling=sampling: deque(generate_token_ids(network, token_ids[:0], sampling)),
            lambda top_k=top_k: deque(peer.generate_ids(top_k)),
        )
    steps = make_training_steps(network.train(), peer.train(), corpus)
    print_rates("training", BATCH_SIZE * BPTT_LENGTH, *steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=4, help="for each comparison")
    options = parser.parse_args()
    tune_memory()  # as the command does; the peer gains as much
    for name in options.cases:
        compare_speed(name, options)


if __name__ == "__main__":
    main()
