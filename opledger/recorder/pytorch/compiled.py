"""Regions that Inductor has compiled.

Their fused kernels never reach the dispatcher. So each region's graph is run once for each set of
shapes, on fake tensors and under the recorder's own rules, to make a tape that every call logs.
"""

import gc
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

from opledger.graph import Category
from opledger.recorder.arrays import Extent
from opledger.recorder.kernels import Kernels
from opledger.recorder.memory import Memory
from opledger.recorder.patches import Patches, require
from opledger.recorder.pytorch.handlers import Handlers
from opledger.recorder.pytorch.higher_order import log_whole
from opledger.recorder.pytorch.mode import Mode, RecordingMode, active_modes, keep_from_dynamo
from opledger.recorder.pytorch.tensors import tensors_in
from opledger.recorder.tape import Tape

_SHAPES = 512
"""Tapes kept for each region."""

_FILLS = (torch.ops.aten.scalar_tensor.default, torch.ops.aten.full.default)
_ARITHMETIC = ("_operator", "math", "torch")
"""The modules of the functions that a graph applies to numbers."""


def hook(mode: RecordingMode, kernels: Kernels, patches: Patches) -> None:
    regions = Regions(mode, kernels)
    keep_from_dynamo(Regions.call)

    def wrap_regions(config: ModuleType) -> None:
        # An assignment would hold for this thread only. The default stays on for good, as it
        # changes nothing while no mode is active, and what was compiled without it is dropped.
        option = require(config, "_config")["wrap_inductor_compiled_regions"]
        if not option.default:
            option.default = True
            # Cache keys are made from a copy of the options, which only an assignment renews.
            if changed := getattr(config, "_get_dict_dirty_keys_var", None):
                changed.set(None)
            if "torch._inductor.compile_fx" in sys.modules:
                torch.compiler.reset()

    def take_regions(output_code: ModuleType) -> None:
        assert isinstance(mode.handlers, Handlers)
        region_op = require(output_code, "inductor_compiled_code")
        mode.handlers[region_op] = lambda args, kwargs: regions.run(*args)
        patches.replace(output_code, "inductor_compiled_code", partial(regions.call, region_op))
        kind = require(output_code, "CompiledFxGraph")
        patches.wrap(kind, "post_compile", post_compile)
        for graph in gc.get_referrers(kind):
            if type(graph) is kind:
                report_if_unwrapped(graph)

    def post_compile(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(graph, *args, **kwargs)
        report_if_unwrapped(graph)
        if graph._original_gm is not None:
            regions.sources[graph._original_gm] = graph.source_code
        return result

    def report_if_unwrapped(graph: Any) -> None:
        if not graph._wrap_compiled_regions and getattr(graph, "current_callable", None):
            patches.wrap(graph, "current_callable", run_unwrapped)

    def run_unwrapped(run: Callable[..., Any], inputs: list[Any]) -> Any:
        if mode.is_on:
            subject = "A region compiled without Inductor's wrap_inductor_compiled_regions"
            mode.target.journal.note("unrecorded", subject)
        return run(inputs)

    def see_new_state(variables: ModuleType) -> None:
        # Dynamo has an optimizer make its state while tracing, when modes are off.
        def call(
            method: Callable[..., Any], optimizer: Any, tx: Any, name: str, *rest: Any, **named: Any
        ) -> Any:
            run = partial(mode.within, method) if name == "_init_group" else method
            return run(optimizer, tx, name, *rest, **named)

        patches.wrap(require(variables, "OptimizerVariable"), "call_method", call)

    patches.on_import("torch._dynamo.variables.optimizer", see_new_state)
    patches.on_import("torch._inductor.config", wrap_regions)
    patches.on_import("torch._inductor.output_code", take_regions)


class _Writes:
    """The tensors that a region writes among its arguments, or among its results."""

    def __init__(self, stand_ins: Sequence[Any], last_write: Callable[[Any], int]) -> None:
        written = {at: block for at, each in enumerate(stand_ins) if (block := last_write(each))}
        self._places, self._blocks = list(written), list(written.values())
        self._sizes = [stand_ins[at].nbytes for at in written]

    def among(self, values: Sequence[Any]) -> list[Tensor]:
        return list(map(values.__getitem__, self._places))

    def mark(self, memory: Memory, tensors: list[Tensor], base: int) -> None:
        storages, mark = list(map(Tensor.untyped_storage, tensors)), memory.mark
        if list(map(UntypedStorage.nbytes, storages)) == self._sizes:  # Each is written whole.
            list(map(setattr, storages, repeat(mark), map(base.__add__, self._blocks)))
            return
        for tensor, storage, block in zip(tensors, storages, self._blocks, strict=True):
            if not hasattr(storage, mark) or tensor.nbytes == storage.nbytes():
                setattr(storage, mark, base + block)
            else:
                memory.write(tensor, base + block)


@dataclass(frozen=True)
class _Region:
    """A region at one set of shapes. Blocks are the tape's, and arguments are given by position."""

    tape: Tape
    constants: list[Extent]
    reads: list[int]
    """The tape's inputs are the constants, and then these arguments."""
    returned: list[tuple[int, int]]
    """Results that are arguments, by place among the inputs. Inductor may return copies of them."""
    writes: _Writes
    results: _Writes
    communicates: bool


class _Shapes(dict[Hashable, _Region | None]):
    """A region's tapes. `operands` are the integer arguments on which none of them depends."""

    def __init__(self, graph: torch.fx.GraphModule | None, inputs: Sequence[Any]) -> None:
        arguments = graph.graph.find_nodes(op="placeholder") if graph else []
        self.operands = [
            at
            for at, (node, value) in enumerate(zip(arguments, inputs, strict=False))
            if type(value) is int and node.users and _is_only_an_operand(node)
        ]


def _is_only_an_operand(number: torch.fx.Node) -> bool:
    """Whether a number goes only into arithmetic on tensors, and never into a size or an index."""
    for user in number.users:
        if isinstance(user.target, OpOverload):
            is_fill = user.target in _FILLS and user.args[-1] is number
            is_size = is_fill and isinstance(user.args[0], list | tuple) and number in user.args[0]
            if is_size or not (is_fill or torch.Tag.pointwise in user.target.tags):
                return False
        elif user.op != "output":
            is_arithmetic = getattr(user.target, "__module__", None) in _ARITHMETIC
            if not (is_arithmetic and _is_only_an_operand(user)):
                return False
    return True


class Regions:
    def __init__(self, mode: RecordingMode, kernels: Kernels) -> None:
        self._mode = mode
        self._kernels = kernels
        self.sources: WeakKeyDictionary[torch.fx.GraphModule, str] = WeakKeyDictionary()
        """The code that Inductor wrote for each graph."""
        self._block_of = operator.attrgetter(mode.target.memory.mark)
        self._known: WeakKeyDictionary[Any, _Shapes] = WeakKeyDictionary()

    def call(self, region_op: Any, code: Any, inputs: list[Any], **name: str) -> Any:
        """Inductor's operator costs more than the whole recorder, and few other modes want it."""
        modes = active_modes()
        if any(type(mode) in region_op.python_key_table for mode in modes):
            return region_op(code, inputs, **name)
        return self._mode.without(self.run, code, inputs) if self._mode in modes else code(inputs)

    def run(self, code: Any, inputs: list[Any]) -> Any:
        """Run a region, which empties `inputs` so that it can free them as it goes."""
        target = self._mode.target
        journal, memory = target.journal, target.memory
        region = self._find(code, inputs)
        if region is None or self._mode.diverted(inputs):
            return self._run_opaque(code, inputs)

        blocks = [memory.one_block(each) for each in region.constants]
        given = [inputs[at] for at in region.reads]
        try:
            found = list(map(self._block_of, map(Tensor.untyped_storage, given)))
        except AttributeError:
            found = [None] * len(given)
        if set(map(type, found)) != {int}:
            found = [
                b if type(b) is int else memory.one_block(t)
                for b, t in zip(found, given, strict=True)
            ]
        blocks += found
        del given
        written, mark = region.writes.among(inputs), memory.mark
        scope = target.scopes.compiled()
        if region.communicates:  # It may never return.
            base = region.tape.play(journal, blocks, scope)
            results = code.compiled_callable(inputs)
        else:
            results = code.compiled_callable(inputs)
            base = region.tape.play(journal, blocks, scope)

        region.writes.mark(memory, written, base)
        region.results.mark(memory, region.results.among(results), base)
        for at, place in region.returned:
            if not hasattr(storage := results[at].untyped_storage(), mark):
                setattr(storage, mark, blocks[place])
        return results

    def _run_opaque(self, code: Any, inputs: list[Any]) -> Any:
        """One row with no count, which keeps the dataflow and shows as a gap."""
        given = tensors_in(inputs)
        graph = getattr(code, "original_gm", None)
        updated = [inputs[at] for at in _updated_arguments(graph)] if graph else []
        results = code.compiled_callable(inputs)
        storages = {id(tensor.untyped_storage()) for tensor in given}
        fresh = [t for t in tensors_in(results) if id(t.untyped_storage()) not in storages]
        target = self._mode.diverted([given, fresh]) or self._mode.target
        log_whole(target, "inductor.region", {"inputs": given}, fresh + updated)
        return results

    def _find(self, code: Any, inputs: Sequence[Any]) -> _Region | None:
        shapes = self._known.get(code)
        if shapes is None:
            shapes = self._known[code] = _Shapes(getattr(code, "original_gm", None), inputs)
            if self._mode.target.sampler:
                self._mode.target.journal.note("unsampled", "A compiled region")
        # Dynamo's guards fix everything else about a region's arguments. Sizes that vary come as
        # integers, so a region that takes only tensors can be told apart more cheaply.
        try:
            key: Hashable = tuple(map(Tensor.numel, inputs))
        except TypeError:
            sizes = [
                v.shape if isinstance(v, Tensor) else v if type(v) is int else 0 for v in inputs
            ]
            for at in shapes.operands:
                sizes[at] = 0
            key = tuple(sizes)
        if key not in shapes:
            if len(shapes) >= _SHAPES:
                del shapes[next(iter(shapes))]
            try:
                shapes[key] = self._rehearse(code.original_gm, inputs)
            except Exception:
                # Shapes that depend on values, or a node that only Inductor can run.
                shapes[key] = None
        return shapes[key]

    def _rehearse(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> _Region:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv
        from torch.utils._python_dispatch import _disable_current_modes

        tape = Tape()
        target, memory = self._mode.onto_tape(tape, ignored=None)
        fake = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast(), fake:
            stand_ins = [_stand_in(value) for value in inputs]
            results = Mode(target).within(_Interpreter(graph).run, *stand_ins)

        def last_write(value: Any) -> int:
            """The block that stands for a tensor, or 0 if the region did not write it."""
            if not isinstance(value, Tensor) or not any(memory.written(value)):
                return 0
            return max(memory.one_block(value), 0)

        writes = _Writes(stand_ins, last_write)
        places = {
            id(v.untyped_storage()): at for at, v in enumerate(stand_ins) if isinstance(v, Tensor)
        }
        made = _Writes(results, last_write)
        sources = {number: memory.input(number) for number in tape.inputs}
        reads = {
            n: places[id(e.holder)] for n, e in sources.items() if e and id(e.holder) in places
        }
        constants = {n: extent for n, extent in sources.items() if extent and n not in reads}
        tape.finish([*constants, *reads])
        if not tape.has(Category.TENSOR_MATH):
            self._kernels.region_without_math(self.sources.get(graph, ""))
        passed = {
            at: places[id(v.untyped_storage())]
            for at, v in enumerate(results)
            if isinstance(v, Tensor) and id(v.untyped_storage()) in places
        }
        given = [*reads.values(), *set(passed.values()) - set(reads.values())]
        returned = [(at, len(constants) + given.index(source)) for at, source in passed.items()]
        return _Region(
            tape,
            list(constants.values()),
            given,
            returned,
            writes,
            made,
            tape.has(Category.COMMUNICATION),
        )


def _stand_in(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    # Made this way, it is memory that the tape has not seen, and so one of its inputs.
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _updated_arguments(graph: torch.fx.GraphModule) -> list[int]:
    """The arguments that a node writes directly."""
    arguments = graph.graph.find_nodes(op="placeholder")
    written: set[Any] = set()
    for node in graph.graph.nodes:
        if (schema := getattr(node.target, "_schema", None)) and schema.is_mutable and node.args:
            written.update(node.args[0] if isinstance(node.args[0], list) else node.args[:1])
    return [at for at, node in enumerate(arguments) if node in written]


class _Interpreter(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if str(target) == "_c10d_functional.wait_tensor.default":
            return args[0]  # As the real one does. The fake one makes a new tensor.
        result = target(*args, **kwargs)
        # Inductor puts ops in place and keeps the nodes that took their results apart.
        return args[0] if result is None and args else result
