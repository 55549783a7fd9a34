"""Pronunciation, captions and translation with the defaults, and the speed of training beside `torch.nn`.

    python -m benchmarks.seq2seq --data DIR [cmudict speed emoji korean] [--encoder facebook/dinov2-small]

DIR holds seq2seq/cmudict.dict, seq2seq/kor.txt and captions/twemoji/{captions.csv,images.zip}.
"""

import argparse
import copy
import re
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.processes import run_json_command
from gatework.preprocessing.ragged import make_shuffled_batches
from gatework.tasks.seq2seq.columns import InputOptions
from gatework.tasks.seq2seq.dataset import read_examples
from gatework.tasks.seq2seq.lexicon import iter_lexicon_chunks
from gatework.tasks.seq2seq.network import infer_hyperparameters
from gatework.tasks.seq2seq.train import TokenizedPairs

# The code points that distinguish an emoji's variants: gender, hair, direction and joiners.
_VARIANT = re.compile(r"-(200d|fe0f|264[02]|1f9b[0-3]|27a1)")
_PERSON = re.compile(r"1f46[89]|1f9d1")
_TIMED_BATCHES = 40


def print_scores(title: str, scores: list[dict]) -> None:
    print(
        f"\n{title}\n{pd.DataFrame(scores).to_string(index=False, float_format='{:.3f}'.format)}", flush=True
    )


def select_held_out(keys: pd.Series, one_in: int) -> pd.Series:
    return keys.map(lambda key: zlib.crc32(key.encode()) % one_in == 0)


