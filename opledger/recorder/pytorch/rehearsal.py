"""Rehearsing training on fake tensors, under the recorder's own rules. Nothing is computed."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from opledger.errors import UsageError
from opledger.recorder.journal import Journal
from opledger.recorder.memory import Memory
from opledger.recorder.patches import Patches, require
from opledger.recorder.pytorch.mode import Mode
from opledger.recorder.pytorch.ops import Target
from opledger.recorder.pytorch.scopes import Scopes
from opledger.recorder.pytorch.tensors import tensors_in
from opledger.storage.drain import Batch
from opledger.storage.ring import FIRST_ID, OP_HEADER
from opledger.storage.rows import Scope, Site
from opledger.storage.segment import Segment, decode_segment, encode_segment, fitting


class _Log:
    """A journal's writer that keeps every row."""

    def __init__(self) -> None:
        self._entries: list[Any] = [None] * FIRST_ID
        self._rows: list[list[int]] = []

    def define(self, entry: Site | Scope) -> int:
        self._entries.append(entry)
        return len(self._entries) - 1

    def append(self, record: bytes, ops: int = 1) -> int:
        assert ops == 1, "only a tape appends several ops at once"
        self._rows.append(memoryview(record).cast("l").tolist())
        return len(self._rows) - 1

    def segments(self) -> Iterator[Segment]:
        headers = np.array([row[:OP_HEADER] for row in self._rows], np.int64).reshape(-1, OP_HEADER)
        sites, site = np.unique(~headers[:, 0], return_inverse=True)
        scopes, scope = np.unique(headers[:, 1] >> 1, return_inverse=True)
        batch = Batch(
            [self._entries[number] for number in sites],
            site,
            [self._entries[number] for number in scopes],
            scope,
            (headers[:, 1] & 1).astype(np.bool_),
            np.zeros(len(headers), np.int64),
            np.cumsum([0, *(len(row) - OP_HEADER for row in self._rows)]),
            np.array([block for row in self._rows for block in row[OP_HEADER:]], np.int64),
        )
        first = 0
        for part in fitting(batch):
            yield decode_segment(encode_segment(part, first), first, len(part.site))
            first += len(part.site)


class _Masked(TorchDispatchMode):
    """Drops the gradients that were not asked for, which some fake kernels return all the same."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        results = func(*args, **kwargs or {})
        for argument, mask in zip(func._schema.arguments, args, strict=False):
            if argument.name == "output_mask":
                return tuple(r if wanted else None for r, wanted in zip(results, mask, strict=True))
        return results


def rehearse(
    model: nn.Module,
    loss: Callable[..., Tensor],
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer],
    batch: Sequence[Any],
    steps: int,
    device: str,
) -> Iterator[Segment]:
    """The log of so many steps. Tensors on the meta device stand for ones on `device`."""
    log = _Log()
    journal = Journal(log, rank=0, devices=1)
    mode = Mode(Target(journal, Memory(journal), Scopes(journal), ignored=None))
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    stand_in = partial(_stand_in, device=device)

    def make(tensors: Any) -> Any:
        with fake:
            return mode.within(tree_map_only, Tensor, stand_in, tensors)

    def train(twin: nn.Module) -> None:
        updates = optimizer(list(twin.parameters()))
        for _ in range(steps):
            loss(twin, *make(tuple(batch))).backward()
            updates.step()
            updates.zero_grad()

    state = tensors_in([vars(module) for module in model.modules()])
    with _disable_current_modes(), torch.enable_grad(), Patches() as patches:
        # On a GPU, an optimizer updates tensors of these types together, which takes other ops.
        optim = import_module("torch.optim.optimizer")
        plain = require(optim, "_foreach_supported_types")
        patches.replace(optim, "_foreach_supported_types", [*plain, FakeTensor])
        try:
            twin = copy.deepcopy(model, make({id(tensor): tensor for tensor in state}))
            with fake, _Masked():  # type: ignore[no-untyped-call]
                mode.within(train, twin)
        except RuntimeError as error:
            raise UsageError(
                f"PyTorch could not take this step without computing it: {error}\nIf it depends on "
                "values, record a few steps and make a declaration with `opledger declare`."
            ) from error
    return log.segments()


def _stand_in(tensor: Tensor, device: str) -> Tensor:
    place = device if tensor.is_meta else tensor.device
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=place)
    made.zero_()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(made, tensor.requires_grad)
    return made.requires_grad_(tensor.requires_grad)
