import copy
import functools
import itertools

import pytest
import torch

from gatework import SettingError
from gatework.training import (
    LossOutput,
    TrainerConfig,
    TrainingError,
    checkpoint_manager,
    clip_global_norm,
    fork_seeded_rng,
    make_linear_warmup_decay,
    make_step_decay,
    resolve_device,
    trainer,
)

train = functools.partial(trainer.train, stage_id="train")


def make_linear_problem(lr=0.1):
    with fork_seeded_rng(0):
        model, x = torch.nn.Linear(3, 1), torch.randn(4, 8, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    return model, [optimizer], lambda epoch: x, lambda batch: (model(batch) - batch[:, :1]).square().mean()


def test_matches_a_plain_loop_with_schedule_and_clipping():
    model, optimizers, batches, loss = make_linear_problem()
    reference, (optimizer,), _, reference_loss = make_linear_problem()
    train(
        model,
        optimizers,
        batches,
        loss,
        TrainerConfig(4, 4, schedule=make_step_decay(0.5, start_epoch=2), max_grad_norm=0.5),
    )

    for lr in [0.1, 0.1, 0.05, 0.025]:
        optimizer.param_groups[0]["lr"] = lr
        for batch in batches(0):
            optimizer.zero_grad()
            reference_loss(batch).backward()
            torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert optimizers[0].param_groups[0]["lr"] == 0.1
    assert not model.training


def test_sparse_gradients_are_clipped_as_dense_ones_are():
    with fork_seeded_rng(0):
        dense, sparse = torch.nn.Embedding(5, 3), torch.nn.Embedding(5, 3, sparse=True)
    sparse.load_state_dict(dense.state_dict())
    for table in (dense, sparse):
        table(torch.tensor([1, 1, 4, 1])).square().sum().backward()
    expected = torch.nn.utils.clip_grad_norm_(dense.parameters(), 0.1)
    assert clip_global_norm(sparse.parameters(), 0.1).item() == pytest.approx(expected.item())
    torch.testing.assert_close(sparse.weight.grad.to_dense(), dense.weight.grad)


def test_stops_early_and_keeps_the_best_weights():
    model, *rest = make_linear_problem()
    validation_losses, weights, records = iter([3.0, 1.0, 2.0, 1.5, 0.0]), [], []

    def validate():
        weights.append(copy.deepcopy(model.state_dict()))
        return next(validation_losses)

    config = TrainerConfig(9, 4, early_stopping_patience=2, restore_best_weights=True)
    history = train(model, *rest, config, validate=validate, progress_callback=records.append)
    assert (history.stop_reason, len(history.epochs), history.best.number) == ("no improvement", 4, 2)
    torch.testing.assert_close(model.state_dict(), weights[1], rtol=0, atol=0)
    assert [record.done == record.total for record in records].count(True) == 1
    assert records[-1].done == records[-1].total == 16


def test_the_mean_loss_weighs_batches_by_their_items():
    model, optimizers, batches, loss = make_linear_problem()
    counts_and_sums = iter([(1, 1.0), (1, 1.0), (1, 1.0), (7, 77.0)])
    history = train(
        model,
        optimizers,
        batches,
        lambda batch: LossOutput(loss(batch), *next(counts_and_sums)),
        TrainerConfig(1, 4),
    )
    assert (history.epochs[0].loss, history.epochs[0].item_count) == (8.0, 10)


def test_deferred_readback_gives_the_same_history_and_names_the_diverged_step(monkeypatch):
    config, initialize = TrainerConfig(2, 4, max_grad_norm=0.5), trainer.Trainer.__post_init__
    expected = train(*make_linear_problem(), config)

    def defer_readback(self):
        initialize(self)
        self.defers_readback = True

    monkeypatch.setattr(trainer.Trainer, "__post_init__", defer_readback)
    actual = train(*make_linear_problem(), config)
    assert [(e.loss, e.item_count) for e in actual.epochs] == [
        (e.loss, e.item_count) for e in expected.epochs
    ]
    model, optimizers, batches, loss = make_linear_problem()
    batches(0)[1] = torch.nan
    with pytest.raises(TrainingError, match="loss of training became nan at step 2"):
        train(model, optimizers, batches, loss, config)


def test_a_time_budget_ends_the_run_with_the_rate_decayed(monkeypatch):
    monkeypatch.setattr(checkpoint_manager, "perf_counter", itertools.count().__next__)
    model, optimizers, batches, loss = make_linear_problem()
    lrs, records = [], []

    def record_lr(batch):
        lrs.append(optimizers[0].param_groups[0]["lr"])
        return loss(batch)

    history = train(
        model,
        optimizers,
        batches,
        record_lr,
        TrainerConfig(1000, 4, make_linear_warmup_decay(1000), max_time=200),
        progress_callback=records.append,
    )
    assert history.stop_reason == "out of time"
    assert 0.9 < records[-2].done / records[-2].total < 1
    assert lrs[-1] < 0.1 * max(lrs)


def test_a_diverging_loss_stops_with_the_cause():
    with pytest.raises(TrainingError, match=r"loss of toy became (inf|nan) .* learning rate of 1e\+06"):
        train(*make_linear_problem(lr=1e6), TrainerConfig(9, 4), name="toy")


def test_seeding_is_reproducible_and_preserves_the_global_rng():
    before = torch.get_rng_state()
    with fork_seeded_rng(3):
        first = torch.rand(2)
    with fork_seeded_rng(3):
        assert torch.equal(torch.rand(2), first)
    assert torch.equal(torch.get_rng_state(), before)


def test_invalid_settings_are_named():
    with pytest.raises(SettingError, match="'tpu'"):
        resolve_device("tpu")
    with pytest.raises(SettingError, match="epochs"):
        TrainerConfig(0, 1)
    with pytest.raises(SettingError, match="-1"), fork_seeded_rng(-1):
        pass
