"""Prediction speed of a saved classifier or tagger against the same network in plain PyTorch.

    python -m benchmarks.text_prediction RUN FILE [--memory]

The baseline has the run's weights in `torch.nn` layers, and must predict the same. It is timed with
packed batches, and with batches of equal length, which need no packing; the faster counts. "Network" starts
from token indices. "From text" adds Gatework's tokenization to both sides.
With --memory, FILE's lines after the first are repeated, and `gatework predict` reports its peak memory.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gatework as gw
from gatework.data import read_table
from gatework.preprocessing.text.tagger_features import TokenizedSentences
from gatework.preprocessing.text.tokenization import tokenize_texts
from gatework.tasks.classification.encoders import NetworkInputs


class TorchBaseline:
    def __init__(self, network):
        hyperparameters = network.hyperparameters
        self.network = network
        self.bag = torch.nn.EmbeddingBag.from_pretrained(network.embedding.table, mode="sum")
        shape = {"batch_first": True, "bidirectional": hyperparameters.bidirectional}
        layer = getattr(torch.nn, hyperparameters.cell.upper())
        self.stacks = [
            layer(hyperparameters.input_size, hyperparameters.hidden, hyperparameters.layers, **shape)
            for _ in network.stacks
        ]
        for source, copy in zip(network.stacks, self.stacks, strict=True):
            copy.load_state_dict(source.state_dict())

    def iter_outputs(self, tokens, bags, packed):
        """Yield each batch's rows, their lengths, and each member's (B, T, H) outputs."""
        rows, offsets, weights = map(
            torch.from_numpy, (bags.rows.values, bags.rows.offsets[:-1], bags.weights)
        )
        vectors = self.bag(rows, offsets, weights).chunk(len(self.stacks), dim=1)
        order = np.argsort(-tokens.lengths, kind="stable")
        groups = [order] if packed else np.split(order, np.flatnonzero(np.diff(tokens.lengths[order])) + 1)
        for batch_rows in (
            group[start : start + 256] for group in groups for start in range(0, len(group), 256)
        ):
            batch = tokens.take(batch_rows)
            words, lengths, outputs = torch.from_numpy(batch.to_padded()), torch.from_numpy(batch.lengths), []
            for table, stack in zip(vectors, self.stacks, strict=True):
                x = torch.nn.functional.embedding(words, table)
                if packed:
                    x = pack_padded_sequence(x, lengths, batch_first=True)
                outputs.append(
                    pad_packed_sequence(stack(x)[0], batch_first=True)[0] if packed else stack(x)[0]
                )
            yield batch_rows, lengths, outputs

    def average_heads(self, inputs):
        return torch.stack([head(x) for head, x in zip(self.network.heads, inputs, strict=True)]).mean(0)

    def predict_classes(self, tokens, bags, packed):
        predictions = np.empty(len(tokens), int)
        for rows, lengths, outputs in self.iter_outputs(tokens, bags, packed):
            pools = [torch.cat([h.amax(1).relu(), h.sum(1) / lengths[:, None]], dim=1) for h in outputs]
            predictions[rows] = self.average_heads(pools).argmax(1).numpy()
        return predictions

    def predict_tags(self, tokens, bags, packed):
        crf, predictions = self.network.crf, np.empty(len(tokens.values), int)
        transitions = crf.mask_transitions()
        for rows, lengths, outputs in self.iter_outputs(tokens, bags, packed):
            emissions = self.average_heads(outputs)
            mask = torch.arange(emissions.shape[1]) < lengths[:, None]
            scores, pointers = transitions[-1, :-1] + emissions[:, 0], []
            for step in range(1, emissions.shape[1]):
                best, pointer = (scores[:, :, None] + transitions[:-1, :-1]).max(1)
                scores = torch.where(mask[:, step, None], best + emissions[:, step], scores)
                pointers.append(torch.where(mask[:, step, None], pointer, torch.arange(pointer.shape[1])))
            path = [(scores + transitions[:-1, -1]).argmax(1, keepdim=True)]
            for pointer in reversed(pointers):
                path.append(pointer.gather(1, path[-1]))
            predictions[tokens.get_flat_indices(rows)] = torch.cat(path[::-1], dim=1)[mask].numpy()
        return predictions


def measure_best_time(function):
    times = []
    for _ in range(5):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return min(times)


@torch.inference_mode()
def compare_speed(run, file):
    estimator = gw.load(run, "cpu")
    pipeline = estimator.pipeline
    network, baseline = pipeline.network, TorchBaseline(pipeline.network)
    if isinstance(estimator, gw.Tagger):
        inputs = [[word for word, _ in sentence] for sentence in estimator.predict(file)]
        predict_baseline = baseline.predict_tags

        def encode_inputs():
            words = TokenizedSentences.from_sentences(inputs)
            return words.texts.tokens, pipeline.encode_features(words)

        def predict_gatework(tokens, bags):
            return network.predict_states(bags, tokens).values
    else:
        inputs = [
            text for text in read_table(file).get_texts(pipeline.input_spec.roles.text[0]) if text.strip()
        ]
        predict_baseline = baseline.predict_classes

        def encode_inputs():
            return pipeline.encoder.encode_network_inputs(tokenize_texts(inputs))

        def predict_gatework(tokens, bags):
            return network.predict_logits(NetworkInputs(tokens, bags)).argmax(1)

    encoded = encode_inputs()
    for packed in (True, False):
        if (agreement := np.mean(predict_gatework(*encoded) == predict_baseline(*encoded, packed))) < 0.999:
            sys.exit(f"Only {agreement:.2%} of the predictions agree.")
    encode_time = measure_best_time(encode_inputs)
    network_time = measure_best_time(lambda: predict_gatework(*encoded))
    packed_time = measure_best_time(lambda: predict_baseline(*encoded, packed=True))
    bucketed_time = measure_best_time(lambda: predict_baseline(*encoded, packed=False))
    throughput = len(inputs) / measure_best_time(lambda: estimator.predict(inputs))
    baseline_time, total_time = min(packed_time, bucketed_time), network_time + encode_time
    print(f"{len(inputs):,} inputs, {len(encoded[0].values):,} words; {network.hyperparameters}")
    print(f"  PyTorch: {packed_time:.3f} s packed, {bucketed_time:.3f} s bucketed by length")
    print(f"  network: {network_time:.3f} s: {baseline_time / network_time:.2f}x")
    print(f"  from text: {total_time:.3f} s: {(baseline_time + encode_time) / total_time:.2f}x")
    print(f"  predict() end to end: {throughput:,.0f} inputs a second")


def measure_peak_memory(run, file):
    first, *lines = (f"{line}\n" for line in file.read_text(encoding="utf-8").removesuffix("\n").split("\n"))
    for count in (10_000, 1_000_000):
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as repeated:
            repeated.writelines([first, *itertools.islice(itertools.cycle(lines), count)])
            repeated.flush()
            start_time = time.perf_counter()
            command = [sys.executable, "-m", "gatework", "predict", run, repeated.name]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("gatework predict failed.")
        print(
            f"  {count:,} lines: {usage.ru_maxrss / 1024:.0f} MiB, {time.perf_counter() - start_time:.1f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    (measure_peak_memory if arguments.memory else compare_speed)(arguments.run, arguments.file)
