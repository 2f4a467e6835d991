"""Logging each kernel once, and holding those with matrix instructions to their ops."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

from blake3 import blake3

from opledger.graph import Category
from opledger.graph.table import find_rule
from opledger.recorder.journal import Journal
from opledger.storage.kernels import KERNEL, HiddenMath, Kernel
from opledger.storage.rows import text

_REGION = "inductor.region"


class Kernels:
    """A kernel's op is the one that is running when it is first loaded. Inductor loads its own
    ahead of time, and one that a script launches itself belongs to what it declares."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._seen: set[str] = set()
        self._for_regions: dict[str, Kernel] = {}
        self._undeclared: list[Kernel] = []
        self.missed: set[str] = set()
        """The libraries that may have loaded kernels before the recording began."""
        self.running: dict[CodeType, Callable[[FrameType], str | None]] = {}
        """Functions in which an op runs, each with the way to its name."""

    def loaded(
        self, image: bytes, name: str, loader: str, matrix: bool | None, op: str | None = None
    ) -> None:
        """`op` is the kernel's op if no other is running."""
        kernel = Kernel(blake3(image).hexdigest(), text(name), loader, matrix)
        if kernel.digest in self._seen:
            return
        self._seen.add(kernel.digest)
        self._journal.event(KERNEL, kernel)
        if not matrix:
            return
        op = self._running_op() or op
        if op is None:
            self._undeclared.append(kernel)
        elif op == _REGION:
            self._for_regions[kernel.name] = kernel
        elif (rule := find_rule(op)) is None or rule.category is not Category.TENSOR_MATH:
            self._hidden(kernel, op)

    def region_without_math(self, source: str) -> None:
        """Given the code by which Inductor launches its kernels."""
        for name in [name for name in self._for_regions if f"{name}.run(" in source]:
            self._hidden(self._for_regions.pop(name), _REGION)

    def math_declared(self) -> None:
        self._undeclared.clear()

    def close(self) -> None:
        for loader in sorted(self.missed) if self._journal.ops else ():
            self._journal.event(KERNEL, Kernel("", "", loader, False))
        while self._undeclared:
            self._hidden(self._undeclared.pop(), "")

    def _hidden(self, kernel: Kernel, op: str) -> None:
        self._journal.event(KERNEL, HiddenMath(kernel.digest, kernel.name, text(op)))

    def _running_op(self) -> str | None:
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if name_of := self.running.get(frame.f_code):
                return name_of(frame)
            if frame.f_globals.get("__name__", "").startswith("torch._inductor."):
                return _REGION
            frame = frame.f_back
        return None
