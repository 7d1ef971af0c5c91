"""Linear layers in oneDNN's own weight layout, which a CPU multiplies by much faster."""

import ctypes
import mmap
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

# Projections that are called in this order on one input, and so can be one multiplication.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class _Product:
    """x times the stacked weights of one or more linear layers."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        self.widths = [linear.out_features for linear in linears]
        weight = torch.cat([linear.weight for linear in linears]) if linears[1:] else linears[0].weight
        self.weight: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)
        self._bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
        self._multiply = torch.ops.mkldnn._linear_pointwise.default
        self._input: Tensor | None = None
        self._parts: Sequence[Tensor] = ()

    def whole(self, x: Tensor) -> Tensor:
        # oneDNN compiles and keeps a kernel for each row count, so large counts are rounded up.
        rows = x.shape[-2] if x.ndim > 1 else 1
        extra = 0 if rows <= 32 else -rows % (8 if rows <= 128 else 32)
        output: Tensor = self._multiply(
            pad(x, (0, 0, 0, extra)) if extra else x, self.weight, self._bias, "none", [], ""
        )
        return output[..., :rows, :] if extra else output

    def part(self, x: Tensor, index: int) -> Tensor:
        if x is not self._input:
            self._input, self._parts = x, self.whole(x).split_with_sizes(self.widths, dim=-1)
        part = self._parts[index]
        if index == len(self.widths) - 1:
            self._input, self._parts = None, ()
        return part


class PackedLinear(nn.Module):
    def __init__(self, product: _Product, index: int) -> None:
        super().__init__()
        self.weight = product.weight  # models look at its dtype
        self._product = product
        self._index = index if len(product.widths) > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        return self._product.whole(x) if self._index is None else self._product.part(x, self._index)


def can_prepack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if torch.cpu.get_capabilities().get("architecture") != "x86_64":
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def prepack(model: nn.Module) -> None:
    users = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))
    for parent in [module for module in model.modules() if type(module) is not nn.Linear]:
        for names in _groups(parent):
            linears: list[Any] = [getattr(parent, name) for name in names]
            product = _Product(linears)
            for index, (name, linear) in enumerate(zip(names, linears, strict=True)):
                setattr(parent, name, PackedLinear(product, index))
                if users[linear.weight.data_ptr()] == 1:
                    _discard(linear.weight)


def _groups(parent: nn.Module) -> list[Sequence[str]]:
    linears = {name: child for name, child in parent.named_children() if type(child) is nn.Linear}
    fused = [
        names
        for names in _SIBLINGS
        if all(name in linears for name in names)
        and len({(linears[name].in_features, linears[name].bias is None) for name in names}) == 1
    ]
    return [*fused, *([name] for name in linears if not any(name in names for names in fused))]


def _discard(weight: Tensor) -> None:
    """Gives a dead weight's pages back. They lie in one mapping of the checkpoint, which outlives it."""
    if sys.platform == "linux" and weight.is_contiguous():
        start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if end > start:
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
            )
