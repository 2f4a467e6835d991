"""Ops that take functions: control flow, `flex_attention`, and Triton kernels in a graph."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator

from opledger.graph import Form
from opledger.recorder.arrays import spec_of
from opledger.recorder.declared import log_declared
from opledger.recorder.pytorch.ops import Handler, Target
from opledger.recorder.pytorch.tensors import tensors_in


def _dense(func: HigherOrderOperator, *args: Any, **kwargs: Any) -> Any:
    return func.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


def _cond(func: HigherOrderOperator, test: Any, yes: Any, no: Any, operands: Any) -> Any:
    return (yes if test else no)(*operands)


def _scan(func: HigherOrderOperator, combine: Any, init: Any, xs: Any, extra: Any) -> Any:
    scan = sys.modules[type(func).__module__].generic_scan
    return scan(combine, init, xs, additional_inputs=extra)


def _subgraph(func: HigherOrderOperator, graph: Any, name: str, *operands: Any) -> Any:
    return graph(list(operands)) if getattr(graph, "_boxed_call", False) else graph(*operands)


_TRANSPARENT: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "scan": _scan,
    "invoke_subgraph": _subgraph,
    "map_impl": _dense,
    "while_loop": _dense,
    "while_loop_stack_output": _dense,
}
"""How to run an op so that the ops inside it are seen. PyTorch's own way may refuse a mode."""


def higher_order(func: HigherOrderOperator, target: Target, within: Callable[..., Any]) -> Handler:
    name = func.name()
    # A tape has no values to branch on.
    if name in _TRANSPARENT and target.ignored:
        return lambda args, kwargs: within(_TRANSPARENT[name], func, *args, **kwargs)
    signature = inspect.signature(func.__call__)

    def handle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        named = signature.bind(*args, **kwargs).arguments
        if name == "triton_kernel_wrapper_mutation":
            kernel = sys.modules[type(func).__module__].kernel_side_table.get_kernel(
                named["kernel_idx"]
            )
            descriptors, constants = named["tma_descriptor_metadata"], named["constant_args_idx"]
            log_kernel(target, kernel, named["kwargs"], descriptors, constants)
        else:
            log_whole(target, f"higher_order.{name}", named, tensors_in(result))
        return result

    return handle


def log_whole(target: Target, op: str, named: Mapping[str, Any], outputs: Sequence[Tensor]) -> None:
    """One row, whose outputs depend on all its arguments."""
    inputs = tensors_in(list(named.values()))
    if not any(t.is_meta or type(t) is target.ignored for t in (*inputs, *outputs)):
        args = {name: spec_of(value) for name, value in named.items() if isinstance(value, Tensor)}
        form = Form(op, args, tuple(map(spec_of, outputs)))
        scope = target.scopes.current(any(t.requires_grad for t in inputs))
        log_declared(target.journal, target.memory, form, inputs, outputs, scope)


_written: dict[Any, list[str]] = {}


def log_kernel(
    target: Target,
    kernel: Any,
    named: dict[str, Any],
    descriptors: dict[str, Any],
    constants: int | None = None,
) -> None:
    """A Triton kernel. It has no formula unless one is registered for `triton.NAME`."""
    inner = kernel
    while not hasattr(inner, "params"):
        inner = inner.fn  # An autotuner wraps it.
    fixed = {param.name for param in inner.params if param.is_constexpr}
    switches = ((name, repr(v) if name in fixed else _switch(v)) for name, v in named.items())
    key = (id(kernel), constants, *descriptors, *switches)
    if key not in _written:
        _written[key] = _stores(kernel, named, descriptors, constants)
    outputs = tensors_in([named.get(name) for name in _written[key]])
    log_whole(target, f"triton.{inner.__name__}", named, outputs)


def _switch(value: Any) -> Any:
    """What Triton may compile into a kernel of an argument that is not a `constexpr`."""
    return value if value is None or (isinstance(value, int) and value == 1) else type(value)


def _stores(
    kernel: Any, named: dict[str, Any], descriptors: dict[str, Any], constants: int | None
) -> list[str]:
    """The arguments that a kernel writes, by PyTorch's analysis of it, or failing that all."""
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors, kernel_side_table

    if any(tensors_in(value) for value in named.values() if isinstance(value, tuple)):
        return list(named)  # The analysis takes a tuple for one number.
    try:
        constants = kernel_side_table.add_constant_args({}) if constants is None else constants
        number = kernel_side_table.add_kernel(kernel)
        return get_mutated_tensors(number, constants, named, descriptors)
    except Exception:
        return list(named)
