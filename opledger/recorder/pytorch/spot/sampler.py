"""Choosing ops after they have been sent to the device, and logging how their samples fare.

Whatever goes wrong in here, the workload goes on, and the op counts as not checked.
"""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from opledger.graph import Category, Form, count
from opledger.graph.spot import Sample, judge
from opledger.graph.spot.precision import FORMATS
from opledger.recorder.journal import Journal
from opledger.recorder.memory import Memory
from opledger.recorder.pytorch.races import being_written, is_shared
from opledger.recorder.pytorch.roles import Roles
from opledger.recorder.pytorch.spot import attention, convolutions, products, rows
from opledger.recorder.pytorch.spot.cut import Cut
from opledger.recorder.pytorch.tensors import tensors_in
from opledger.recorder.pytorch.unseen import unseen
from opledger.storage.samples import digest_and_keep, excess_of
from opledger.storage.sampling import CHECK, Pace, SpotCheck, draws
from opledger.storage.settings import Settings

PLANS = {**products.PLANS, **convolutions.PLANS, **attention.PLANS, **rows.PLANS}
WINDOW = 1 << 12
"""Ops whose draws are made together."""
EARLY = 100
"""After `n` ops the rate is at least `(EARLY / n) ** 1.5`, so that a short run is checked too."""
_MEMORY = 0.95
"""How much the mean FLOPs of an op remember of each earlier window."""
_IN_FLIGHT = 256


class Weighted(int):
    """A site that knows its FLOPs, or 0 if it cannot be checked."""

    flops = 0
    weight = 0.0
    """Its FLOPs, but infinite until the first product of this form has been checked."""


class _Pending(NamedTuple):
    seq: int
    op: str
    cut: Cut
    is_steady: Callable[[], bool]
    arrived: torch.cuda.Event


