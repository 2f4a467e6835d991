"""The module and the phase that an op belongs to.

Both are read off the Python stack and the autograd engine. Hooks on modules would slow every call,
and `torch.compile` would trace into them.
"""

import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from opledger.recorder.journal import Journal
from opledger.recorder.patches import require
from opledger.storage.rows import Phase

_MODULE_CALL = require(Module, "_call_impl").__code__
OPTIMIZER_STEP = require(Optimizer, "profile_hook_step")(lambda: None).__code__
_OPTIMIZING = {
    id(OPTIMIZER_STEP),
    # Knowing the functions that a step calls shortens the search, for a third of all ops.
    *(
        id(function.__code__)
        for name, module in list(sys.modules.items())
        if name.startswith("torch.optim.")
        for called, function in vars(module).items()
        if called.startswith(("_single_tensor_", "_multi_tensor_"))
    ),
}
_OPTIM = os.path.dirname(torch.optim.__file__)
_graph_task = require(torch._C, "_current_graph_task_id")
_current_node = require(torch._C, "_current_autograd_node")
_next_node = require(torch._C._autograd, "_get_sequence_nr")
_forward_grad_enabled = require(torch._C, "_is_fwd_grad_enabled")
_caller = sys._getframe
_grad_enabled = torch.is_grad_enabled

_NODES = 1 << 18
"""How many of the latest autograd nodes remember their module."""


def _in_function() -> bool:
    """Whether this is the forward pass of an `autograd.Function`, which switches both modes off."""
    return not _forward_grad_enabled() and not torch.is_inference_mode_enabled()


class _Place(NamedTuple):
    name: str
    forward: int
    backward: int


class Scopes:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._places: dict[int, _Place] = {}
        self._nowhere = self._place("")
        self._optimizer = journal.scope("", Phase.OPTIMIZER)
        self._other = journal.outside
        self._by_node = [self._nowhere.backward] * _NODES
        self._nodes = _next_node()
        self.on_module: Callable[[Module, str], None] = lambda module, name: None
        """Is told of each module, and its name, when it or one that holds it is first called."""

    def current(self, needs_grad: bool, compiled: bool = False) -> int:
        """The scope of the op being run, plus 1 if the op is part of training."""
        if _graph_task() != -1:
            node = _current_node()
            number = node._sequence_nr() if node is not None else -1
            known = 0 <= self._nodes - number <= _NODES
            return (self._by_node[number % _NODES] if known else self._nowhere.backward) + 1

        training = needs_grad and (compiled or _grad_enabled())
        place = self._nowhere
        frame: FrameType | None
        try:
            frame = _caller(3)  # Above the handler and the mode.
        except ValueError:
            frame = None
        while frame is not None:
            code = frame.f_code
            if code is _MODULE_CALL:
                place = self._places.get(id(frame.f_locals["self"])) or self._name(frame)
                break
            # Dynamo runs copies of an optimizer's code.
            is_step = id(code) in _OPTIMIZING or (compiled and code.co_filename.startswith(_OPTIM))
            if is_step and not training:
                return self._optimizer
            frame = frame.f_back
        else:
            if not training:
                return self._other

        # Autograd numbers its nodes as it makes them, so the new ones belong to this module.
        nodes = _next_node()
        if nodes != self._nodes:
            for number in range(max(self._nodes, nodes - _NODES), nodes):
                self._by_node[number % _NODES] = place.backward
            self._nodes = nodes
        return place.forward + training

    def compiled(self) -> int:
        """The scope of a compiled region, which is in an autograd function if it is training."""
        return self.current(_in_function(), compiled=True)

    def _place(self, name: str) -> _Place:
        scope = self._journal.scope
        return _Place(name, scope(name, Phase.FORWARD), scope(name, Phase.BACKWARD))

    def _name(self, frame: FrameType | None) -> _Place:
        """Name the modules being called, and all that they contain, from the outermost in."""
        stack: list[Module] = []
        while frame is not None:
            if frame.f_code is _MODULE_CALL:
                stack.append(frame.f_locals["self"])
            frame = frame.f_back
        place = self._nowhere
        for module in reversed(stack):
            if id(module) not in self._places:
                prefix = ".".join(filter(None, (place.name, type(module).__name__)))
                for name, inner in module.named_modules(prefix=prefix):
                    if id(inner) not in self._places:
                        weakref.finalize(inner, self._places.pop, id(inner), None)
                    self._places[id(inner)] = self._place(name)
                    self.on_module(inner, name)
            place = self._places[id(module)]
        return place
