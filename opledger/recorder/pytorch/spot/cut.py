"""What the ways to cut a sample have in common."""

from collections.abc import Callable, Mapping
from random import Random
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from opledger.graph.spot import Precision
from opledger.recorder.pytorch.tensors import dtype_name

SIDE = 8
"""Rows and columns of a product's result that a sample holds."""
LONGEST = 1 << 22
"""Terms in a sum that can be sampled."""
_TERMS = 1 << 19
_SPLITS = 16
"""Partial sums that cuBLAS and cuDNN may store in half precision."""
_LOWER = {"bf16": "bfloat16", "tf32": "tf32"}
"""The coarsest first."""


class Cut(NamedTuple):
    """A sample, with its arrays still tensors on the device."""

    kind: str
    precision: Precision
    operands: tuple[Any, ...]
    result: Tensor


Named: TypeAlias = Mapping[str, Any]
Cutter: TypeAlias = Callable[[Named, Any, Random], Cut]
"""Takes an op's arguments by name, and what it returned."""


class Plan(NamedTuple):
    cut: Cutter
    fits: Callable[[Named], bool] = lambda named: True
    """Given an op's arguments. It may depend only on their form, and on dropout being on."""


def spaced(random: Random, size: int, most: int = SIDE, start: int = 0) -> slice:
    """Evenly spaced places, so that each has the same chance and no large part is left out."""
    step = -(-size // most)
    return slice(start + random.randrange(step), start + size, step)


def side(terms: int) -> int:
    """Fewer entries where each is a very long sum."""
    return max(1, min(SIDE, _TERMS // max(terms, 1)))


def precision_of(result: Tensor, stages: int = 1) -> Precision:
    name = dtype_name(result.dtype)
    return Precision(name, name if name in ("float64", "int32") else "float32", None, stages)


def declared_precision(operand: Tensor, result: Tensor, op: str, stages: int = 1) -> Precision:
    """What PyTorch's settings allow a `matmul` or a `conv` at this moment."""
    plain = precision_of(result, stages)
    sums, operands = plain.sums, None
    if operand.dtype is torch.float32:
        backend = "cuda" if operand.is_cuda else "mkldnn"
        # A convolution that the library does not take is run as a matrix product.
        allowed = {torch._C._get_fp32_precision_getter(backend, each) for each in (op, "matmul")}
        operands = next((name for key, name in _LOWER.items() if key in allowed), None)
    elif operand.is_cuda and operand.dtype in (torch.float16, torch.bfloat16):
        stages = max(stages, _SPLITS)
        if operand.dtype is torch.float16:
            sums = "float16" if torch.backends.cuda.matmul.allow_fp16_accumulation else sums
            operands = "float16" if op == "conv" else None  # Winograd's transforms are stored.
    return Precision(plain.result, sums, operands, stages)
