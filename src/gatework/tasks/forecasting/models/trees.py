"""Boosted regression trees as plain arrays, so that saving needs no pickle and predicting no scikit-learn."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from gatework._numba import compile_kernel
from gatework.errors import DataError

_BLOCK_SIZE = 64


class TreeEnsemble(NamedTuple):
    """The nodes of all trees, concatenated. A child follows its parent."""

    roots: np.ndarray  # (trees,)
    features: np.ndarray  # (nodes,) -1 at a leaf
    children: np.ndarray  # (nodes, 2) the first is for a feature at or below the threshold
    values: np.ndarray  # (nodes,) the threshold, or a leaf's output

    @classmethod
    def from_sklearn(cls, estimator: Any) -> Self:
        """Convert a `HistGradientBoostingRegressor` that has no categorical or missing features."""
        trees = [predictors[0].nodes for predictors in estimator._predictors]
        sizes = np.array(list(map(len, trees)))
        nodes, roots = np.concatenate(trees), np.cumsum(sizes) - sizes
        is_leaf, offsets = nodes["is_leaf"] > 0, np.repeat(roots, sizes)
        outputs = nodes["value"] + (offsets == 0) * estimator._baseline_prediction.item()
        children = np.column_stack([nodes["left"], nodes["right"]]) + offsets[:, None]
        features = np.where(is_leaf, -1, nodes["feature_idx"]).astype(np.int32)
        return cls(
            roots, features, children.astype(np.int32), np.where(is_leaf, outputs, nodes["num_threshold"])
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(*(arrays[key] for key in ("roots", "features", "children", "values")))

    def get_arrays(self) -> dict[str, np.ndarray]:
        return {
            "roots": self.roots,
            "features": self.features,
            "children": self.children,
            "values": self.values,
        }

    def truncate(self, tree_count: int) -> Self:
        end = np.append(self.roots, len(self.values))[min(tree_count, len(self.roots))]
        return type(self)(
            self.roots[:tree_count], self.features[:end], self.children[:end], self.values[:end]
        )

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the sum of the trees' outputs for each row of `features`, before any link function."""
        # The kernel does not check its indices, and the arrays can come from a file.
        parents, node_count = np.flatnonzero(self.features >= 0), len(self.values)
        if (
            self.children.shape != (node_count, 2)
            or self.features.shape != (node_count,)
            or self.features.max() >= features.shape[1]
            or ((self.roots < 0) | (self.roots >= node_count)).any()
            or ((self.children[parents] <= parents[:, None]) | (self.children[parents] >= node_count)).any()
        ):
            raise DataError("The saved trees of the boosting model are inconsistent. Train the run again.")
        totals, scratch = np.zeros(len(features)), np.zeros((2, _BLOCK_SIZE), np.uint32)
        _accumulate_outputs(np.ascontiguousarray(features, np.float32), *self, *scratch, totals)
        return totals


@compile_kernel("the regression trees")
def _accumulate_outputs(
    rows: np.ndarray,
    roots: np.ndarray,
    features: np.ndarray,
    children: np.ndarray,
    values: np.ndarray,
    nodes: np.ndarray,
    pending: np.ndarray,
    totals: np.ndarray,
) -> None:
    # The rows of a block descend a tree together, without branches, so that their memory loads overlap.
    for start in range(0, len(rows), _BLOCK_SIZE):
        count = min(_BLOCK_SIZE, len(rows) - start)
        for root in roots:
            for offset in range(count):
                nodes[offset], pending[offset] = root, offset
            pending_count = count if features[root] >= 0 else 0
            while pending_count:
                kept_count = 0
                for position in range(pending_count):
                    offset = pending[position]
                    node = nodes[offset]
                    node = children[node, int(rows[start + offset, features[node]] > values[node])]
                    nodes[offset], pending[kept_count] = node, offset
                    kept_count += features[node] >= 0
                pending_count = kept_count
            for offset in range(count):
                totals[start + offset] += values[nodes[offset]]
