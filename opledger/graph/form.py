"""What an op looks like without its values: the vocabulary that FLOP formulas are written in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from math import prod
from typing import TypeAlias


class Category(StrEnum):
    TENSOR_MATH = "tensor_math"
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    MOVEMENT = "movement"
    COMMUNICATION = "communication"
    OPAQUE = "opaque"


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor's dtype, such as `float32`, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        """Its size in memory. A dtype's name holds its bits, and one without any takes a byte."""
        bits = re.search(r"\d{1,3}", self.dtype)
        return -(-self.elements * (int(bits[0]) if bits else 8) // 8)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


Argument: TypeAlias = "TensorSpec | bool | int | str | tuple[Argument, ...] | None"


@dataclass(frozen=True, slots=True)
class Form:
    """An op's kind, shapes, dtypes and those parameters that affect shape, FLOPs or dataflow.

    `op` is a namespace and a name without an overload, such as `aten.addmm_`. `args` holds, under
    their schema names and in schema order, the tensors that the op was given and the parameters
    named in `PARAMETERS`; an argument that is None is left out, and so is an `out=` tensor.
    `results` holds the tensors that the op returned, in order, or those it wrote if it returned
    none.
    """

    op: str
    args: Mapping[str, Argument]
    results: tuple[TensorSpec, ...]

    @property
    def dtype(self) -> str:
        """That of the largest tensor that the op was given, or else of its largest result."""
        tensors = [arg for arg in self.args.values() if isinstance(arg, TensorSpec)] or self.results
        return max(tensors, key=lambda spec: spec.elements).dtype if tensors else ""


@dataclass(frozen=True, slots=True)
class Count:
    category: Category
    flops: int


def is_floating(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))
