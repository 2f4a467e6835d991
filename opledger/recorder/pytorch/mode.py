"""The dispatch mode through which every op passes, on every thread."""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, ClassVar

import torch
from torch._library import simple_registry
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode

from opledger.recorder.journal import Journal
from opledger.recorder.memory import Memory
from opledger.recorder.patches import Patches, require
from opledger.recorder.pytorch import signals
from opledger.recorder.pytorch.handlers import Handlers, unmasked
from opledger.recorder.pytorch.ops import Handler, Target
from opledger.recorder.pytorch.roles import name_of
from opledger.recorder.pytorch.scopes import Scopes
from opledger.recorder.pytorch.spot.sampler import Sampler
from opledger.recorder.pytorch.tensors import wraps_others
from opledger.recorder.tape import Tape, TapeMemory

_push = require(torch._C, "_push_on_torch_dispatch_stack")
_pop = require(torch._C, "_pop_torch_dispatch_stack")
_depth = require(torch._C, "_len_torch_dispatch_stack")
_mode_at = require(torch._C, "_get_dispatch_stack_at")
_eval_frame = require(torch._C._dynamo, "eval_frame")

_NO_DISPATCH = require(torch._C, "_disabled_torch_dispatch_impl")
_NO_KEYWORDS: dict[str, Any] = {}


def keep_from_dynamo(function: Callable[..., Any]) -> None:
    """Have `torch.compile` leave a function or a class's methods, and all they call, alone."""
    if isinstance(function, type):
        for method in filter(inspect.isfunction, vars(function).values()):
            keep_from_dynamo(inspect.unwrap(method))
        return
    skip = require(_eval_frame, "_FrameAction").SKIP
    _eval_frame.set_code_exec_strategy(
        function.__code__, _eval_frame._FrameExecStrategy(skip, skip)
    )


def active_modes() -> list[TorchDispatchMode]:
    """This thread's dispatch modes, the innermost last."""
    return [_mode_at(at) for at in range(_depth())]


def _swap(old: list[TorchDispatchMode], new: list[TorchDispatchMode]) -> None:
    for _ in old:
        _pop(None)
    for mode in new:
        _push(mode)


