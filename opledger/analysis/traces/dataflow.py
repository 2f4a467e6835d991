"""Which row last wrote the memory that a row reads.

A trace names memory by its address, which is used again once it is freed. So a new result takes
over all of its storage, and memory from before the trace has no writer.
"""

from collections.abc import Sequence
from typing import Any

from opledger.analysis.traces.operands import Tensor, value_of
from opledger.recorder.pieces import MAX_PIECES, Pieces

Values = tuple[list[Any], list[Any]]
"""A node's inputs and its outputs."""


class Dataflow:
    def __init__(self) -> None:
        self._storages: dict[int, int | Pieces] = {}

    def read(self, tensors: Sequence[Tensor], values: Values) -> list[int]:
        blocks: list[int] = []
        for tensor in tensors:
            own, storage, offset, _, width, _ = value_of(tensor, values)
            state = self._storages.get(storage or own)
            if isinstance(state, Pieces):
                blocks += filter(None, state.read(offset * width, (offset + tensor.span) * width))
            elif state:
                blocks.append(state)
        return blocks

    def write(self, tensors: Sequence[Tensor], values: Values, base: int) -> None:
        for block, tensor in enumerate(tensors, base + 1):
            own, storage, offset, _, width, _ = value_of(tensor, values)
            state = self._storages.get(key := storage or own, 0)
            if not storage or (isinstance(state, Pieces) and len(state.blocks) > MAX_PIECES):
                self._storages[key] = block
            elif tensor.span:
                if not isinstance(state, Pieces):
                    state = self._storages[key] = Pieces(state)
                state.write(offset * width, (offset + tensor.span) * width, block)

    def produce(self, tensors: Sequence[Tensor], values: Values, base: int | None) -> None:
        """With no `base`, the memory is new and nothing has written it."""
        for number, tensor in enumerate(tensors, 1):
            if tensor.span:
                own, storage, *_ = value_of(tensor, values)
                self._storages[storage or own] = 0 if base is None else base + number