def read_pronunciations(data: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a 90/10 split by word, without stress marks."""
    chunks = iter_lexicon_chunks(data / "seq2seq/cmudict.dict", encoding=None)
    table = pd.concat(pd.DataFrame({name: chunk.get_texts(name) for name in chunk.names}) for chunk in chunks)
    table["pronunciation"] = table["pronunciation"].str.replace(r"\d", "", regex=True)
    table = table.drop_duplicates()
    test = select_held_out(table["word"], 10)
    return table[~test], table[test]


def benchmark_cmudict(data: Path, work_directory: Path, options: argparse.Namespace) -> None:
    for name, part in zip(("train", "test"), read_pronunciations(data), strict=True):
        part.to_csv(work_directory / f"{name}.csv", index=False)
    _, seconds = run_json_command(
        "seq2seq", work_directory / "train.csv", "--out", work_directory / "cmudict"
    )
    result, _ = run_json_command("evaluate", work_directory / "cmudict", work_directory / "test.csv")
    print_scores(
        f"CMUdict, {result['counts']['examples']:,} held-out words; {seconds:.0f} s to train",
        result["scores"],
    )
    print(f"Word error {1 - result['exact_match']:.1%}")


class TorchLayer(torch.nn.Module):
    """A Gatework layer as `torch.nn.LSTM`. It packs only where padding would change the result."""

    def __init__(self, original: torch.nn.RNNBase) -> None:
        super().__init__()
        self.layer = torch.nn.LSTM(
            original.input_size, original.hidden_size, batch_first=True, bidirectional=original.bidirectional
        )
        self.layer.load_state_dict(original.state_dict())

    def forward(self, x: torch.Tensor, state: object = None, *, lengths: torch.Tensor) -> tuple:
        if not self.layer.bidirectional or lengths.min() == x.shape[1]:
            return self.layer(x, state)
        packed, state = self.layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False), state)
        return pad_packed_sequence(packed, True)[0], state


def convert_to_torch_layers(network: torch.nn.Module) -> torch.nn.Module:
    converted = copy.deepcopy(network)
    for part in (converted.encoder, converted.decoder):
        part.layers = torch.nn.ModuleList(map(TorchLayer, part.layers))

    def compute_losses(outputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        total = functional.cross_entropy(
            converted.decoder.output(outputs), targets, reduction="sum", label_smoothing=0.1
        )
        return total, total

    converted.decoder.compute_losses = compute_losses
    return converted


def benchmark_speed(data: Path, work_directory: Path, options: argparse.Namespace) -> None:
    pairs = TokenizedPairs(read_examples(read_pronunciations(data)[0], None, InputOptions())[0], None, None)
    hyperparameters, rng = (
        infer_hyperparameters(pairs.targets.lengths, has_text_sources=True),
        np.random.default_rng(0),
    )
    original = pairs.build_network(hyperparameters)
    networks = original, convert_to_torch_layers(original)
    optimizers = [torch.optim.AdamW(network.parameters(), 1e-3, fused=True) for network in networks]
    shuffled_batches = make_shuffled_batches(pairs.lengths, hyperparameters.batch_size, rng)[:_TIMED_BATCHES]
    # PyTorch's best case: with sources of one length nothing is packed, and oneDNN runs every layer.
    lengths = pairs.sources.lengths[pairs.source_ids]
    equal_length_batches = [
        rng.choice(np.flatnonzero(lengths == length), hyperparameters.batch_size)
        for length in rng.choice(lengths, _TIMED_BATCHES)
    ]
    torch.testing.assert_close(
        *(pairs.compute_loss(network.eval(), shuffled_batches[0]).objective for network in networks)
    )
    rows = []
    for name, batches in (("as trained", shuffled_batches), ("of equal source length", equal_length_batches)):
        seconds = np.zeros((2, 2))  # the first round only warms up
        for round_seconds in seconds:
            for batch in batches:
                for index, (network, optimizer) in enumerate(zip(networks, optimizers, strict=True)):
                    start_time = time.perf_counter()
                    optimizer.zero_grad()
                    pairs.compute_loss(network.train(), batch).objective.backward()
                    torch.nn.utils.clip_grad_norm_(network.parameters(), 5.0)
                    optimizer.step()
                    round_seconds[index] += time.perf_counter() - start_time
        rates = sum(map(len, batches)) / seconds[1]
        rows.append(
            {"batches": name, "gatework": rates[0], "torch.nn": rates[1], "ratio": rates[0] / rates[1]}
        )
    print_scores(f"Training examples a second on {torch.get_num_threads()} threads", rows)


def get_emoji_family(row: pd.Series) -> str:
    """Return a group label shared by an emoji's variants, by all clock faces, or by all families."""
    code = _PERSON.sub("person", _VARIANT.sub("", Path(row["image"]).stem))
    if row["caption"].startswith("family"):
        return "family"
    return "clock" if re.search("o’clock|-thirty", row["caption"]) else code


def benchmark_emoji(data: Path, work_directory: Path, options: argparse.Namespace) -> None:
    table = pd.read_csv(data / "captions/twemoji/captions.csv")
    table["family"] = table.apply(get_emoji_family, axis=1)
    test = select_held_out(table["family"], 5)
    table[test].to_csv(work_directory / "test.csv", index=False)
    training = table[~test]
    shuffled = training.assign(image=np.random.default_rng(0).permutation(training["image"]))
    runs = {"network": (training, []), "network, images shuffled": (shuffled, [])}
    if options.encoder:
        runs[f"network on {options.encoder}"] = training, ["--encoder", options.encoder]
    rows, images = [], ["--images", data / "captions/twemoji/images.zip"]
    for number, (name, (captions, extra_arguments)) in enumerate(runs.items()):
        captions.to_csv(work_directory / "train.csv", index=False)
        run = work_directory / f"emoji-{number}"
        _, seconds = run_json_command(
            "caption",
            work_directory / "train.csv",
            *images,
            "--group",
            "family",
            "--out",
            run,
            *extra_arguments,
        )
        result, _ = run_json_command("evaluate", run, work_directory / "test.csv", *images)
        network_scores, *baselines = result["scores"]
        rows.append(network_scores | {"model": name, "seconds": seconds})
        if captions is training:
            rows += [row | {"model": f"  {row['model']}"} for row in baselines]
            print(f"{name}: {result['verdict']}")
    print_scores(f"Emoji, {test.sum()} held-out images", rows)


def benchmark_korean(data: Path, work_directory: Path, options: argparse.Namespace) -> None:
    result, seconds = run_json_command(
        "seq2seq", data / "seq2seq/kor.txt", "--out", work_directory / "korean"
    )
    print_scores(
        f"English to Korean, {result['split']['test']} held-out sentences; {seconds:.0f} s", result["scores"]
    )
    print(result["verdict"])


def main() -> None:
    parts = {
        part.__name__.removeprefix("benchmark_"): part
        for part in (benchmark_cmudict, benchmark_speed, benchmark_emoji, benchmark_korean)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--encoder", help="Also caption with this pretrained image model.")
    parser.add_argument("--keep", type=Path, help="A directory in which to keep the runs.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (work_directory := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for name in options.parts:
            parts[name](options.data, work_directory, options)


if __name__ == "__main__":
    main()
