"""How the executor reaches a recorder, which lives in a higher part. Imports no NumPy."""

from collections.abc import Sequence
from typing import Any, Protocol

from opledger.graph.form import Form, TensorSpec


class Recorder(Protocol):
    """Is told of every node once it has run, in the graph's order, whether or not it was fused.

    The recorder chooses the numbers by which it knows blocks.
    """

    def enter(self, array: Any, spec: TensorSpec) -> int:
        """The block of an input. A weight enters once, and any other input on each run."""
        ...

    def op(self, form: Form, inputs: Sequence[int]) -> int:
        """Log an op, and return the block of its one result."""
        ...

    def leave(self, array: Any, block: int) -> None:
        """An output goes to the caller, who may pass it to a later run."""
        ...


active: Recorder | None = None
"""The one that an executor which was given none uses, looked up on each run."""
