"""The records that the trainer exchanges with its caller, the terminal and the HTML report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor


class LossOutput(NamedTuple):
    """A batch's loss, for tasks whose batches differ in size or whose objective is not the reported loss."""

    objective: Tensor  # minimized: a mean over the items, unless `is_sum`
    item_count: int = 1  # rows or tokens: the batch's weight in the mean loss, and the unit of throughput
    loss_sum: Tensor | float | None = None  # to report, summed over the items; by default from the objective
    is_sum: bool = False  # the objectives of a batch's shards sum to the batch's objective


@dataclass(frozen=True)
class Progress:
    """The progress of one stage. The stage's last record has `done == total`."""

    name: str
    done: int
    total: int
    loss: float | None = None  # mean over the epoch so far
    valid: float | None = None  # the latest validation loss
    items_per_second: float | None = None


ProgressCallback = Callable[[Progress], None]


@dataclass(frozen=True)
class EpochMetrics:
    number: int  # one-based
    step: int  # optimizer steps since the start
    loss: float
    validation_loss: float | None
    item_count: int
    seconds: float  # excludes validation

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.number,
            "step": self.step,
            "loss": self.loss,
            "validation_loss": self.validation_loss,
            "item_count": self.item_count,
            "seconds": self.seconds,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(
            number=state["epoch"],
            step=state["step"],
            loss=state["loss"],
            validation_loss=state["validation_loss"],
            item_count=state["item_count"],
            seconds=state["seconds"],
        )


@dataclass
class TrainingHistory:
    epochs: list[EpochMetrics] = field(default_factory=list)
    best: EpochMetrics | None = None  # the epoch with the lowest validation loss
    stop_reason: Literal["finished", "no improvement", "out of time"] = "finished"

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": [epoch.state_dict() for epoch in self.epochs],
            "best_epoch": self.best and self.best.state_dict(),
            "stop_reason": self.stop_reason,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(
            epochs=[EpochMetrics.from_state_dict(epoch) for epoch in state["epochs"]],
            best=state["best_epoch"] and EpochMetrics.from_state_dict(state["best_epoch"]),
            stop_reason=state["stop_reason"],
        )
