import pytest
import torch

from gatework.tasks.common.layers import apply_dropout, apply_variational_dropout


@pytest.mark.parametrize("time_axis", [0, 1])
def test_variational_dropout_shares_its_mask_across_steps(time_axis):
    torch.manual_seed(0)
    x = torch.ones(5, 5, 16)
    output = apply_variational_dropout(x, 0.5, True, time_axis)
    assert output.unique().tolist() == [0, 2]
    assert not output.diff(dim=time_axis).any() and output.diff(dim=1 - time_axis).any()
    assert apply_variational_dropout(x, 0.5, False, time_axis) is x


def test_dropout_has_the_rate_and_the_scale_of_torch():
    torch.manual_seed(0)
    x = torch.ones(301, 333, requires_grad=True)
    y = apply_dropout(x, 0.25, True)
    y.sum().backward()
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    # Each of the four 16-bit parts of a random number is uniform.
    assert (y.flatten()[1:].view(-1, 4) == 0).float().mean(0).tolist() == pytest.approx([0.25] * 4, abs=0.01)
    torch.testing.assert_close(x.grad, y)
    assert torch.equal(apply_dropout(x, 0.25, False), x)
