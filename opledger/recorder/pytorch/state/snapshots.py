"""When parameters and optimizer state are looked at: around steps, at saves, and at their end.

A change can be told from an update only between a look after one step and a look before the next.
Every early step has such a pair. Later ones are chosen by their number, so that all ranks agree.
"""

import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module
from torch.nn.parallel import distributed
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opledger.recorder.patches import Patches, require
from opledger.recorder.pytorch.mode import Mode, keep_from_dynamo
from opledger.recorder.pytorch.scopes import OPTIMIZER_STEP
from opledger.recorder.pytorch.state.outbox import Outbox
from opledger.recorder.pytorch.state.prints import is_capturing, local
from opledger.recorder.pytorch.state.replicas import Replicas, Trained
from opledger.recorder.pytorch.state.stamps import Look, Stamps
from opledger.recorder.pytorch.state.views import Views
from opledger.recorder.watch import blocks_of
from opledger.storage.digests import Snapshot
from opledger.storage.rows import BLOCKS_PER_OP

DENSE, SPARSEST = 32, 128
_SAVES_PER_TIMER = 60
"""Saves that look at everything, and not only at what they save, in one period of the timer."""
_JOINED = 1 << 40

Occasion: TypeAlias = Literal["step", "timer", "save", "end"]
Storages: TypeAlias = list[UntypedStorage | None]
_is_traced = torch.compiler.is_dynamo_compiling


def is_due(steps: int) -> bool:
    """Whether to look after so many steps: each of the first, and then two in each doubling."""
    return steps <= DENSE or not steps % min(1 << steps.bit_length() - 2, SPARSEST)


class _Clock(Trained):
    def __init__(self, optimizer: Optimizer, calls: Mapping[str, int]) -> None:
        super().__init__(calls)
        self.optimizer = weakref.ref(optimizer)
        self.steps = 0
        self.position = 0
        """The steps as all ranks count them. After a `join` they have made different numbers."""
        self.occasion: Occasion | None = "step"
        """Why the next step begins with a look, if it does."""
        self.left = 0
        """Blocks from here on were written after the last step."""
        self.buffers: list[int] = []
        """The ids of the parameters' storages at the last look before a step."""
        self.saved = 0
        self.next_save = 0
        self.timer = time.monotonic()


