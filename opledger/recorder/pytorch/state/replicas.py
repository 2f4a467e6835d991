"""The parameters that DDP, or a DTensor's placements, declare to be the same on several ranks."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from blake3 import blake3
from torch import Tensor
from torch.nn import Embedding, EmbeddingBag
from torch.nn.parallel import DistributedDataParallel

from opledger.recorder.journal import Journal
from opledger.recorder.pytorch.collectives import Group, group_of
from opledger.recorder.pytorch.state.outbox import Outbox
from opledger.recorder.pytorch.state.prints import Prints, Span, local, span_of
from opledger.recorder.pytorch.state.stamps import Look, Stamps
from opledger.storage.digests import Replica

_AVERAGING_HOOKS = tuple(
    f"torch.distributed.algorithms.ddp_comm_hooks.{name}"
    for name in ("default_hooks", "powerSGD_hook", "quantization_hooks")
)
"""The modules whose hooks give every rank the same gradient."""


class Wrapped:
    """A model in DDP. It is `loose` once ranks may have been given different gradients."""

    def __init__(self, ddp: DistributedDataParallel, group: Group, calls: int) -> None:
        self.ddp = weakref.ref(ddp)
        self.stream = group.stream
        self.calls = calls
        self.loose = False
        tables = (each for each in ddp.modules() if isinstance(each, Embedding | EmbeddingBag))
        self.apart = {id(each._parameters.get("weight")) for each in tables if each.max_norm}
        """Tables whose forward pass rescales the rows that this rank looks up."""


class Trained:
    """What one optimizer has replicated."""

    def __init__(self, calls: Mapping[str, int]) -> None:
        self.earlier = dict(calls)
        """How far each stream had come when the optimizer was made."""
        self.calls: dict[Wrapped, int] = {}
        """How far each model's stream had come at the last step."""
        self.series: dict[tuple[str, str], str] = {}
        self.streams: dict[tuple[Any, int], str | None] = {}


class Replicas:
    def __init__(
        self, journal: Journal, stamps: Stamps, outbox: Outbox, calls: Mapping[str, int]
    ) -> None:
        self._journal = journal
        self._stamps = stamps
        self._outbox = outbox
        self.calls = calls
        self._models: weakref.WeakKeyDictionary[Any, Wrapped] = weakref.WeakKeyDictionary()
        self._labels: Counter[tuple[str, str]] = Counter()

    def wrap(self, init: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        init(ddp, *args, **kwargs)
        group = group_of(ddp.process_group)
        if len(group.ranks) > 1 and group.is_inside(self._journal):
            self._models[ddp] = Wrapped(ddp, group, self.calls.get(group.stream, 0))
            self._mark()

    def stepped(self, trained: Trained) -> None:
        """A step on gradients that were not averaged takes replicas apart, maybe on purpose."""
        for model, before in trained.calls.items():
            ddp, now = model.ddp(), self.calls.get(model.stream, 0)
            if ddp is None or now == before or not ddp.require_forward_param_sync:
                model.loose = True
            trained.calls[model] = now

    def log(
        self, trained: Trained, parameters: Sequence[Tensor], look: Look, number: int, steps: int
    ) -> None:
        """`look` has just been taken, and most parameters are buffers in it."""
        self._mark()
        sets: defaultdict[str, list[tuple[Any, Span]]] = defaultdict(list)
        loose: set[str] = set()
        for parameter in parameters if self._journal.devices > 1 else ():
            if not parameter.requires_grad or (span := _dense_span(parameter)) is None:
                continue
            watch = self._stamps.watch_of(span.storage)
            assert watch
            for stream in self._replicated_over(trained, parameter):
                sets[stream].append(((watch.name, *parameter.shape), span))
            model, index = watch.replica or (None, 0)
            # A wrapper that was gone before this optimizer's first step declares nothing.
            if model and (model in trained.calls or model.ddp() is not None):
                before = max(model.calls, trained.earlier.get(model.stream, 0))
                trained.calls.setdefault(model, before)
                sets[model.stream].append(((str(index), span.start, span.end), span))
                if not _averages(model):
                    loose.add(model.stream)

        known = {id(storage): at for at, storage in enumerate(look.storages)}
        for stream, members in sets.items():
            series = self._series(trained, stream, sorted(name for name, _ in members))
            row = partial(Replica, series, number, steps, members[0][1].storage.device.type)
            self._send([span for _, span in members], look.prints, known, row, stream in loose)

    def _send(
        self,
        spans: list[Span],
        prints: Prints,
        known: dict[int, int],
        row: Callable[[int, bool], Replica],
        loose: bool,
    ) -> None:
        places, others = [], []
        for span in spans:
            if id(span.storage) in known and span.end - span.start == span.storage.nbytes():
                places.append(known[id(span.storage)])
            else:
                others.append(span)
        more = Prints(others)

        def make() -> Replica:
            values = [*map(prints.values.__getitem__, places), *more.values]
            return row(self._outbox.digest(sorted(values)), loose)

        self._outbox.later([prints, more], make)

    def _series(self, trained: Trained, stream: str, names: list[Any]) -> str:
        """A name that the same parameters have on every member, whatever else a rank trains."""
        key = stream, blake3(repr(names).encode()).hexdigest(4)
        if key not in trained.series:
            self._labels[key] += 1
            trained.series[key] = f"{key[1]}.{self._labels[key]}/{stream}"
        return trained.series[key]

    def _mark(self) -> None:
        """Each time, as a parameter may be given new memory. Ignored ones are not in this list."""
        for ddp, model in list(self._models.items()):
            for index, parameter in reversed(list(enumerate(ddp._module_parameters))):
                storage = None if id(parameter) in model.apart else self._stamps.watch(parameter)
                if storage is not None and (watch := self._stamps.watch_of(storage)):
                    watch.replica = model, index

    def _replicated_over(self, trained: Trained, parameter: Any) -> Iterable[str]:
        for dim, placement in enumerate(getattr(parameter, "placements", ())):
            if not placement.is_replicate():
                continue
            if (key := (parameter.device_mesh, dim)) not in trained.streams:
                trained.streams[key] = None
                with suppress(RuntimeError, ValueError, KeyError):  # Its groups are destroyed.
                    group = group_of(parameter.device_mesh.get_group(dim))
                    if len(group.ranks) > 1 and group.is_inside(self._journal):
                        trained.streams[key] = group.stream
            if stream := trained.streams[key]:
                yield stream


def _dense_span(parameter: Tensor) -> Span | None:
    """Replicas have the same strides, so one in another memory format counts too."""
    plain = local(parameter)
    if plain is None or plain.is_contiguous():
        return span_of(parameter)
    storage = plain.untyped_storage()
    return Span(storage, 0, plain.nbytes) if plain.nbytes == storage.nbytes() else None


def _averages(model: Wrapped) -> bool:
    hooks = [getattr(hook, "func", hook) for hook, _ in getattr(model.ddp(), "_comm_hooks", ())]
    model.loose |= any(getattr(hook, "__module__", "") not in _AVERAGING_HOOKS for hook in hooks)
    return not model.loose
