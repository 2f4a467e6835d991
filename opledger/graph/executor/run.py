"""The executor: plans a graph once, and runs it any number of times."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from opledger.errors import UsageError
from opledger.graph import recording
from opledger.graph.dag import Graph
from opledger.graph.executor.fusion import Chain, chains, is_attention
from opledger.graph.executor.memory import lay_out
from opledger.graph.operators import NUMPY, OPERATORS, Call, Machine, bind
from opledger.graph.operators.machine import Tensor
from opledger.graph.recording import Recorder


class Executor:
    """Runs a graph whose ops are all in `OPERATORS`. Runs from several threads take turns.

    Without `fuse`, every node has a result of its own. Without `reuse`, none is freed.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Any] | None = None,
        *,
        machine: Machine = NUMPY,
        fuse: bool = True,
        reuse: bool = True,
        recorder: Recorder | None = None,
    ) -> None:
        calls = [bind(node, graph.specs) for node in graph.nodes]
        self.graph = graph
        self.chains = chains(calls, graph.outputs) if fuse else [(call,) for call in calls]
        self.layout = lay_out(self.chains, graph.outputs, reuse)
        self._machine = machine
        self._recorder = recorder
        self._inputs = {given.name: given.spec for given in graph.inputs}
        self._weights = self._accept(weights or {})
        self._entered: tuple[Recorder | None, dict[str, int]] = None, {}
        self._lock = threading.Lock()
        arena = self._allocate((self.layout.size,), "uint8")
        self._buffers = {
            block: arena[start : start + spec.bytes].view(spec.dtype).reshape(spec.shape)
            for block, start in self.layout.offsets.items()
            for spec in [graph.specs[block]]
        }

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> list[Tensor]:
        """The graph's outputs, in order, in memory that belongs to the caller."""
        given = self._accept({**(inputs or {}), **named})
        values = self._weights | given
        if missing := [name for name in self._inputs if name not in values]:
            raise UsageError(f"The graph's input {missing[0]!r} was not given.")
        with self._lock, _numpy_settings():
            recorder = self._recorder or recording.active
            report = (
                _Report(self.graph, recorder, self._enter(recorder, given)) if recorder else None
            )
            for chain in self.chains:
                values[chain[-1].block] = self._run(chain, values)
                if report:
                    report.ran(chain)
        outputs, shared = [], set(self._inputs)
        for block in self.graph.outputs:
            outputs.append(values[block].copy() if block in shared else values[block])
            shared.add(block)
            if report:
                report.recorder.leave(outputs[-1], report.blocks[block])
        return outputs

    def _accept(self, arrays: Mapping[str, Any]) -> dict[str, Tensor]:
        accepted = {}
        for name, values in arrays.items():
            if name not in self._inputs:
                raise UsageError(f"The graph has no input {name!r}.")
            array, spec = self._machine.xp.asarray(values, order="C"), self._inputs[name]
            if (array.dtype.name, array.shape) != (spec.dtype, spec.shape):
                actual = f"{array.dtype.name}[{','.join(map(str, array.shape))}]"
                raise UsageError(f"The graph's input {name!r} must be {spec}, not {actual}.")
            accepted[name] = array
        return accepted

    def _enter(self, recorder: Recorder, given: Mapping[str, Tensor]) -> dict[str, int]:
        def blocks(arrays: Mapping[str, Tensor]) -> dict[str, int]:
            return {name: recorder.enter(a, self._inputs[name]) for name, a in arrays.items()}

        if self._entered[0] is not recorder:
            self._entered = recorder, blocks(self._weights)
        return self._entered[1] | blocks(given)

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        try:
            return self._machine.empty(shape, dtype)
        except (MemoryError, ValueError) as error:
            raise UsageError(f"The graph does not fit in memory: {error}") from error

    def _run(self, chain: Chain, values: dict[str, Tensor]) -> Tensor:
        first, block, spec = chain[0], chain[-1].block, chain[-1].result
        if block in self.layout.views and first.operator.view:
            return first.operator.view(*first.gather(values.__getitem__), **first.parameters)
        out = (
            self._buffers[block]
            if block in self._buffers
            else self._allocate(spec.shape, spec.dtype)
        )
        if not out.size:
            return out
        if is_attention(chain):
            self._attend(chain, out, values)
            return out
        values.update(dict.fromkeys((call.block for call in chain), out))
        if first.operator.whole is None:
            self._launch(first, out, first.gather(values.__getitem__))
            chain = chain[1:]
        if chain:
            self._run_in_tiles(chain, out, values)
        return out

    def _attend(self, chain: Chain, out: Tensor, values: dict[str, Tensor]) -> None:
        scores, scale, _, mix = chain
        query, key = scores.gather(values.__getitem__)
        factor = np.float64(values[scale.node.inputs[1]].item())
        factor = 1 / factor if scale.node.op == "aten.div" else factor
        call = mix._replace(
            operator=OPERATORS["aten.scaled_dot_product_attention"],
            parameters={"is_causal": False, "scale": float(factor)},
        )
        self._launch(call, out, [query, key.swapaxes(-1, -2), values[mix.node.inputs[1]]])

    def _run_in_tiles(self, chain: Chain, out: Tensor, values: dict[str, Tensor]) -> None:
        """Take each tile through all of the ops while it is in the cache."""
        whole = max(c.operator.whole(out.shape, c.parameters) for c in chain if c.operator.whole)
        spread = self._machine.xp.broadcast_to
        operands = [call.gather(lambda name: spread(values[name], out.shape)) for call in chain]
        # A tile may lack leading dimensions, so dimensions are counted from the end.
        chain = tuple(_from_the_end(call, out.ndim) for call in chain)
        for tile in self._machine.tiles(out.shape, whole):
            for call, arrays in zip(chain, operands, strict=True):
                self._launch(call, out[tile], [a if a is None else a[tile] for a in arrays])

    def _launch(self, call: Call, out: Tensor, operands: list[Any]) -> None:
        """Half precision is computed in single, and rounded once for each node."""
        machine, operator = self._machine, call.operator
        if operator.rounding is None or out.dtype != np.float16:
            operator.kernel(machine, out, *operands, **call.parameters)
            return
        wide = machine.empty(out.shape, np.float32)
        operands = [a if a is None else a.astype(np.float32) for a in operands]
        operator.kernel(machine, wide, *operands, **call.parameters)
        out[...] = wide


@contextmanager
def _numpy_settings() -> Iterator[None]:
    """NaN and overflow are results like any other, as they are on a GPU.

    NumPy copies broadcast rows that are shorter than its buffer, which for a row of 2,048 takes
    longer than the arithmetic.
    """
    before = np.setbufsize(1024)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        np.setbufsize(before)


def _from_the_end(call: Call, rank: int) -> Call:
    if "dim" not in call.parameters:
        return call
    return call._replace(parameters=call.parameters | {"dim": call.parameters["dim"] % rank - rank})


class _Report:
    """Tells a recorder of the nodes that have run, as far as the graph's order allows."""

    def __init__(self, graph: Graph, recorder: Recorder, blocks: dict[str, int]) -> None:
        self.recorder = recorder
        self.blocks = blocks
        self._waiting = list(reversed(graph.nodes))
        self._done: set[str] = set()

    def ran(self, chain: Chain) -> None:
        self._done.update(call.block for call in chain)
        while self._waiting and self._waiting[-1].outputs[0] in self._done:
            node = self._waiting.pop()
            inputs = [self.blocks[block] for block in node.inputs]
            self.blocks[node.outputs[0]] = self.recorder.op(node.form, inputs)
