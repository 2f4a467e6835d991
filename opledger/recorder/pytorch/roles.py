"""What an op does with each of its arguments: its schema, corrected where the schema is silent."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch._ops import OpOverload

from opledger.graph import PARAMETERS, Category
from opledger.graph.table import ZIPPED, find_rule


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


_NO_DATA = _aten(
    """_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk lift record_stream
    is_same_size is_pinned is_set_to is_contiguous is_non_overlapping_and_dense is_coalesced
    is_strides_like_format _coalesced_ dim size stride numel storage_offset sym_size sym_stride
    sym_numel sym_storage_offset sym_is_contiguous sparse_dim dense_dim _nnz
    _has_same_storage_numel
    _nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets _fused_sdp_choice
    _use_cudnn_ctc_loss _assert_tensor_metadata _nested_get_jagged_dummy"""
) | {
    "_c10d_functional.wait_tensor",
    "_c10d_functional._wrap_tensor_autograd",
    "c10d.check_for_nan",
    "_dtensor.mesh_get_process_group",
    "inductor._alloc_from_pool",
    "inductor._reinterpret_tensor",
    "inductor.resize_storage_bytes_",
}
"""Ops that touch only metadata, though their schemas do not say so."""

_ALLOCATIONS = _aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")

_IGNORE_SELF = _aten(
    """copy_ copy zero_ zero fill_ fill _foreach_copy_ _foreach_copy _foreach_zero_ normal_
    normal_functional uniform_ uniform bernoulli_ random_ exponential_ cauchy_ geometric_
    log_normal_ new_zeros new_ones new_full zeros_like ones_like full_like rand_like randn_like
    randint_like"""
) | {"fsdp.copy_"}
"""Ops that use only the shape of their first argument."""

_RUNNING = ("running_mean", "running_var")
_HIDDEN_WRITES = {
    "aten.native_batch_norm": _RUNNING,
    "aten.cudnn_batch_norm": _RUNNING,
    "aten.miopen_batch_norm": _RUNNING,
    "aten.batch_norm_update_stats": _RUNNING,
    "aten.batch_norm_gather_stats": _RUNNING,
    "aten.batch_norm_gather_stats_with_counts": _RUNNING,
    "aten.mkldnn_rnn_layer_backward": ("workspace",),
}
"""Arguments that an op writes without declaring it."""

_ONLY_IN_TRAINING = _aten(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit"
)
"""Ops that write no argument if `training` is false."""

_DESTINATIONS = {"fsdp.all_gather_copy_in": "all_gather_output"}
"""An argument of which an op fills the part that it returns first."""


_WHOLE = ("aten.fbgemm_linear", "aten.quantized_")
"""Composite ops whose products are not ops of their own."""


class Kind(Enum):
    SILENT = auto()
    """A view, or a question about metadata: no row."""
    ALLOCATION = auto()
    COMPOSITE = auto()
    """Made of other ops. Autograd normally takes it apart first, but not in inference mode."""
    ZIPPED = auto()
    """One op for each index of its lists."""
    PLAIN = auto()


@dataclass(frozen=True)
class Roles:
    """Arguments are numbered as in the schema."""

    op: str
    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    positional: int
    tensors: tuple[int, ...]
    """Those that a form shows."""
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    parameters: tuple[int, ...]
    dropout: tuple[int, ...]
    """Those that make a result random unless they are 0."""
    training: int | None
    """The argument without which nothing is written, if there is one."""
    fills_result: bool
    """Whether a first result that is a view of an argument has been written."""
    is_pure_or_in_place: bool
    """Whether it writes no argument, or else has no `out=` and returns nothing new."""
    category: Category

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All arguments by number. The dispatcher leaves out trailing defaults."""
        rest = zip(self.names[len(args) :], self.defaults[len(args) :], strict=True)
        return (*args, *[kwargs.get(name, default) for name, default in rest])


def name_of(func: OpOverload) -> str:
    name: str = func._schema.name.replace("::", ".")
    return name


def kind_of(func: OpOverload) -> Kind:
    op = name_of(func)
    if op in _NO_DATA or func.namespace in ("prim", "profiler"):
        return Kind.SILENT
    if _is_composite(func):
        return Kind.COMPOSITE
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return Kind.SILENT
    if op in _ALLOCATIONS:
        return Kind.ALLOCATION
    return Kind.ZIPPED if op.startswith(ZIPPED) else Kind.PLAIN


def _is_composite(func: OpOverload) -> bool:
    """An op that also has a kernel of its own must run that, or its bits could change."""
    name = func.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    if name_of(func).startswith(_WHOLE):
        return False
    own = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(name, "CompositeImplicitAutograd") and not any(has(name, key) for key in own)


def roles_of(func: OpOverload) -> Roles:
    op, schema, arguments = name_of(func), func._schema, func._schema.arguments
    names = tuple(argument.name for argument in arguments)
    tensors = [at for at, argument in enumerate(arguments) if "Tensor" in str(argument.type)]
    outs = [at for at in tensors if arguments[at].is_out]
    unread = {*outs, *(at for at in tensors if names[at] == _DESTINATIONS.get(op))}
    if op in _IGNORE_SELF or (op == "aten.bernoulli" and "p" in names):
        unread.add(0)
    hidden = _HIDDEN_WRITES.get(op, ())
    return Roles(
        op=op,
        names=names,
        defaults=tuple(argument.default_value for argument in arguments),
        positional=sum(not argument.kwarg_only for argument in arguments),
        tensors=tuple(at for at in tensors if at not in outs),
        reads=tuple(at for at in tensors if at not in unread),
        writes=tuple(at for at in tensors if arguments[at].is_write or names[at] in hidden),
        parameters=tuple(
            at
            for at, argument in enumerate(arguments)
            if argument.name in PARAMETERS and _is_discrete(str(argument.type))
        ),
        dropout=tuple(at for at, name in enumerate(names) if name == "dropout_p"),
        training=names.index("training") if op in _ONLY_IN_TRAINING else None,
        fills_result=func.namespace != "aten",
        is_pure_or_in_place=not (outs or hidden)
        and (not schema.is_mutable or all(value.alias_info for value in schema.returns)),
        category=rule.category if (rule := find_rule(op)) else Category.OPAQUE,
    )


def _is_discrete(kind: str) -> bool:
    """Whether a schema's type is made of bools, ints or strings, and so holds no user's value."""
    return kind.removeprefix("Optional[").removeprefix("List[").rstrip("]") in (
        "bool",
        "int",
        "str",
    )
