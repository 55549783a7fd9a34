import numpy as np
import torch

from gatework.preprocessing.hash_table import HashVocabulary
from gatework.preprocessing.ragged import Ragged
from gatework.tasks.common.embedding import FeatureBags, FeatureVocabulary, RowAdagrad, WordEmbedding
from gatework.tasks.common.hyperparameters import Hyperparameters


def test_sparse_update_matches_dense_adagrad():
    hyperparameters = Hyperparameters(
        hidden=1,
        layers=1,
        ensemble_size=1,
        input_size=4,
        dropout=0,
        epochs=1,
        batch_size=1,
        learning_rate=0,
        weight_decay=0,
    )
    embedding = WordEmbedding(
        FeatureVocabulary(HashVocabulary(np.arange(5, dtype=np.uint64)), None), hyperparameters
    )
    bags = FeatureBags(
        Ragged.from_lengths(np.array([0, 1, 1, 2, 4]), [2, 2, 1]), np.float32([1, 2, 3, 4, 5]), None
    )
    bag_matrix = torch.tensor([[1.0, 2, 0, 0, 0], [0, 3, 4, 0, 0]])
    optimizer, expected, accumulators = (
        RowAdagrad(embedding, 0.1),
        embedding.table.clone(),
        torch.full((5,), 1e-12),
    )
    for upstream in torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(0)):
        (vectors,) = embedding(bags, np.array([0, 1]))
        torch.testing.assert_close(vectors, bag_matrix @ expected)
        vectors.backward(upstream)
        optimizer.step()
        accumulators += bag_matrix.T.square() @ upstream.square().mean(1)
        expected -= 0.1 * (bag_matrix.T @ upstream) / accumulators.sqrt()[:, None]
    torch.testing.assert_close(embedding.table, expected)
