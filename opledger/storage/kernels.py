"""The rows of compiled kernels."""

from typing import TypeAlias

from msgspec import Struct

KERNEL = "opledger.kernel"
"""The op of all these rows."""


class Kernel(Struct, frozen=True, tag="kernel"):
    """Code that was loaded. With no `digest`, it stands for any that came before the recording."""

    digest: str
    name: str
    loader: str
    matrix: bool | None
    """Whether it has a GPU's matrix instructions, or None if it has no PTX that would tell."""


class HiddenMath(Struct, frozen=True, tag="hidden-math"):
    """A kernel with matrix instructions belongs to an op, or to none, that has no `tensor_math`."""

    digest: str
    name: str
    op: str


KernelDetail: TypeAlias = Kernel | HiddenMath
