"""The decision rule of a classifier."""

from collections.abc import Sequence

import numpy as np


def select_classes(
    logits: np.ndarray, class_weights: Sequence[float], multi_label: bool, requires_label: bool
) -> np.ndarray:
    """Convert (rows, classes) logits to class indices, or with `multi_label` to an indicator matrix."""
    scores = logits + np.log(class_weights)
    if not multi_label:
        return scores.argmax(axis=1)
    is_top = np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None]
    return (scores > 0) | (is_top & requires_label)
