"""Digests of what sampled calls send and receive.

An output is not valid when its op returns, and nothing here waits. It is read when the script has
waited for it or, where the wait is in C++ as DDP's is, just before the first op that reads it.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage

from opledger.recorder.patches import Patches, require
from opledger.recorder.pieces import Pieces
from opledger.recorder.pytorch.collectives import Logged
from opledger.recorder.pytorch.mode import Mode
from opledger.recorder.pytorch.state import parts
from opledger.recorder.pytorch.state.outbox import Outbox
from opledger.recorder.pytorch.state.parts import Taken
from opledger.recorder.pytorch.state.prints import (
    Span,
    is_capturing,
    local,
    on_host,
    span_of,
)
from opledger.recorder.pytorch.state.stamps import Stamps
from opledger.recorder.watch import blocks_of
from opledger.storage.digests import COMPARABLE, Message
from opledger.storage.rows import Call

DENSE, SPARSEST = 512, 64
"""All of a stream's first calls are sampled. Then the share falls, down to one in so many."""
_FOLLOWED = 256
"""Calls in flight that are kept track of."""
_graph_task = require(torch._C, "_current_graph_task_id")
_GOLDEN, _WORD = 0x9E3779B97F4A7C15, 1 << 64
_QUEUED, _DONE = object(), object()
"""In place of a work: before a batch of calls has been issued, and once the work is let go."""


def is_sampled(number: int, offset: int) -> bool:
    """The same on all members. Multiples of the golden ratio keep step with no training loop."""
    return (number * _GOLDEN + offset) % _WORD * min(number, DENSE * SPARSEST) < DENSE * _WORD


class _Flight:
    """A call whose outputs are not known to be valid yet. It keeps no memory alive."""

    def __init__(
        self, spans: list[Span], mark: str, receive: Callable[[list[Span]], None] | None
    ) -> None:
        self.spans = [(weakref.ref(storage), start, end) for storage, start, end in spans]
        self.blocks = [_blocks(span, mark) for span in spans]
        self.is_remote = not on_host(spans[0].storage)
        self.work: Any = None
        self.receive = receive

    @property
    def is_done(self) -> bool:
        """Gloo completes a future before its work, and NCCL long before the data is there."""
        work = self.work  # Another thread may let go of it.
        if work is _QUEUED:
            return False
        if work is None or work is _DONE or work.is_completed():
            return True
        with suppress(RuntimeError):
            return not self.is_remote and work.get_future().done()
        return False


class _Awaited(Pieces):
    """A buffer's blocks while it holds a sampled output. Reading it leaves the hot path."""

    __slots__ = ("flights", "on_read")

    def __init__(self, state: int | Pieces, on_read: Callable[[_Flight], None]) -> None:
        super().__init__(0 if isinstance(state, Pieces) else state)
        if isinstance(state, Pieces):
            self.starts, self.blocks = state.starts, state.blocks
        self.flights: list[tuple[int, int, _Flight]] = []
        self.on_read = on_read

    def read(self, start: int, end: int) -> list[int]:
        for low, high, flight in list(self.flights):
            if low < end and start < high:
                self.on_read(flight)
        return super().read(start, end)


class _Thread(threading.local):
    is_calling = False
    batch: list[_Flight] | None = None