class Sampler:
    """The handlers call `look` if `seq >= end or site.weight > bars[seq % WINDOW]`, and before
    that add the site's FLOPs to `total`."""

    def __init__(self, journal: Journal, memory: Memory, settings: Settings) -> None:
        self._journal = journal
        self._memory = memory
        self._settings = settings
        self._lock = threading.RLock()
        self._pending: deque[_Pending] = deque()
        self._pace = 0
        self._draws = np.zeros(WINDOW)
        self._forgotten = 0.0  # ops whose FLOPs have faded from the total
        self._bars = np.zeros(WINDOW)
        self.bars = self._bars.data
        self.end = 0
        self.total = 0.0

    @staticmethod
    def covers(roles: Roles) -> bool:
        """An op that updates an argument has destroyed what it would be checked against."""
        if roles.writes:
            return roles.op in products.PLANS and set(roles.writes).isdisjoint(roles.reads)
        return roles.op in PLANS

    def define(
        self, key: Any, roles: Roles, form: Form, values: Sequence[Any], result: Any
    ) -> Weighted:
        counted, outputs = count(form), tensors_in(result)
        tensors = [*tensors_in(values), *outputs]
        checkable = bool(
            counted.flops
            and form.results[0].dtype in FORMATS
            and (outputs[0].is_floating_point() or counted.category is Category.TENSOR_MATH)
            and not any(isinstance(value, complex) for value in values)
            and all(map(_is_readable, tensors))
            and PLANS[roles.op].fits(dict(zip(roles.names, values, strict=True)))
        )
        site = Weighted(self._journal.define(key, form, len(outputs), None, counted, checkable))
        site.flops = counted.flops * checkable
        is_product = checkable and counted.category is Category.TENSOR_MATH
        site.weight = math.inf if is_product else float(site.flops)
        self._journal.sites[key] = site
        return site

    def look(
        self,
        seq: int,
        site: Weighted,
        roles: Roles,
        values: Sequence[Any],
        result: Any,
        blocks: Sequence[int],
    ) -> None:
        """`blocks` are those that its operands held before it ran."""
        with self._lock:
            if seq >= self.end:
                self._draw(seq)
            is_due = site.weight > self.bars[seq % WINDOW]
            site.weight = float(site.flops)
            self._set_pace(seq)
            if is_due:
                named = dict(zip(roles.names, values, strict=True))
                is_steady = partial(self._is_steady, [values[at] for at in roles.reads], blocks)
                with unseen(), torch.no_grad(), torch._C._DisableAutocast():
                    self._sample(seq, roles.op, named, result, is_steady)

    def close(self) -> None:
        with self._lock, unseen():
            self._collect(leave=0)

    def _draw(self, seq: int) -> None:
        first = seq - seq % WINDOW
        self._forgotten += (self.end - self._forgotten) * (1 - _MEMORY)
        self.total *= _MEMORY
        self._draws = np.frombuffer(draws(self._settings.seed, first, WINDOW), "<u4") / 2**32
        self._bars[:] = self._draws * self._pace
        self.end = first + WINDOW

    def _set_pace(self, seq: int) -> None:
        rate = max(self._settings.spot_check, (EARLY / (seq + 1)) ** 1.5)
        pace = 0 if rate >= 1 else int(min(self.total / (seq + 1 - self._forgotten) / rate, 2**62))
        if not self._pace / 1.25 <= pace <= self._pace * 1.25:
            self._pace = pace
            self._bars[:] = self._draws * pace
            self._journal.event(CHECK, Pace(pace))

    def _is_steady(self, operands: Sequence[Any], blocks: Sequence[int]) -> bool:
        """Whether these are still what the op read. Actors use weights that a learner updates."""
        tensors, busy = tensors_in(operands), being_written()
        storages = (tensor.untyped_storage() for tensor in tensors)
        if any(id(storage) in busy or is_shared(storage) for storage in storages):
            return False
        return set(self._memory.read(tensors)) <= set(blocks)

    def _sample(
        self, seq: int, op: str, named: dict[str, Any], result: Any, is_steady: Callable[[], bool]
    ) -> None:
        try:
            cut = PLANS[op].cut(named, result, Random(self._derive(self._settings.seed, seq)))
            device = cut.result.device
            if device.type != "cpu":
                cut = _fetched(cut)
        except Exception:
            self._journal.event(CHECK, SpotCheck(seq, op))
            return
        if device.type == "cpu":
            self._log(seq, op, cut, is_steady)
            return
        was_steady, arrived = is_steady(), torch.cuda.current_stream(device).record_event()
        self._pending.append(_Pending(seq, op, cut, lambda: was_steady, arrived))
        self._collect(leave=_IN_FLIGHT)

    def _collect(self, leave: int) -> None:
        """Judge the samples that a GPU has delivered, and wait only if too many are left."""
        with contextlib.suppress(RuntimeError):  # The script will hear of a failed device itself.
            while self._pending and (
                len(self._pending) > leave or self._pending[0].arrived.query()
            ):
                seq, op, cut, is_steady, arrived = self._pending.popleft()
                arrived.synchronize()
                self._log(seq, op, cut, is_steady)

    def _log(self, seq: int, op: str, cut: Cut, is_steady: Callable[[], bool]) -> None:
        settings = self._settings
        try:
            operands = tuple(map(_in_float64, cut.operands))
            sample = Sample(cut.kind, cut.precision, operands, _in_float64(cut.result))
            judged = judge(sample)
            is_fair = not judged.is_wrong or is_steady()
        except Exception:
            is_fair = False
        if not is_fair:
            self._journal.event(CHECK, SpotCheck(seq, op))
            return
        key = self._derive(settings.secret, seq)
        try:
            digest = digest_and_keep(sample, key, settings.samples)
        except OSError:
            digest = digest_and_keep(sample, key, None)
            self._journal.note("unkept-sample")
        outcome = SpotCheck(
            seq, op, judged.entries, excess_of(judged), cut.precision.operands, digest
        )
        self._journal.event(CHECK, outcome)

    def _derive(self, key: bytes, seq: int) -> bytes:
        return blake3(f"opledger sample {self._journal.rank} {seq}".encode(), key=key).digest()


def _is_readable(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_plain and (tensor.is_cpu or tensor.is_cuda) and not tensor.is_complex()


def _fetched(cut: Cut) -> Cut:
    """From a GPU into pinned memory, in the stream's own order and without waiting.

    A copy into any other layout would wait. A scalar on the host is copied too, since the script
    may update it before the sample is judged.
    """

    def fetch(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        layout = torch.contiguous_format
        return value.detach().to("cpu", non_blocking=True, copy=True, memory_format=layout)

    return cut._replace(operands=tuple(map(fetch, cut.operands)), result=fetch(cut.result))


def _in_float64(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _numpy(value.to(torch.float64, memory_format=torch.contiguous_format, copy=True))
    return float(value) if isinstance(value, int) else value


_numpy = torch._C.TensorBase.numpy
"""`Tensor.numpy` is hooked, to report data that leaves for the host."""
