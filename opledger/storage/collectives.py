"""PyTorch's collectives as calls, for the recorder and for imported traces."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Collective:
    """The arguments that an op reads and writes. With no `writes`, it returns new tensors."""

    kind: str
    reads: str | None
    writes: str | None


def _table(namespace: str, **ops: tuple[str, str | None, str | None]) -> dict[str, Collective]:
    return {f"{namespace}.{name}": Collective(*entry) for name, entry in ops.items()}


COLLECTIVES = {
    **_table(
        "c10d",
        allreduce_=("all_reduce", "tensors", "tensors"),
        allreduce_coalesced_=("all_reduce", "tensors", "tensors"),
        allgather_=("all_gather", "input_tensors", "output_tensors"),
        _allgather_base_=("all_gather", "input_tensor", "output_tensor"),
        allgather_coalesced_=("all_gather", "input_list", "output_lists"),
        allgather_into_tensor_coalesced_=("all_gather", "inputs", "outputs"),
        reduce_scatter_=("reduce_scatter", "input_tensors", "output_tensors"),
        _reduce_scatter_base_=("reduce_scatter", "input_tensor", "output_tensor"),
        reduce_scatter_tensor_coalesced_=("reduce_scatter", "inputs", "outputs"),
        alltoall_=("all_to_all", "input_tensors", "output_tensors"),
        alltoall_base_=("all_to_all", "input", "output"),
        broadcast_=("broadcast", "tensors", "tensors"),
        reduce_=("reduce", "tensors", "tensors"),
        gather_=("gather", "input_tensors", "output_tensors"),
        gather_into_tensor_=("gather", "input_tensor", "output_tensor"),
        scatter_=("scatter", "input_tensors", "output_tensors"),
        barrier=("barrier", None, None),
        monitored_barrier_=("barrier", None, None),
        send=("send", "tensors", None),
        recv_=("receive", None, "tensors"),
    ),
    **_table(
        "_c10d_functional",
        all_reduce=("all_reduce", "input", None),
        all_reduce_=("all_reduce", "input", "input"),
        all_reduce_coalesced=("all_reduce", "inputs", None),
        all_reduce_coalesced_=("all_reduce", "inputs", "inputs"),
        all_gather_into_tensor=("all_gather", "input", None),
        all_gather_into_tensor_out=("all_gather", "input", "out"),
        all_gather_into_tensor_coalesced=("all_gather", "inputs", None),
        reduce_scatter_tensor=("reduce_scatter", "input", None),
        reduce_scatter_tensor_out=("reduce_scatter", "input", "out"),
        reduce_scatter_tensor_coalesced=("reduce_scatter", "inputs", None),
        all_to_all_single=("all_to_all", "input", None),
        broadcast=("broadcast", "input", None),
        broadcast_=("broadcast", "input", "input"),
        isend=("send", "tensor", None),
        irecv=("receive", None, "tensor"),
    ),
    **_table("_dtensor", shard_dim_alltoall=("shard_all_to_all", "input", None)),
}

_FROM_ROOT, TO_ROOT = ("broadcast", "scatter"), ("reduce", "gather")
ROOTED = (*_FROM_ROOT, *TO_ROOT)
PARTS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "shard_all_to_all": 1}
"""These cut their data into one part for each member, and send each other member so many."""


def gives(kind: str, is_root: bool) -> bool:
    return is_root or kind not in _FROM_ROOT


def takes(kind: str, is_root: bool) -> bool:
    return not is_root if kind in _FROM_ROOT else is_root or kind not in TO_ROOT
