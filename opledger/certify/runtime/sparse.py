"""A block-sparse matrix: rows and columns come in groups of any size, and an absent block is zero.

A vector is a matrix with the axis `ANY`, along which it broadcasts.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from typing import NamedTuple, TypeAlias

from opledger.certify.runtime import blocks, products
from opledger.certify.runtime.blocks import ZERO, Block, Constant, block_of, values
from opledger.certify.runtime.lazy import Lazy, expanded, pointwise, transposed

Axis: TypeAlias = Mapping[int, int]
"""The size of each group, by its key."""
Key: TypeAlias = tuple[int, int]

ALL = -1
ANY: Axis = {ALL: 1}


class Sparse(NamedTuple):
    rows: Axis
    columns: Axis
    blocks: Mapping[Key, Block]

    def at(self, row: int, column: int = ALL) -> Block:
        key = ALL if self.rows is ANY else row, ALL if self.columns is ANY else column
        return self.blocks.get(key, ZERO)

    def array(self, row: int, column: int = ALL) -> Lazy:
        """One block, written out."""
        return expanded(values(self.at(row, column)), self.rows[row], self.columns[column])

    def as_row(self) -> "Sparse":
        """A column, transposed."""
        turned = {(ALL, r): block_of(transposed(values(b))) for (r, _), b in self.blocks.items()}
        return Sparse(ANY, self.rows, turned)

    def spread(self, rows: Axis, columns: Axis) -> "Sparse":
        """With these axes, where it has `ANY`."""
        return elementwise("add", self, Sparse(rows, columns, {}))


def scalar(number: float) -> Sparse:
    return Sparse(ANY, ANY, {(ALL, ALL): Constant(float(number))} if number else {})


def elementwise(op: str, *operands: Sparse) -> Sparse:
    rows = next((each.rows for each in operands if each.rows is not ANY), ANY)
    columns = next((each.columns for each in operands if each.columns is not ANY), ANY)
    full = [
        x for x in operands if (x.rows is ANY, x.columns is ANY) == (rows is ANY, columns is ANY)
    ]
    keys: Iterable[Key] = product(rows, columns)
    if op == "multiply" and full:
        keys = full[0].blocks
    elif _keeps_zero(op, operands, full):
        keys = dict.fromkeys(key for each in full for key in each.blocks)
    made = {key: blocks.elementwise(op, *(each.at(*key) for each in operands)) for key in keys}
    return Sparse(rows, columns, {key: block for key, block in made.items() if block != ZERO})


def _keeps_zero(op: str, operands: Iterable[Sparse], full: list[Sparse]) -> bool:
    """Whether the result is zero wherever the operands of full size all are."""
    numbers = []
    for each in operands:
        if any(each is other for other in full):
            numbers.append(0.0)
        elif each.rows is each.columns is ANY and isinstance(block := each.at(ALL), Constant):
            numbers.append(block.data)
        else:
            return False
    return pointwise(op, *numbers) == 0


def matmul(a: Sparse, b: Sparse) -> Sparse:
    if b.rows is ANY:
        b = b.spread(a.columns, b.columns)
    by_row = defaultdict(list)
    for (row, column), block in b.blocks.items():
        by_row[row].append((column, block))
    made: dict[Key, Block] = {}
    for (row, inner), left in a.blocks.items():
        for column, right in by_row[inner]:
            part = products.matmul(left, right, a.columns[inner])
            made[row, column] = blocks.elementwise("add", made.get((row, column), ZERO), part)
    return Sparse(a.rows, b.columns, {key: block for key, block in made.items() if block != ZERO})
