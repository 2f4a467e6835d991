"""Work that reaches a GPU without passing the dispatcher: CUDA graphs and Triton launches.

Nothing here reads a tensor's values or waits for a device.
"""

import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from opledger.recorder.arrays import Extent, extents
from opledger.recorder.patches import Patches, require
from opledger.recorder.pytorch.handlers import Handlers
from opledger.recorder.pytorch.higher_order import log_kernel
from opledger.recorder.pytorch.mode import RecordingMode, not_diverted
from opledger.recorder.pytorch.ops import Handler, Target
from opledger.recorder.pytorch.tensors import tensors_in
from opledger.recorder.tape import Buffer, Tape


def hook(mode: RecordingMode, patches: Patches) -> None:
    graphs = _Graphs(mode)
    for kind in (torch.cuda.CUDAGraph, torch.accelerator.Graph):
        for name in ("capture_begin", "capture_end", "replay"):
            patches.wrap(kind, name, getattr(graphs, name))

    def launch(run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = run(kernel, *args, **kwargs)
        # Inside an op or a compiled region the mode is off, and that has a row of its own.
        if mode.is_on and not kwargs.get("warmup"):
            named, descriptors = _arguments(kernel, args, kwargs)
            target = mode.diverted(named) or mode.target
            mode.without(log_kernel, target, kernel, named, descriptors)
        return result

    def hook_triton(jit: ModuleType) -> None:
        patches.wrap(require(jit, "JITFunction"), "run", launch)

    patches.on_import("triton.runtime.jit", hook_triton)


def _arguments(
    kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A launch as `torch.compile` would put it: all arguments by name, with tensors in place of
    what wraps them, and the block shapes of those that were descriptors."""
    from torch._higher_order_ops.triton_kernel_wrap import create_tma_stable_metadata

    bound = kernel.signature.bind(*args, **{n: kwargs[n] for n in kernel.arg_names if n in kwargs})
    bound.apply_defaults()
    named, descriptors = dict(bound.arguments), {}
    for name, value in bound.arguments.items():
        if isinstance(getattr(value, "base", None), torch.Tensor):
            named[name] = value.base
            if hasattr(value, "block_shape"):
                descriptors[name] = create_tma_stable_metadata(value.block_shape)
    return named, descriptors


def _is_captured(tensors: list[torch.Tensor]) -> bool:
    on_gpu = not tensors or any(tensor.is_cuda for tensor in tensors)
    return on_gpu and torch.cuda.is_current_stream_capturing()


class _Capture(dict[Any, Handler]):
    """The handlers while a graph is captured: its ops go on a tape, which each replay logs."""

    def __init__(self, mode: RecordingMode) -> None:
        self.live = mode.handlers
        self.tape = Tape()
        self._target, self.memory = mode.onto_tape(self.tape, mode.target.ignored)
        self._taped = Handlers(self._target, mode.within)
        self._touched: dict[int, tuple[Buffer, Extent]] = {}
        self.inputs: list[int] = []
        self.writes: list[tuple[Buffer, Extent, int]] = []

    def __missing__(self, func: Any) -> Handler:
        def handle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # A compiled region chooses its target itself.
            if func.name() == "inductor_compiled_code" or not self.claims([args, kwargs]):
                return self.live[func](args, kwargs)
            result = self._taped[func](args, kwargs)
            self.claims(result)
            return result

        self[func] = handle
        return handle

    def claims(self, values: Any) -> Target | None:
        """The tape, if an op on these values is going into the graph and so does not run now."""
        if not _is_captured(tensors_in(values)):
            return None
        for extent in (extent for tensor in tensors_in(values) for extent in extents(tensor)):
            shell = extent._replace(holder=None)
            self._touched[id(extent.holder)] = Buffer.of(extent.holder), shell
        return self._target

    def finish(self) -> None:
        """Only memory that outlives the capture can be read after a replay."""
        self.writes = [
            (buffer, part._replace(holder=None), block)
            for buffer, extent in self._touched.values()
            if not buffer.is_freed
            for part, block in self.memory.written(extent._replace(holder=buffer.holder))
        ]
        self._touched.clear()
        self.inputs = self.tape.inputs
        self.tape.finish(self.inputs)


class _Graphs:
    def __init__(self, mode: RecordingMode) -> None:
        self._mode = mode
        self._captures: weakref.WeakKeyDictionary[Any, _Capture | None] = (
            weakref.WeakKeyDictionary()
        )

    def capture_begin(
        self, begin: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = begin(graph, *args, **kwargs)
        # Inductor captures inside a compiled region, which is logged as a whole.
        capture = self._captures[graph] = _Capture(self._mode) if self._mode.is_on else None
        if capture is not None:
            self._mode.handlers, self._mode.diverted = capture, capture.claims
        return result

    def capture_end(self, end: Callable[..., Any], graph: Any) -> Any:
        if (capture := self._captures.get(graph)) is not None:
            self._mode.handlers, self._mode.diverted = capture.live, not_diverted
            capture.finish()
        return end(graph)

    def replay(self, replay: Callable[..., Any], graph: Any) -> Any:
        result = replay(graph)
        if not self._mode.is_on:
            return result
        journal, memory = self._mode.target.journal, self._mode.target.memory
        capture = self._captures.get(graph)
        if capture is None:
            journal.note("unrecorded", "The replay of a CUDA graph whose capture was not seen")
            return result
        sources = (capture.memory.input(number, memory) for number in capture.inputs)
        base = capture.tape.play(journal, [memory.one_block(s) if s else 0 for s in sources])
        for buffer, part, block in capture.writes:
            memory.produce(part._replace(holder=buffer.holder), base + block)
        return result