class Snapshots:
    def __init__(
        self,
        mode: Mode,
        stamps: Stamps,
        replicas: Replicas,
        outbox: Outbox,
        every: float,
        tick: Callable[[], None],
    ) -> None:
        self._mode = mode
        self._journal = mode.target.journal
        self._mark = mode.target.memory.mark
        self._stamps = stamps
        self._views = Views(mode, stamps)
        self._replicas = replicas
        self._outbox = outbox
        self._every = every
        self._tick = tick
        self._clocks: dict[int, _Clock] = {}
        self._modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._unstamped: list[weakref.ref[Module]] = []
        self._ended: list[Callable[[], object]] = []
        self._saving: list[weakref.ref[UntypedStorage]] = []
        self._last_save = -every

    def hook(self, patches: Patches) -> None:
        self._views.hook(patches)
        self._mode.target.scopes.on_module = self._meet_module
        patches.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.callback(register_optimizer_step_post_hook(self._after_step).remove)
        patches.wrap(Optimizer, "add_param_group", self._add_group)
        patches.wrap(distributed.DistributedDataParallel, "__init__", self._replicas.wrap)
        patches.wrap(require(distributed, "_DDPJoinHook"), "post_hook", self._joined)
        # A script's model is often gone before the script ends.
        for kind, end in ((Optimizer, self._end_optimizer), (Module, self._end_module)):
            patches.replace(kind, "__del__", _method(end))

    def saving(self, storage: UntypedStorage) -> None:
        if self._stamps.watch_of(storage):
            self._saving.append(weakref.ref(storage))

    def saved(self) -> None:
        saved, self._saving = [each() for each in self._saving], []
        if not (self._mode.is_on and self._stamps.is_quiet):
            return
        now, clocks = (
            time.monotonic(),
            [c for c in self._clocks.copy().values() if c.steps > c.saved],
        )
        for clock in clocks:  # Saves mostly come at even intervals.
            clock.saved, clock.next_save = clock.steps, 2 * clock.steps - clock.saved
        if clocks and now - self._last_save >= self._every / _SAVES_PER_TIMER:
            self._last_save = now
            self._look_at_all("save", saved)
        elif saved:
            self._log("save", self._stamps.look(saved))
        self._catch_up()

    def close(self) -> None:
        if self._mode.is_on:
            self._look_at_all("end", [])
        self._catch_up()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if _is_traced():
            return None
        clock = self._clock(optimizer)
        if not (clock.occasion or self._views.exposed) or not self._is_own_step():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        # Other optimizers may give a closure arguments or, like SAM, move the weights first.
        is_torchs = str(type(optimizer).step.__module__).startswith("torch.optim.")
        if not (callable(closure) and is_torchs):
            self._look_before(optimizer, clock)
            return None

        def then_look() -> Any:
            """The forward and backward passes are in the closure, and the update follows it."""
            loss = closure()
            self._look_before(optimizer, clock)
            return loss

        if len(args) > 1:
            return (args[0], then_look, *args[2:]), kwargs
        return args, kwargs | {"closure": then_look}

    def _look_before(self, optimizer: Optimizer, clock: _Clock) -> None:
        self._stamps.trains_here()
        occasion, clock.occasion = clock.occasion, None
        if occasion is None:
            self._stamps.look(self._views.storages())
            return
        storages, parameters = self._storages(optimizer, clock, occasion), _parameters(optimizer)
        clock.buffers = list(map(id, storages[: len(parameters)]))
        look = self._stamps.look(storages)
        self._log(occasion, look)
        self._replicas.log(clock, parameters, look, 2 * clock.position + 1, clock.steps)
        self._catch_up()

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _is_traced() or not self._is_own_step():
            return
        clock, now = self._clock(optimizer), time.monotonic()
        clock.steps += 1
        clock.position += 1
        clock.left = self._journal.append(b"", 0) * BLOCKS_PER_OP
        self._stamps.trains_here()
        self._replicas.stepped(clock)
        clock.occasion = "step" if is_due(clock.position % _JOINED) else None
        if now - clock.timer >= self._every:
            clock.occasion, clock.timer = "timer", now
        if clock.steps == clock.next_save:
            self._stamps.look(self._storages(optimizer, clock, "save"))
        elif clock.occasion:
            self._stamps.look(self._storages(optimizer, clock, clock.occasion))
        elif self._views.exposed:
            self._stamps.look(self._views.storages())
        self._catch_up()

    def _is_own_step(self) -> bool:
        """False for an optimizer that another one steps, as ZeRO does on its own shard."""
        frame: Any = sys._getframe(3)  # Above the hook and the step that called it.
        while frame is not None and frame.f_code is not OPTIMIZER_STEP:
            frame = frame.f_back
        return frame is None and self._mode.is_on and not is_capturing()

    def _storages(self, optimizer: Optimizer, clock: _Clock, occasion: Occasion) -> Storages:
        """Early steps leave out the state, which is twice as large, and what is frozen."""
        storages = self._watch(_parameters(optimizer))
        if occasion != "step" or clock.steps == 1 or clock.position % _JOINED > DENSE:
            storages += self._state(optimizer)
        unstamped, self._unstamped = self._unstamped, []
        modules = self._modules.values() if occasion == "timer" else (each() for each in unstamped)
        return storages + self._of_modules(modules) + [*self._views.storages()]

    def _watch(self, tensors: Iterable[Any], name: str = "") -> Storages:
        storages = [self._stamps.watch(tensor, name) for tensor in tensors]
        for storage in storages:
            if storage is not None:
                self._views.meet(storage)
        return storages

    def _state(self, optimizer: Optimizer) -> Storages:
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        return [
            storage
            for state in states
            for key, value in state.items()
            if isinstance(value, Tensor)
            for storage in self._watch([value], f"{type(optimizer).__name__}'s {key}")
        ]

    def _of_modules(self, modules: Iterable[Module | None]) -> Storages:
        return [
            storage
            for module in list(modules)
            # One that is being freed has lost its name, and can still be reached.
            if module is not None and (prefix := self._names.get(id(module))) is not None
            for name, parameter in list(vars(module).get("_parameters", {}).items())
            if parameter is not None
            for storage in self._watch([parameter], f"{prefix}.{name}")
        ]

    def _look_at_all(self, occasion: Occasion, others: Storages) -> None:
        clocks = [(clock.optimizer(), clock) for clock in self._clocks.copy().values()]
        trained = [(optimizer, clock) for optimizer, clock in clocks if optimizer and clock.steps]
        others += self._of_modules(self._modules.values())
        self._look_at_rest(occasion, trained, [*others, *self._views.storages()])

    def _look_at_rest(
        self, occasion: Occasion, trained: list[tuple[Optimizer, _Clock]], others: Storages
    ) -> None:
        """Between steps one rank alone may swap in other weights, so those are not compared."""
        weights = [self._watch(_parameters(optimizer)) for optimizer, _ in trained]
        states = [self._state(optimizer) for optimizer, _ in trained]
        look = self._stamps.look([each for part in (*weights, *states, others) for each in part])
        self._log(occasion, look)
        for (optimizer, clock), storages in zip(trained, weights, strict=True):
            newest = max((max(blocks_of(storage, self._mark)) for storage in storages), default=0)
            is_as_left = newest < clock.left and list(map(id, storages)) == clock.buffers
            if is_as_left and self._stamps.is_quiet:
                number = 2 * clock.position
                self._replicas.log(clock, _parameters(optimizer), look, number, clock.steps)

    def _log(self, occasion: Occasion, look: Look) -> None:
        prints, counts = look.prints, (len(look.storages), look.compared, look.skipped)
        if any(counts):
            digest = self._outbox.digest
            self._outbox.later([prints], lambda: Snapshot(occasion, digest(prints.values), *counts))

    def _catch_up(self) -> None:
        while self._ended and self._mode.is_on:
            self._ended.pop()()
        self._stamps.report()
        self._tick()

    def _clock(self, optimizer: Optimizer) -> _Clock:
        clock = self._clocks.get(id(optimizer))
        if clock is None or clock.optimizer() is not optimizer:
            clock = self._clocks[id(optimizer)] = _Clock(optimizer, self._replicas.calls)
        return clock

    def _add_group(self, add: Callable[..., None], optimizer: Optimizer, param_group: Any) -> None:
        add(optimizer, param_group)
        if not _is_traced():
            self._clock(optimizer)
            storages = self._watch(param_group["params"])
            if self._mode.is_on:
                self._stamps.look(storages)

    def _meet_module(self, module: Module, name: str) -> None:
        if id(module) not in self._modules and vars(module).get("_parameters"):
            self._modules[id(module)], self._names[id(module)] = module, name
            self._of_modules([module])
            if len(self._unstamped) > 2 * len(self._modules):
                self._unstamped = [each for each in self._unstamped if each() is not None]
            self._unstamped.append(weakref.ref(module))

    def _joined(self, post_hook: Callable[..., None], hook: Any, *args: Any, **kwargs: Any) -> None:
        post_hook(hook, *args, **kwargs)
        joined = set(map(id, hook.ddp.parameters()))
        for clock in self._clocks.copy().values():
            if (optimizer := clock.optimizer()) and joined & set(map(id, _parameters(optimizer))):
                clock.position = (clock.position // _JOINED + 1) * _JOINED + DENSE
                clock.occasion, clock.left = "step", 0

    def _end_optimizer(self, optimizer: Optimizer) -> None:
        clock = self._clocks.pop(id(optimizer), None)
        if clock and clock.steps and hasattr(optimizer, "param_groups"):
            self._at_end(lambda: self._look_at_rest("end", [(optimizer, clock)], []))

    def _end_module(self, module: Module) -> None:
        if self._names.pop(id(module), None) is None:
            return
        plain = [local(parameter) for parameter in vars(module).get("_parameters", {}).values()]
        storages = [tensor.untyped_storage() for tensor in plain if tensor is not None]
        stamped = [s for s in storages if (watch := self._stamps.watch_of(s)) and watch.prints]
        if stamped:
            self._at_end(lambda: self._stamps.look(stamped))

    def _at_end(self, look: Callable[[], object]) -> None:
        """The collector may run inside an op, which has written values and not yet blocks."""
        if self._mode.is_on:
            look()
        else:
            self._ended.append(look)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _method(function: Callable[[Any], None]) -> Callable[[Any], None]:
    def method(self: Any) -> None:
        function(self)

    keep_from_dynamo(method)
    return method
