"""Gatework's encoder-decoder in plain PyTorch, with the hyperparameters of a run.

    python torch_seq2seq.py CASE.json

Sources are texts, read as characters, or the names of images in a zip. It trains once, on nine tenths of the
rows, and the loss on the others selects the epoch. Batches are bucketed by length, and only the encoder's
input is packed. Prints the greedy test predictions as JSON.
"""

import copy
import json
import random
import sys
import time
import zipfile
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

END, PADDING, MAX_LENGTH = 0, -100, 30

case = json.loads(Path(sys.argv[1]).read_text())
settings = case["hyperparameters"]
hidden, width, layer_count, batch_size = (settings[key] for key in ("hidden", "width", "layers", "batch"))
random.seed(0)
torch.manual_seed(0)
random.shuffle(case["training"])


def encode_tokens(sequences):
    ids = {token: index for index, token in enumerate(["", *sorted(set(chain(*sequences)))])}
    return [torch.tensor([*map(ids.get, sequence), END]) for sequence in sequences], list(ids)


def read_image(archive, name):
    image = Image.open(archive.open(name)).convert("RGBA").resize((64, 64))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return 1 - torch.tensor(np.array(image)).permute(2, 0, 1) / 255


def drop_features(x, is_training):
    return x * functional.dropout(torch.ones(len(x), 1, x.shape[2]), settings["dropout"], is_training)


class TextEncoder(nn.Module):
    def __init__(self, vocabulary_size):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(vocabulary_size, width), nn.LayerNorm(hidden)
        sizes = [width, *[hidden] * (layer_count - 1)]
        self.layers = nn.ModuleList(
            nn.LSTM(n, hidden // 2, batch_first=True, bidirectional=True) for n in sizes
        )

    def forward(self, batch):
        x, lengths = self.embedding(pad_sequence(batch, True)), torch.tensor(list(map(len, batch)))
        for index, layer in enumerate(self.layers):
            packed = pack_padded_sequence(drop_features(x, self.training), lengths, True, False)
            h = pad_packed_sequence(layer(packed)[0], True)[0]
            x = x + h if index else h
        return self.norm(x), (torch.arange(x.shape[1]) < lengths[:, None]).float()[:, None]


class ImageEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = pairwise((3, 32, 64, 128, 128))
        blocks = ((nn.Conv2d(a, b, 3, 2, 1), nn.GroupNorm(8, b), nn.ReLU()) for a, b in sizes)
        self.layers, self.norm = nn.Sequential(*chain(*blocks)), nn.LayerNorm(hidden)
        self.positions = nn.Parameter(0.1 * torch.randn(16, hidden))
        self.projection, self.global_projection = nn.Linear(128, hidden), nn.Linear(16 * 128, hidden)

    def forward(self, batch):
        x = torch.stack(batch)
        if self.training:
            noise = 0.2 * torch.rand(len(x), 3, 1) - 0.1
            transform = torch.cat([torch.eye(2) * (1 + noise[:, 2:]), noise[:, :2]], 2)
            grid = functional.affine_grid(transform, x.shape, False)
            x = functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
        x = drop_features(self.layers(x).flatten(2).mT, self.training)
        x = self.projection(x) + self.positions + self.global_projection(x.flatten(1))[:, None]
        return self.norm(x), torch.ones(len(x), 1, 16)


class Decoder(nn.Module):
    def __init__(self, vocabulary_size):
        super().__init__()
        self.embedding, self.output = nn.Embedding(vocabulary_size, width), nn.Linear(hidden, vocabulary_size)
        self.bridge = nn.Linear(hidden, layer_count * hidden)
        sizes = [width, *[hidden] * (layer_count - 1)]
        self.layers = nn.ModuleList(nn.LSTM(size, hidden, batch_first=True) for size in sizes)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in sizes)
        self.query_scale = nn.Parameter(torch.ones(layer_count, hidden))

    def forward(self, previous_ids, memory, mask, states=None):
        if states is None:
            cells = self.bridge((mask @ memory)[:, 0] / mask.sum(2))[None].chunk(layer_count, 2)
            states = [(cell.tanh(), cell.contiguous()) for cell in cells]
        x = self.embedding(previous_ids)
        for index, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            h, states[index] = layer(drop_features(x, self.training), states[index])
            queries = h * (self.query_scale[index] * 2 * hidden**-0.5)
            attended = torch.baddbmm(mask.log(), queries, memory.mT).softmax(2) @ memory + 3 * h
            x = norm(x + attended if index else attended)
        return self.output(drop_features(x, self.training)), states


def compute_loss(rows):
    y = pad_sequence([targets[row] for row in rows], True, PADDING)
    previous_ids = functional.pad(y[:, :-1].clamp(min=END), (1, 0))
    logits, _ = decoder(previous_ids, *encoder([sources[row] for row in rows]))
    return functional.cross_entropy(logits.flatten(0, 1), y.flatten(), label_smoothing=0.1)


def generate_texts(batch):
    encoded, ids, states = encoder(batch), [torch.full((len(batch), 1), END)], None
    for _ in range(MAX_LENGTH):
        logits, states = decoder(ids[-1], *encoded, states)
        ids.append(logits.argmax(2))
    rows = [[*row, END] for row in torch.cat(ids[1:], 1).tolist()]
    return [" ".join(words[index] for index in row[: row.index(END)]) for row in rows]


names = [source for source, _ in case["training"]] + case["test"]
targets, words = encode_tokens([target.split() for _, target in case["training"]])
if case["images"]:
    with zipfile.ZipFile(case["images"]) as archive:
        sources, encoder = [read_image(archive, name) for name in names], ImageEncoder()
else:
    sources, characters = encode_tokens(names)
    encoder = TextEncoder(len(characters))
network = nn.ModuleList([encoder, decoder := Decoder(len(words))])
validation_rows, training_rows = range(len(targets) // 10), range(len(targets) // 10, len(targets))
optimizer = torch.optim.AdamW(
    network.parameters(), settings["rate"], weight_decay=settings["decay"], fused=True
)
step_count, best_loss = settings["epochs"] * -(-len(training_rows) // batch_size), float("inf")
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min(0.05 + 9.5 * step / step_count, (1 - step / step_count) / 0.9)
)
for _ in range(settings["epochs"]):
    order = sorted(training_rows, key=lambda i: (len(sources[i]) + len(targets[i])) * random.uniform(1, 1.5))
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    for rows in random.sample(batches, len(batches)):
        network.train().zero_grad()
        compute_loss(rows).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 5.0)
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        network.eval()
        if (loss := compute_loss(validation_rows)) < best_loss:
            best_loss, best_weights = loss, copy.deepcopy(network.state_dict())
network.load_state_dict(best_weights)
start_time = time.perf_counter()
with torch.no_grad():
    predictions = generate_texts(sources[len(targets) :])
print(json.dumps({"predictions": predictions, "prediction_seconds": time.perf_counter() - start_time}))
