"""Whole models of usual shapes, before and after `gw.accelerate`. Run `python -m benchmarks models`."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

import gatework as gw
from benchmarks.timing import Case, time_interleaved


class SequenceModel(nn.Module):
    def __init__(self, encoder: nn.Module, recurrent: nn.RNNBase, output_size: int) -> None:
        super().__init__()
        self.encoder, self.recurrent = encoder, recurrent
        self.head = nn.Linear(recurrent.hidden_size * (1 + recurrent.bidirectional), output_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.recurrent(self.encoder(x))[0])


class ImageColumns(nn.Sequential):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).flatten(1, 2).permute(2, 0, 1)


Workload = tuple[nn.Module, Tensor, Callable[[Tensor], Tensor]]  # the model, a batch and its loss


def build_speech_enhancer(layer_class: type) -> Workload:
    """Two layers of 128 units mask 257 frequency bins; 16 clips of 250 frames."""
    noisy, clean = torch.rand(2, 250, 16, 257)
    model = SequenceModel(nn.LayerNorm(257), layer_class(257, 128, 2), 257)
    return model, noisy, lambda mask: functional.mse_loss(mask.sigmoid() * noisy, clean)


def build_policy(layer_class: type) -> Workload:
    """An MLP and 128 units give 6 action logits and a value; 16 rollouts of 128 steps, without resets."""
    actions, (advantages, returns) = torch.randint(6, (128, 16, 1)), torch.randn(2, 128, 16, 1)
    encoder = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())

    def compute_loss(output: Tensor) -> Tensor:
        log_probabilities = output[..., :6].log_softmax(-1).gather(-1, actions)
        return functional.mse_loss(output[..., 6:], returns) - (log_probabilities * advantages).mean()

    return SequenceModel(encoder, layer_class(64, 128), 7), torch.randn(128, 16, 32), compute_loss


def build_text_recognizer(layer_class: type) -> Workload:
    """Two convolutions, two bidirectional layers of 128 units and CTC; 16 lines of 32 by 256 pixels."""
    blocks = [(nn.Conv2d(i, o, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for i, o in ((1, 16), (16, 32))]
    encoder = ImageColumns(*(module for block in blocks for module in block))
    model, labels = (
        SequenceModel(encoder, layer_class(256, 128, 2, bidirectional=True), 80),
        torch.randint(1, 80, (16, 20)),
    )
    return (
        model,
        torch.rand(16, 1, 32, 256),
        lambda y: functional.ctc_loss(y.log_softmax(-1), labels, [64] * 16, [20] * 16),
    )


def build_word_model(layer_class: type) -> Workload:
    """Two layers of 200 units and 10,000 words; 20 sequences of 35 words."""
    words, targets = torch.randint(10_000, (2, 35, 20))
    model = SequenceModel(nn.Embedding(10_000, 200), layer_class(200, 200, 2), 10_000)
    return model, words, lambda logits: functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


WORKLOADS = {
    "speech enhancement": build_speech_enhancer,
    "RL policy": build_policy,
    "OCR": build_text_recognizer,
    "word model": build_word_model,
}


def make_optimizer_step(model: nn.Module, x: Tensor, compute_loss: Callable) -> Callable[[], None]:
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        compute_loss(model(x)).backward()
        optimizer.step()

    return step


def compare_models(arguments) -> Iterator[Case]:
    for name, build_workload in WORKLOADS.items():
        for layer_class in (nn.LSTM, nn.GRU):
            model, x, compute_loss = build_workload(layer_class)
            models = gw.accelerate(copy.deepcopy(model)), model
            steps = [make_optimizer_step(variant, x, compute_loss) for variant in models]
            yield Case(f"{name} {layer_class.__name__}", *time_interleaved(*steps, seconds=1))
