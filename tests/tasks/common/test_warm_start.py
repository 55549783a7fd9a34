import numpy as np
import pytest
import torch

from gatework.errors import DataError
from gatework.tasks.common.warm_start import (
    ReplaySampler,
    TrainingRecord,
    copy_weights,
    plan_update_evaluation,
)


def plan_rows(record, row_count, groups=None, validation_start=None):
    keys = np.arange(row_count, dtype=np.uint64)
    is_seen = record.find_seen_rows(keys, validation_start)
    return plan_update_evaluation(is_seen, keys, keys % 2, 0, groups, validation_start=validation_start)


def get_held_out_rows(plan):
    return np.concatenate([part for split in plan.splits for part in split[1:]])


@pytest.mark.parametrize("row_count", [140, 1000])
def test_seen_rows_are_trained_on_and_never_held_out(row_count):
    plan = plan_rows(TrainingRecord.make_empty().add_rows(np.arange(100)), row_count)
    assert get_held_out_rows(plan).min() >= 100
    assert all(sorted(np.concatenate(split)) == list(range(row_count)) for split in plan.splits)


def test_a_mostly_seen_group_is_never_held_out():
    plan = plan_rows(TrainingRecord.make_empty().add_rows(np.arange(18)), 100, np.arange(100) // 10)
    assert get_held_out_rows(plan).min() == 20


def test_seen_rows_of_a_validation_file_are_unused():
    record = TrainingRecord.make_empty().add_rows(np.arange(60))
    plan = plan_rows(record, 100, validation_start=50)
    assert sorted(plan.test_rows) == list(range(60, 100))
    assert plan.splits[0].training.tolist() == list(range(50))
    with pytest.raises(DataError, match="trained on the data of `valid`"):
        plan_rows(record, 60, validation_start=50)


def test_without_a_record_only_a_validation_file_is_scored():
    record = TrainingRecord(None).add_rows(np.arange(5))
    assert plan_rows(record, 100).method == "none"
    assert sorted(plan_rows(record, 100, validation_start=50).test_rows) == list(range(50, 100))


def test_copied_weights_compute_the_same_outputs():
    initial, network, x = torch.nn.Linear(2, 2), torch.nn.Linear(3, 4), torch.tensor([1.0, 2.0, 0.0])
    copy_weights(initial, network, {"": np.array([3, 0])})
    torch.testing.assert_close(network(x)[[3, 0]], initial(x[:2]))


def test_an_epoch_has_every_new_or_relabelled_example_and_a_sample_of_the_others():
    keys = np.arange(100, dtype=np.uint64)
    record = TrainingRecord.make_empty().add_rows(keys, keys)
    sampler = ReplaySampler.from_record(record, np.where(keys < 10, keys + 1000, keys), np.arange(100) % 7)
    torch.manual_seed(0)
    epochs = np.array([sampler.sample_rows(np.arange(len(sampler.lengths))) for _ in range(200)])
    assert epochs.shape[1] <= 31 and (epochs[:, :10] == np.arange(10)).all()
    assert set(epochs[:, 10:].ravel()) == set(range(10, 100))
