"""Samples of fused attention and of its gradients, from one head."""

import math
from random import Random
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from opledger.graph.spot import Precision
from opledger.recorder.pytorch.spot.cut import (
    LONGEST,
    Cut,
    Named,
    Plan,
    declared_precision,
    precision_of,
    spaced,
)
from opledger.recorder.pytorch.tensors import dtype_name

_QUERY_BLOCK = 32
"""The fewest positions that a kernel takes between two roundings of a gradient."""
_ALL = slice(None)


class _Head:
    """One head of the keys, and the heads of the queries that share it."""

    def __init__(self, named: Named, random: Random) -> None:
        self._named = named
        query, key = named["query"], named["key"]
        self.item, self.head = random.randrange(len(query)), random.randrange(key.shape[1])
        share = query.shape[1] // key.shape[1]
        self.heads = slice(self.head * share, (self.head + 1) * share)
        self.key, self.value = (named[name][self.item, self.head] for name in ("key", "value"))
        self.factor = query.shape[-1] ** -0.5 if named["scale"] is None else named["scale"]

    def queries(self, tensor: Tensor, rows: slice) -> Tensor:
        return tensor[self.item, self.heads, rows].flatten(0, 1)

    def mask(self, rows: slice, columns: slice) -> Tensor:
        named, query = self._named, self._named["query"]
        given = named.get("attn_mask", named.get("attn_bias"))
        shape = (*query.shape[:3], len(self.key))
        mask: Tensor = (query.new_zeros(()) if given is None else given).expand(shape)[..., columns]
        mask = mask[self.item, self.heads, rows]
        if named["is_causal"]:
            at, seen = (torch.arange(size, device=query.device) for size in shape[2:])
            mask = mask.where(seen[columns] <= at[rows, None], -math.inf)
        return mask.flatten(0, 1)


def _precision(result: Tensor, stages: int = 1) -> Precision:
    """GPU kernels may scale an operand in its own format, and make float32 of three TF32 parts."""
    if not result.is_cuda:
        return declared_precision(result, result, "matmul", stages)
    operands = {"float32": "tf32x3"}.get(name := dtype_name(result.dtype), name)
    return replace(precision_of(result, stages), operands=operands)


def _forward(named: Named, results: tuple[Any, ...], random: Random) -> Cut:
    head, query, output = _Head(named, random), named["query"], results[0]
    rows, columns = spaced(random, query.shape[2]), spaced(random, output.shape[3])
    value, mask = head.value[:, columns], head.mask(rows, _ALL)
    operands = (head.queries(query, rows), head.key, value, mask, head.factor)
    return Cut("attention", _precision(output), operands, head.queries(output, rows)[:, columns])


def _backward(named: Named, results: tuple[Any, ...], random: Random) -> Cut:
    head, query = _Head(named, random), named["query"]
    of, result = random.choice(list(zip(("query", "key", "value"), results, strict=False)))
    if of == "query":
        rows, columns, terms = spaced(random, query.shape[2]), _ALL, len(head.key)
        entries = head.queries(result, rows)
    else:
        rows, columns = _ALL, spaced(random, len(head.key))
        entries, terms = result[head.item, head.head, columns], query[0, head.heads, :, 0].numel()
    logsumexp = named["logsumexp"].flatten(2)[..., : query.shape[2]]  # Some kernels pad it.
    grad = named.get("grad_out", named.get("grad_out_"))
    operands = (
        of,
        head.queries(query, rows),
        head.key[columns],
        head.value[columns],
        head.mask(rows, columns),
        head.factor,
        *(head.queries(each, rows) for each in (grad, named["out"], logsumexp)),
    )
    return Cut(
        "attention_gradient", _precision(result, 1 + terms // _QUERY_BLOCK), operands, entries
    )


def _fits(named: Named) -> bool:
    query, key = named["query"], named["key"]
    # GPU kernels differ in the corner at which a causal mask that is not square begins.
    is_ambiguous = named["is_causal"] and query.is_cuda and query.shape[2] != key.shape[2]
    longest = max(query.numel() // (len(query) * key.shape[1]), key.shape[2:].numel())
    return not (named["dropout_p"] or is_ambiguous or len(key) != len(query) or longest > LONGEST)


PLANS = {
    f"aten._scaled_dot_product_{kernel}{suffix}": Plan(cut, _fits)
    for kernel in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
    for suffix, cut in (("", _forward), ("_backward", _backward))
}