class Messages:
    def __init__(
        self, mode: Mode, stamps: Stamps, outbox: Outbox, tick: Callable[[], None]
    ) -> None:
        self._memory = mode.target.memory
        self._mark = mode.target.memory.mark
        self._stamps = stamps
        self._outbox = outbox
        self._tick = tick
        self._offset = outbox.digest([DENSE]) << 3
        self._flights: dict[_Flight, None] = {}
        self._unwaited = f"{self._mark}_unwaited"
        self._lock = threading.RLock()
        self._thread = _Thread()
        self._calls: dict[str, int] = {}
        """On each stream, with the tags of messages taken together."""
        self.in_backward: Counter[str] = Counter()
        """Those that may have averaged gradients, unlike one that sums a loss for the log."""

    def hook(self, patches: Patches) -> None:
        patches.wrap(dist.ProcessGroup, "_start_coalescing", self._start_batch)
        patches.wrap(dist.ProcessGroup, "_end_coalescing", self._end_batch)

    @contextmanager
    def logging(self) -> Iterator[None]:
        self._tick()
        self._thread.is_calling = True
        try:
            yield
        finally:
            self._thread.is_calling = False

    def begin(self, logged: Logged) -> Callable[[Any, list[Tensor]], None]:
        call, sample = logged.call, None
        if isinstance(call, Call):
            name = call.stream.partition("#")[0]
            number = self._calls[name] = self._calls.get(name, 0) + 1
            self.in_backward[name] += _graph_task() != -1
            is_comparable = call.kind in COMPARABLE and len(logged.group.ranks) > 1
            if is_comparable and is_sampled(number, self._offset) and not is_capturing():
                sample = self._take(logged, call)
        return partial(self._made, logged, sample)

    def waited(self, work: Any) -> None:
        for flight in list(self._flights):
            if flight.work is work:
                self._land(flight)

    def wait_tensor(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = torch.ops._c10d_functional.wait_tensor.default._op(*args, **kwargs)
        if (span := span_of(result)) and (flight := getattr(span.storage, self._unwaited, None)):
            delattr(span.storage, self._unwaited)
            self._land(flight)
        return result

    def let_go(self) -> None:
        """A work holds its call's tensors, so none is kept once it is done.

        A device's output is left for its first reader: the stream that goes on to change it need
        not wait for the one that is current now.
        """
        for flight in self._done():
            if flight.is_remote and flight.receive:
                flight.work = _DONE
            else:
                self._land(flight)

    def close(self) -> None:
        with suppress(RuntimeError):
            for flight in self._done():
                self._land(flight)
        for flight in list(self._flights):
            self._land(flight, is_valid=False)

    def _done(self) -> list[_Flight]:
        flights = list(self._flights) if self._flights and not is_capturing() else []
        return [flight for flight in flights if flight.work is not None and flight.is_done]

    def _start_batch(self, start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        start(*args, **kwargs)
        self._thread.batch = []

    def _end_batch(self, end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """NCCL issues a batch's calls only now. Their own works, if they had any, say nothing."""
        flights, self._thread.batch = self._thread.batch or [], None
        work = end(*args, **kwargs)
        for flight in flights:
            flight.work = work
            if work is None:
                self._land(flight)
        return work

    def _take(self, logged: Logged, call: Call) -> Callable[[list[Span]], None] | None:
        """Fingerprint a call's inputs. Gives what takes its outputs, once they are valid."""
        inputs, seq, group = _spans(logged.inputs), logged.seq, logged.group
        if inputs is None or not (logged.inputs or logged.outputs):
            return None
        device, count = (logged.inputs or logged.outputs)[0].device.type, len(inputs)
        named = {key: logged.named[key] for key in parts.ARGUMENTS if key in logged.named}
        try:
            sent = parts.sent(call, group, named, inputs)
        except ValueError:
            return None  # The call itself will refuse these arguments.
        # A device may chain calls without waiting, and then this input is not there yet.
        remote = (storage for storage, _, _ in inputs if not on_host(storage))
        if sent and any(self._stamps.is_in_flight(storage, logged.read) for storage in remote):
            return None
        given, outbox = Taken(sent), self._outbox

        def receive(outputs: list[Span]) -> None:
            with suppress(ValueError):
                got = Taken(parts.received(call, group, named, outputs, count))
                row = partial(Message, call.stream, seq, device)
                outbox.later(
                    [given.prints, got.prints],
                    lambda: row(*parts.digests(given, got, outbox.digest)),
                )

        return receive

    def _made(
        self,
        logged: Logged,
        receive: Callable[[list[Span]], None] | None,
        result: Any,
        made: list[Tensor],
    ) -> None:
        tensors, is_watched = made or logged.outputs, False
        for plain in map(local, tensors):
            if plain is not None:
                storage = plain.untyped_storage()
                setattr(storage, self._stamps.called, max(blocks_of(storage, self._mark)))
                is_watched = is_watched or self._stamps.watch_of(storage) is not None
        if receive and isinstance(logged.call, Call) and not logged.call.takes:
            receive([])
        elif (receive or is_watched) and (outputs := _spans(tensors)):
            flight = _Flight(outputs, self._mark, receive)
            with self._lock:
                self._follow(flight, outputs, result, logged.op.startswith("c10d."))

    def _follow(self, flight: _Flight, outputs: list[Span], result: Any, has_work: bool) -> None:
        if len(self._flights) >= _FOLLOWED:
            self._land(next(iter(self._flights)), is_valid=False)
        self._flights[flight] = None
        if not has_work:
            for span in outputs:
                setattr(span.storage, self._unwaited, flight)
            return
        boxed = result[-1] if isinstance(result, tuple) else result
        flight.work = dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else boxed
        if self._thread.batch is not None:
            flight.work = _QUEUED
            self._thread.batch.append(flight)
        if flight.work is None:  # It ran in line, on this stream.
            self._land(flight)
        elif flight.receive:
            self._memory.awaited.add(flight)
            for storage, start, end in (span for span in outputs if span.start < span.end):
                if not isinstance(state := getattr(storage, self._mark, 0), _Awaited):
                    setattr(storage, self._mark, state := _Awaited(state, self._read))
                state.flights.append((start, end, flight))

    def _read(self, flight: _Flight) -> None:
        """On a device, an op's stream has waited for the call. A further call's need not have."""
        if flight.is_done or (flight.is_remote and not self._thread.is_calling):
            self._land(flight)

    def _land(self, flight: _Flight, is_valid: bool = True) -> None:
        with self._lock:  # Another thread may be about to change the output.
            if self._flights.pop(flight, True) is not None:
                return
            flight.work = None
            spans = [Span(s, *rest) for ref, *rest in flight.spans if (s := ref()) is not None]
            is_intact = [_blocks(span, self._mark) for span in spans] == flight.blocks
            is_intact &= all(span.end <= span.storage.nbytes() for span in spans)
            if is_valid and is_intact and flight.receive and not is_capturing():
                flight.receive(spans)
            self._memory.awaited.discard(flight)
            for span in spans:
                self._release(span.storage, flight, is_valid)

    def _release(self, storage: UntypedStorage, flight: _Flight, is_valid: bool) -> None:
        called = getattr(storage, self._stamps.called, None)
        if is_valid and any(called in blocks for blocks in flight.blocks):
            delattr(storage, self._stamps.called)
        if isinstance(state := getattr(storage, self._mark, None), _Awaited):
            state.flights = [each for each in state.flights if each[2] is not flight]
            if not state.flights and len(state.blocks) == 1 and state.blocks[0]:
                setattr(storage, self._mark, state.blocks[0])


def _spans(tensors: list[Tensor]) -> list[Span] | None:
    spans = [span for tensor in tensors if (span := span_of(tensor)) is not None]
    return spans if len(spans) == len(tensors) else None


def _blocks(span: Span, mark: str) -> list[int]:
    state = getattr(span.storage, mark, 0)
    if span.start == span.end:
        return []
    return Pieces.read(state, span.start, span.end) if isinstance(state, Pieces) else [state]
