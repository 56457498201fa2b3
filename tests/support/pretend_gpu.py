"""A pretend GPU. Tensors hold real values on the CPU, and those with marked storage claim to be on CUDA.

Marks are passed on where torch dispatches each operation, so gradients have them too.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def tensors_in(*values):
    """Sparse ones have no storage to mark. Only a mask's optimiser has them, on the CPU."""
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor) and not x.is_sparse]


class PassMarksOn(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        given = tensors_in(arguments, options)
        result = operation(*arguments, **(options or {}))
        is_backward = torch._C._current_graph_task_id() != -1
        if any(map(on_gpu, given)):
            for tensor in tensors_in(result):
                if is_backward or not any(tensor.untyped_storage() is x.untyped_storage() for x in given):
                    tensor.untyped_storage().on_gpu = True
        return result


class Moved(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, source, target):
        context.places, copy = (target, source), tensor.clone()
        copy.untyped_storage().on_gpu = target
        return copy

    @staticmethod
    def backward(context, gradient):
        return Moved.apply(gradient, *context.places), None, None


class CheckDevices(TorchFunctionMode):
    def __init__(self, has_float64):
        super().__init__()
        self.has_float64 = has_float64  # Apple's MPS has not

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        given = tensors_in(arguments, options)
        here = any(map(on_gpu, given))
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            return (GPU if here else CPU) if function.__self__.__name__ == "device" else not here
        assert not (here and name in ("numpy", "__array__")), "a CUDA tensor is read without .cpu()"
        checked = given
        if name in ("__getitem__", "__setitem__") and on_gpu(arguments[0]):  # CUDA takes indices from the CPU
            checked = [arguments[0], *tensors_in(arguments[2:])]
        is_placed = all(on_gpu(x) or not x.ndim for x in checked)
        assert name == "copy_" or not here or is_placed, f"{name} mixes devices"
        asked = [x for x in (*arguments, options.get("device")) if isinstance(x, torch.device)]
        if is_move := bool(asked or name == "cpu"):
            here = GPU in asked
            arguments = [CPU if isinstance(x, torch.device) else x for x in arguments]
            options |= {"device": CPU} if "device" in options else {}
        result = function(*arguments, **options)
        assert self.has_float64 or not here or getattr(result, "dtype", None) is not torch.float64
        if not isinstance(result, torch.Tensor) or result.is_sparse or on_gpu(result) == here:
            return result
        if given and is_move:
            return Moved.apply(result, not here, here)
        if not any(result.untyped_storage() is x.untyped_storage() for x in given):
            result.untyped_storage().on_gpu = here
        return result


@contextmanager
def pretend_gpu(has_float64=True):
    with CheckDevices(has_float64), PassMarksOn():
        yield
