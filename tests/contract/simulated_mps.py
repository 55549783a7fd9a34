"""An mps device simulated on the CPU, with the restrictions of the real one that our code can violate."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

MPS = torch.device("mps")
_DEVICE_PROPERTIES = {Tensor.device: MPS, Tensor.is_cpu: False, Tensor.is_mps: True}
# Their second result, the batch sizes or lengths, is on the CPU.
_PACKING_FUNCTIONS = {"_pack_padded_sequence", "_pad_packed_sequence"}
_CROSS_DEVICE_FUNCTIONS = {
    "copy_",
    "__getitem__",
    "__setitem__",
    "_has_compatible_shallow_copy_type",
    "__set__",
}


def is_on_device(value):
    return isinstance(value, Tensor) and vars(value).get("is_simulated", False)


class SimulatedMpsMode(TorchFunctionMode):
    """Marks the tensors that would be on the device, and checks every operation on them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__" and is_on_device(args[0]) and function.__self__ in _DEVICE_PROPERTIES:
            return _DEVICE_PROPERTIES[function.__self__]
        if name == "_parse_to":
            return function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_device_result = any(map(is_on_device, tensors))
        if name in ("to", "cpu"):
            return self.move_tensor(args[0], *(["cpu"] if name == "cpu" else args[1:]), **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            is_device_result, kwargs["device"] = torch.device(kwargs["device"]).type == "mps", "cpu"
        elif name == "__set__" and function.__self__ is vars(torch._C.TensorBase)["data"]:
            args[0].is_simulated = is_on_device(args[1])
        elif name in _CROSS_DEVICE_FUNCTIONS:
            is_device_result = is_on_device(args[0])
        elif is_device_result:
            assert name not in ("numpy", "__array__"), "An mps tensor cannot be converted to NumPy"
            assert not (name == "addmm_" and args[1].is_sparse), "mps has no sparse addmm_"
        result = function(*args, **kwargs)
        if is_device_result:
            self.mark_tensors(result[0] if name in _PACKING_FUNCTIONS else result, name)
        return result

    def move_tensor(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        is_device_result = is_on_device(tensor) if device is None else device.type == "mps"
        if args and isinstance(args[0], Tensor):
            is_device_result = is_on_device(args[0])
        result = tensor.to(dtype or tensor.dtype, copy=copy or is_device_result != is_on_device(tensor))
        return self.mark_tensors(result, "to") if is_device_result else result

    def mark_tensors(self, result, function_name):
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                assert leaf.dtype != torch.float64, f"mps has no float64, which {function_name} returns"
                leaf.is_simulated = True
        return result


@contextmanager
def simulate_mps(mode_class=SimulatedMpsMode):
    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls, "cpu")

    with (
        patch("torch.backends.mps.is_available", lambda: True),
        patch("torch.Generator", Generator),
        patch("torch.mps.get_rng_state", lambda device: torch.get_rng_state()),
        patch("torch.mps.set_rng_state", lambda state, device: None),
        patch("torch.nn.utils.clip_grad._device_has_foreach_support", lambda device: False),
        patch("torch.nn.utils.clip_grad._has_foreach_support", lambda tensors, device: False),
        mode_class() as mode,
    ):
        yield mode
