"""Tensors that leave PyTorch, which the dispatcher does not see."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed
from torch import Tensor

from opledger.graph import TensorSpec
from opledger.recorder.journal import BULK
from opledger.recorder.patches import Patches
from opledger.recorder.pytorch.mode import Mode
from opledger.recorder.pytorch.serialization import Serialization
from opledger.recorder.pytorch.tensors import tensors_in
from opledger.storage.rows import Note


def hook(mode: Mode, serialization: Serialization, patches: Patches) -> None:
    journal, memory = mode.target.journal, mode.target.memory

    def export(
        name: str, method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        result = method(tensor, *args, **kwargs)
        is_real = type(tensor) is not mode.target.ignored and mode.is_on
        if is_real and tensor.numel() > BULK and not serialization.is_loading:
            journal.note("to-host", f"Tensor.{name}", list(filter(None, memory.read([tensor]))))
        return result

    def rewrite(
        name: str, method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """A Python function is given each element, and what it returns is written with no op."""
        blocks = list(filter(None, memory.read(tensors_in([tensor, args]))))
        note = Note("to-host", f"Tensor.{name}") if tensor.numel() > BULK else None
        try:
            return method(tensor, *args, **kwargs)
        finally:
            memory.write(tensor, journal.join(blocks, note))

    def pack(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The bytes that an object collective sends depend on the tensors in its object."""
        with serialization.collecting() as blocks:
            data, size = mode.without(original, *args, **kwargs)
        spec = TensorSpec("uint8", (0,))  # Its real size would make a new form each time.
        memory.produce(data, journal.event("opledger.pack", None, blocks, spec))
        return data, size

    def unpack(original: Callable[..., Any], data: Tensor, *args: Any, **kwargs: Any) -> Any:
        with serialization.loading_from(memory.one_block(data)):
            return original(data, *args, **kwargs)

    def rng_state(get: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """A generator's state is no data from the host, though no op writes it."""
        state = get(*args, **kwargs)
        memory.allocate(state.untyped_storage())
        return state

    for owner in (torch, torch.random):
        patches.wrap(owner, "get_rng_state", rng_state)
    for name in ("numpy", "tolist", "__dlpack__"):
        patches.wrap(Tensor, name, partial(export, name))
    on_gpu = "__cuda_array_interface__"
    exported = partial(export, on_gpu, vars(Tensor)[on_gpu].fget)
    patches.replace(Tensor, on_gpu, property(exported))
    for name in ("apply_", "map_", "map2_"):
        patches.wrap(Tensor, name, partial(rewrite, name))
    patches.wrap(torch.distributed.distributed_c10d, "_object_to_tensor", pack)
    patches.wrap(torch.distributed.distributed_c10d, "_tensor_to_object", unpack)
