"""Gatework's text network in plain PyTorch, with the hyperparameters of a run.

    python torch_classifier.py CASE.json

It trains once, on nine tenths of the rows, and the others select the epoch. Batches are bucketed by length,
each distinct word of a batch is embedded once, and the embedding has sparse gradients. Prints the test
predictions as JSON.
"""

import copy
import json
import random
import re
import sys
import time
from collections import Counter
from itertools import chain
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

case = json.loads(Path(sys.argv[1]).read_text())
settings, (min_size, max_size) = case["hyperparameters"], case["ngram_range"]
random.seed(0)
torch.manual_seed(0)
random.shuffle(case["training"])
labels = sorted({label for _, label in case["training"]})
targets = torch.tensor([labels.index(label) for _, label in case["training"]])
texts = [text for text, _ in case["training"]] + case["test"]
documents = [re.findall(r"\w+|\S", text.lower()) or [""] for text in texts]
validation_rows, training_rows = range(len(targets) // 10), range(len(targets) // 10, len(targets))


def list_features(word):
    padded, sizes = f"<{word}>", range(min_size, max_size + 1)
    return [f" {word}"] + [padded[i : i + size] for size in sizes for i in range(len(padded) - size + 1)]


word_ids = {word: index for index, word in enumerate(dict.fromkeys(chain(*documents)))}
features, counts = {word: list_features(word) for word in word_ids}, Counter()
for word in chain.from_iterable(documents[row] for row in training_rows):
    counts.update(features[word])
feature_ids = {feature: index for index, feature in enumerate(f for f in counts if counts[f] > 1)}
bags = [torch.tensor([feature_ids[f] for f in bag if f in feature_ids]).long() for bag in features.values()]
bag_sizes = torch.tensor(list(map(len, bags)))
bag_weights = torch.tensor(list(map(len, features.values()))) ** -0.5
sequences = [torch.tensor([word_ids[word] for word in words[:512]]) for words in documents]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        members, width, hidden = range(settings["members"]), settings["width"], settings["hidden"]
        self.embedding = nn.EmbeddingBag(len(feature_ids), len(members) * width, mode="sum", sparse=True)
        nn.init.uniform_(self.embedding.weight, -0.02, 0.02)
        self.layers = nn.ModuleList(nn.LSTM(width, hidden, bidirectional=True) for _ in members)
        self.heads = nn.ModuleList(nn.Linear(4 * hidden, len(labels)) for _ in members)

    def forward(self, rows):
        lengths = torch.tensor([len(sequences[row]) for row in rows])
        words, indices = pad_sequence([sequences[row] for row in rows]).unique(return_inverse=True)
        sizes, logits = bag_sizes[words], []
        weights = bag_weights[words].repeat_interleave(sizes)
        weights = functional.dropout(weights, settings["feature_dropout"], self.training)
        ids, is_kept = torch.cat([bags[word] for word in words.tolist()]), weights > 0
        offsets = functional.pad(is_kept.cumsum(0), (1, 0))[sizes.cumsum(0) - sizes]
        embedded = functional.embedding(indices, self.embedding(ids[is_kept], offsets, weights[is_kept]))
        for x, layer, head in zip(embedded.chunk(len(self.heads), 2), self.layers, self.heads, strict=True):
            x = x * functional.dropout(torch.ones(*indices.shape, 1), settings["word_dropout"], self.training)
            h = pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]
            pooled = torch.cat([h.amax(0).relu(), h.sum(0) / lengths[:, None]], 1)
            logits.append(head(functional.dropout(pooled, settings["dropout"], self.training)))
        return torch.stack(logits, 2)


@torch.no_grad()
def predict_logits(rows):
    order = torch.tensor([len(sequences[row]) for row in rows]).argsort()
    logits = [network.eval()([rows[i] for i in batch]).mean(2) for batch in order.split(256)]
    return torch.cat(logits)[order.argsort()]


network, batch_size = Network(), settings["batch"]
dense = [*network.layers.parameters(), *network.heads.parameters()]
optimizers = [
    torch.optim.AdamW(dense, settings["rate"], weight_decay=settings["decay"], fused=True),
    torch.optim.Adagrad(network.embedding.parameters(), settings["embedding_rate"] / 2),
]
step_count = settings["epochs"] * -(-len(training_rows) // batch_size)
schedulers = [
    torch.optim.lr_scheduler.LambdaLR(
        o, lambda s: min(0.05 + 9.5 * s / step_count, (1 - s / step_count) / 0.9)
    )
    for o in optimizers
]
best_accuracy = -1
for _ in range(settings["epochs"]):
    order = sorted(training_rows, key=lambda row: (len(sequences[row]) + 2) * random.uniform(1, 1.5))
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    for rows in random.sample(batches, len(batches)):
        network.train().zero_grad()
        functional.cross_entropy(network(rows), targets[rows, None].repeat(1, settings["members"])).backward()
        nn.utils.clip_grad_norm_(dense, 5.0)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
    accuracy = (predict_logits(validation_rows).argmax(1) == targets[validation_rows]).float().mean()
    if accuracy >= best_accuracy:
        best_accuracy, best_weights = accuracy, copy.deepcopy(network.state_dict())
network.load_state_dict(best_weights)
start_time = time.perf_counter()
predictions = [labels[index] for index in predict_logits(range(len(targets), len(texts))).argmax(1)]
print(json.dumps({"predictions": predictions, "prediction_seconds": time.perf_counter() - start_time}))
