"""Samples of matrix products."""

from random import Random

from torch import Tensor

from opledger.recorder.pytorch.spot.cut import (
    LONGEST,
    Cut,
    Named,
    Plan,
    declared_precision,
    side,
    spaced,
)


def _product(left: str, right: str, added: str | None = None) -> Plan:
    def cut(named: Named, result: Tensor, random: Random) -> Cut:
        a, b, beta = named[left], named[right], named.get("beta", 1)
        precision = declared_precision(a, result, "matmul")
        # With a beta of 0, even values that are not numbers are ignored.
        pair = [result, *([named[added].expand(result.shape)] if added and beta else [])]
        if b.dim() == 1:
            b, pair = b[:, None], [each[..., None] for each in pair]
        if a.dim() == 1:
            a, pair = a[None], [each[None] for each in pair]
        if a.dim() == 3:
            at = random.randrange(len(a))
            a, b, pair = a[at], b[at], [each[at] for each in pair]
        rows, columns = (spaced(random, size, side(len(b))) for size in pair[0].shape)
        entries, *bias = (each[rows, columns] for each in pair)
        operands = (a[rows], b[:, columns], *(bias or [None]), named.get("alpha", 1), beta)
        return Cut("product", precision, operands, entries)

    return Plan(cut, lambda named: named[left].shape[-1] <= LONGEST)


PLANS = {
    "aten.mm": _product("self", "mat2"),
    "aten.bmm": _product("self", "mat2"),
    "aten._int_mm": _product("self", "mat2"),
    "aten.mv": _product("self", "vec"),
    "aten.dot": _product("self", "tensor"),
    "aten.addmm": _product("mat1", "mat2", "self"),
    "aten.addmv": _product("mat", "vec", "self"),
    "aten.baddbmm": _product("batch1", "batch2", "self"),
}
