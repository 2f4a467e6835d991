"""Deciding, once for each op, how to run it and log it."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator, OpOverload

from opledger.recorder.patches import require
from opledger.recorder.pytorch.collectives import Collectives, is_collective
from opledger.recorder.pytorch.higher_order import higher_order
from opledger.recorder.pytorch.ops import Handler, Target, logged, zipped
from opledger.recorder.pytorch.roles import Kind, Roles, kind_of, roles_of
from opledger.recorder.pytorch.shortcut import shortcut
from opledger.recorder.pytorch.tensors import parts, tensors_in

_set_excluded = require(torch._C, "_dispatch_tls_set_dispatch_key_excluded")
_LAZY_VALUES = (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)


class Handlers(dict[Any, Handler]):
    """`within(function, ...)` must call a function so that its ops come back to these handlers."""

    def __init__(self, target: Target, within: Callable[..., Any]) -> None:
        self.target = target
        self._within = within
        self.collectives = Collectives(target)

    def __missing__(self, func: OpOverload | HigherOrderOperator) -> Handler:
        if isinstance(func, HigherOrderOperator):
            handler = higher_order(func, self.target, self._within)
        else:
            handler = self._plan(func)
        self[func] = handler
        return handler

    def _plan(self, func: OpOverload) -> Handler:
        kind, roles, op = kind_of(func), roles_of(func), func._op
        if roles.op == "aten.lift_fresh":
            return self._arrived
        if roles.op == "aten.from_file":
            return lambda args, kwargs: self._met(op(*args, **kwargs))
        if kind is Kind.SILENT:
            return lambda args, kwargs: op(*args, **kwargs)
        if kind is Kind.ALLOCATION:
            return lambda args, kwargs: self._allocated(op(*args, **kwargs))
        run = unmasked(func)
        if kind is not Kind.COMPOSITE and is_collective(roles.op):
            return self.collectives.handler(roles, run)
        if kind is not Kind.COMPOSITE and _passes_objects(func):
            self.target.journal.note("unrecorded", f"Dataflow through the objects of {roles.op}")
        handle = (
            zipped(roles, run, self.target.memory, self._logged)
            if kind is Kind.ZIPPED
            else self._logged(roles, run)
        )
        if kind is Kind.COMPOSITE:
            return lambda args, kwargs: self._take_apart(func, handle, args, kwargs)
        if roles.op == "aten.copy_":
            delivers = self.collectives.delivers
            return lambda args, kwargs: (
                run(*args, **kwargs) if delivers(*args[:2]) else handle(args, kwargs)
            )
        return handle

    def _logged(self, roles: Roles, run: Callable[..., Any]) -> Handler:
        general = logged(roles, run, self.target)
        return shortcut(roles, run, self.target, general) if self.target.ignored else general

    def _arrived(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._met(torch.ops.aten.lift_fresh.default(*args))

    def _met(self, tensor: torch.Tensor) -> torch.Tensor:
        """Meet a tensor from a list, NumPy or a file now, as a save would not know its dtype."""
        if type(tensor) is torch.Tensor and tensor.numel() > 1 and tensor.is_floating_point():
            self.target.memory.read([tensor])
        return tensor

    def _allocated(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        for part in (tensor,) if tensor.layout is torch.strided else parts(tensor):
            self.target.memory.allocate(part if part.is_mkldnn else part.untyped_storage())
        return tensor

    def _take_apart(
        self, func: OpOverload, whole: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if any(t.is_nested or t.layout is not torch.strided for t in tensors_in(args)):
            return whole(args, kwargs)  # These layouts have kernels of their own.
        for key in _LAZY_VALUES:
            _set_excluded(key, False)
        return self._within(func._op_dk, DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _passes_objects(func: OpOverload) -> bool:
    """Whether an op takes or makes a TorchScript object that may hold tensors: a packed weight."""
    kinds = (str(value.type) for value in (*func._schema.arguments, *func._schema.returns))
    return any("torch.classes." in kind and ".c10d." not in kind for kind in kinds)


def unmasked(func: OpOverload) -> Callable[..., Any]:
    """An op that runs as it would with no mode.

    A mode's handler runs with some dispatch keys switched off, until it returns. A kernel that
    makes conjugate views would then compute wrong values, and an op on lists would not bump the
    versions of what it writes.
    """
    op: Callable[..., Any] = func._op
    keys: tuple[DispatchKey, ...] = () if torch.Tag.pointwise in func.tags else _LAZY_VALUES
    if func._schema.is_mutable and not func._schema.returns:
        keys += (DispatchKey.ADInplaceOrView,)

    def run(*args: Any, **kwargs: Any) -> Any:
        for key in keys:
            _set_excluded(key, False)
        return op(*args, **kwargs)

    return run if keys else op
