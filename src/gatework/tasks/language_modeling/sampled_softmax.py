"""An importance-sampled softmax loss for training.

Each step includes the batch's targets, and every other token with a probability that increases with its
frequency. Weighting by the inverse probability makes the estimate of the partition function unbiased.
"""

import numpy as np
import scipy
import torch
from torch import Tensor

import gatework.nn
from gatework.tasks.language_modeling.network import LanguageModelNetwork
from gatework.training import copy_to_device


class SampledSoftmaxLoss:
    def __init__(self, network: LanguageModelNetwork, token_counts: np.ndarray) -> None:
        self.network, self.inclusion_probabilities = network, None
        if (size := network.hyperparameters.softmax_sample_size) < len(token_counts):
            weights = np.sqrt(token_counts + 1.0)
            scale = scipy.optimize.brentq(lambda scale: np.minimum(scale * weights, 1).sum() - size, 0, 1)
            self.inclusion_probabilities = network.bias.new_tensor(
                np.minimum(scale * weights, 1), device="cpu"
            )

    def __call__(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of `targets`."""
        network, targets = self.network, targets.long()
        if self.inclusion_probabilities is None:
            return network.compute_losses(hidden, targets).mean()
        # Sampling on the host keeps the sample's size, which is a tensor shape, from waiting for a GPU.
        probabilities = self.inclusion_probabilities.index_fill(0, targets.flatten(), 1)
        is_sampled = torch.rand_like(probabilities) < probabilities
        sampled_ids, sample_indices = is_sampled.nonzero()[:, 0], is_sampled.cumsum(0) - 1
        sampled_ids, log_probabilities, targets = (
            copy_to_device(tensor, hidden.device)
            for tensor in (sampled_ids, probabilities[sampled_ids].log(), sample_indices[targets])
        )
        weight = network.output_weight.index_select(0, sampled_ids)
        bias = network.bias.index_select(0, sampled_ids) - log_probabilities
        return gatework.nn.linear_cross_entropy(hidden, weight, targets, linear_bias=bias)