class Mode(TorchDispatchMode):
    """Hands each op to its handler."""

    supports_higher_order_operators = True

    def __init__(self, target: Target) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.target = target
        self.handlers = Handlers(target, self.within)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """True would import Dynamo, and add a wrapper that costs more than the whole recorder."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """False would make every compiled function run eagerly."""
        return True

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        for kind in types:
            if kind is FakeTensor:
                if self.target.ignored:
                    return func(*args, **kwargs or _NO_KEYWORDS)
            elif kind is not torch.Tensor and kind.__torch_dispatch__ is not _NO_DISPATCH:
                if kind is FunctionalTensor:  # Only its own mode can run it, while tracing.
                    return func(*args, **kwargs or _NO_KEYWORDS)
                if wraps_others(kind, args, kwargs):
                    # It turns this into ops on its plain tensors, which come back here.
                    return NotImplemented
        # By id, since an op's own hash is written in Python.
        handler = self._by_id.get(id(func))
        if handler is None:
            handler = self._by_id[id(func)] = self._handlers[func]
        return handler(args, kwargs or _NO_KEYWORDS)

    @property
    def handlers(self) -> Mapping[Any, Handler]:
        """They keep their ops alive, and so their ids unique."""
        return self._handlers

    @handlers.setter
    def handlers(self, handlers: Mapping[Any, Handler]) -> None:
        self._handlers = handlers
        self._by_id: dict[int, Handler] = {}

    @property
    def is_on(self) -> bool:
        """Whether this thread's ops come here."""
        return self in active_modes()

    def within(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function so that its ops are recorded, on whatever thread."""
        if self.is_on:
            return function(*args, **kwargs)
        _push(self)
        try:
            return function(*args, **kwargs)
        finally:
            _pop(None)

    def without(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function so that its ops are not recorded. Other modes stay as they are."""
        modes = active_modes()
        if self not in modes:
            return function(*args, **kwargs)
        inner = modes[modes.index(self) + 1 :]
        _swap([self, *inner], inner)
        try:
            return function(*args, **kwargs)
        finally:
            _swap(inner, [self, *inner])

    def onto_tape(self, tape: Tape, ignored: type | None) -> tuple[Target, TapeMemory]:
        journal = self.target.journal.onto(tape)
        memory = TapeMemory(journal)
        return Target(journal, memory, self.target.scopes, ignored), memory


def op_in(frame: FrameType) -> str | None:
    """The op that a call of `Mode.__torch_dispatch__` is running, unless it only wraps a kernel."""
    func = frame.f_locals["func"]
    if isinstance(func, OpOverload):
        return name_of(func)
    return None if func.name().startswith("triton_") else f"higher_order.{func.name()}"


def not_diverted(values: Any) -> None:
    return None


class RecordingMode(Mode):
    """The mode that stays on for the whole workload."""

    _latest: ClassVar[Callable[[], "RecordingMode | None"]] = lambda: None

    @classmethod
    def onto(cls, journal: Journal, memory: Memory, sampler: Sampler | None) -> "RecordingMode":
        """Threads keep the mode of the recording that started them, so that one is used again."""
        target, mode = Target(journal, memory, Scopes(journal), sampler=sampler), cls._latest()
        if mode is None or mode.is_on:
            cls._latest = weakref.ref(mode := cls(target))
        else:
            mode.target, mode.diverted = target, not_diverted
            mode.handlers = Handlers(target, mode.within)
        return mode

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.diverted: Callable[[Any], Target | None] = not_diverted
        """Where an op on some values goes instead of the log, while a CUDA graph is captured."""

    def hook(self, patches: Patches) -> None:
        keep_from_dynamo(Mode.__torch_dispatch__)
        self.__enter__()  # type: ignore[no-untyped-call]
        patches.callback(self._stop)
        # PyTorch asks, in Python and for every op, whether someone has a rule for this mode.
        find_rule = require(simple_registry, "find_torch_dispatch_rule")
        patches.replace(
            simple_registry,
            "find_torch_dispatch_rule",
            lambda op, kind: None if kind is RecordingMode else find_rule(op, kind),
        )
        keep_from_dynamo(simple_registry.find_torch_dispatch_rule)
        signals.hook({Mode.__torch_dispatch__.__code__, Mode.without.__code__}, patches)
        patches.wrap(threading.Thread, "_bootstrap_inner", self._run_thread)
        # Callbacks run on threads that a communication backend made.
        for name in ("then", "add_done_callback"):
            patches.wrap(torch._C.Future, name, self._add_callback)
        assert isinstance(self.handlers, Handlers)
        self.handlers.collectives.hook(patches)
        if threading.current_thread() is not threading.main_thread():
            self.target.journal.note("unrecorded", "The main thread")
        if _other_user_threads().difference(self._threads):
            self.target.journal.note("unrecorded", "A thread that started before recording")

    def _run_thread(self, run: Callable[..., Any], thread: threading.Thread) -> None:
        self._threads.add(thread)
        self.within(run, thread)

    def _add_callback(self, add: Callable[..., Any], future: Any, callback: Any) -> Any:
        return add(future, lambda done: self.within(callback, done))

    def _stop(self) -> None:
        # Threads that are still running keep the mode, which until it is reused only runs ops.
        self.handlers = _Unrecorded()
        if active_modes()[-1:] == [self]:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _other_user_threads() -> set[threading.Thread]:
    """Libraries do their housekeeping on daemon threads, so few of those count."""
    threads = set(threading.enumerate()) - {threading.current_thread(), threading.main_thread()}
    if compiler := sys.modules.get("torch._inductor.async_compile"):
        pool = compiler.AsyncCompile.pool
        threads -= pool()._threads if pool.cache_info().currsize else set()

    def is_users(thread: threading.Thread) -> bool:
        module = getattr(getattr(thread, "_target", None) or thread, "__module__", None)
        if thread.daemon:
            return module in ("__main__", "multiprocessing.pool")
        return not thread.name.startswith("opledger")

    return set(filter(is_users, threads))


class _Unrecorded(dict[Any, Handler]):
    def __missing__(self, func: Any) -> Handler:
        run = unmasked(func) if isinstance(func, OpOverload) else func
        self[func] = lambda args, kwargs: run(*args, **kwargs)
        return self[func]
