"""Fingerprints of memory, taken where it lies and without waiting for a device.

They are not keyed, so they never leave the process: only keyed digests of them do.
"""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter
from xxhash import xxh3_64, xxh3_64_intdigest

from opledger.recorder.pytorch.unseen import unseen

LANES = 1021
"""A prime, so that no usual row length or stride keeps to one lane."""
_ROW = 8 * LANES
_COPIED = 1 << 26
_ACCELERATORS = ("cuda", "xpu")

_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100


class Span(NamedTuple):
    storage: UntypedStorage
    start: int
    end: int


def local(tensor: Any) -> Tensor | None:
    """The plain tensor that holds this device's data, if there is one that can be read."""
    if type(tensor) is not Parameter and type(tensor) is not Tensor:
        tensor = getattr(tensor, "_local_tensor", None)
        if type(tensor) is not Parameter and type(tensor) is not Tensor:
            return None
    is_readable = tensor.is_cpu or tensor.device.type in _ACCELERATORS
    is_plain = tensor.layout is torch.strided and not torch._is_functional_tensor(tensor)
    if is_readable and is_plain and torch._C._has_storage(tensor) and not tensor.is_nested:
        plain: Tensor = tensor
        return plain
    return None


def span_of(tensor: Tensor) -> Span | None:
    """The bytes of a tensor, unless it has holes or shares its order with no other rank's."""
    if (plain := local(tensor)) is None or not plain.is_contiguous():
        return None
    if plain.is_conj() or plain.is_neg():
        return None
    start, storage = int(plain.storage_offset()) * plain.itemsize, plain.untyped_storage()
    end = start + plain.nbytes
    return Span(storage, start, end) if end <= storage.nbytes() else None


def whole(storage: UntypedStorage) -> Span:
    return Span(storage, 0, storage.nbytes())


def on_host(storage: UntypedStorage) -> bool:
    return storage.device.type == "cpu"


def is_pinned(storage: UntypedStorage) -> bool:
    with unseen():
        return _bytes(whole(storage)).is_pinned()


def is_capturing() -> bool:
    """While a CUDA graph is captured nothing runs, and asking about an event is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Prints:
    """The fingerprints of some spans, as they are at this point of the current stream."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._values: list[int] = []
        self._folded: dict[int, Tensor] = {}
        self._events: list[Any] = []
        remote: dict[torch.device, dict[int, Span]] = {}
        for at, span in enumerate(spans):
            if on_host(span.storage):
                self._values.append(xxh3_64_intdigest(_memory(span)))
            else:
                self._values.append(0)
                remote.setdefault(span.storage.device, {})[at] = span
        for device, there in remote.items():
            with unseen():
                lanes = torch.stack([_fold(_bytes(span)) for span in there.values()])
                self._folded.update(zip(there, lanes.to("cpu", non_blocking=True), strict=True))
            self._events.append(event_after(device))

    @classmethod
    def at(cls, places: Iterable[tuple[int, int]]) -> "Prints":
        """A quicker way, for the addresses and sizes of buffers that are all on the host."""
        prints = cls(())
        prints._values = [
            xxh3_64_intdigest(_view(at or 1, size, _READ_ONLY)) for at, size in places
        ]
        return prints

    @property
    def ready(self) -> bool:
        return all(event.query() for event in self._events)

    @property
    def values(self) -> list[int]:
        """Only once they are ready."""
        if self._folded:
            with unseen():
                for at, lanes in self._folded.items():
                    self._values[at] = xxh3_64_intdigest(_view(lanes.data_ptr(), _ROW, _READ_ONLY))
            self._folded, self._events = {}, []
        return self._values


def event_after(device: torch.device) -> Any:
    event = torch.Event(device)
    event.record(torch.accelerator.current_stream(device))
    return event


def exact_hash(span: Span) -> int:
    """The hash that these bytes would have in a file. It waits for a device, as a save does."""
    if on_host(span.storage):
        return xxh3_64_intdigest(_memory(span))
    hasher = xxh3_64()
    with unseen():
        for part in _bytes(span).split(_COPIED):
            copy = part.cpu()
            hasher.update(_view(copy.data_ptr(), len(copy), _READ_ONLY))
    return hasher.intdigest()


def _fold(data: Tensor) -> Tensor:
    """Sum 64-bit words into lanes, in one pass. A change within one word always shows."""
    data = data.clone() if data.storage_offset() % 8 else data
    even = len(data) // _ROW * _ROW
    rest = data.new_zeros(_ROW)
    rest[: len(data) - even] = data[even:]
    lanes = rest.view(torch.int64)
    return lanes.add_(data[:even].view(torch.int64).view(-1, LANES).sum(0)) if even else lanes


def _bytes(span: Span) -> Tensor:
    empty = torch.empty(0, dtype=torch.uint8, device=span.storage.device)
    return empty.set_(span.storage, span.start, (span.end - span.start,), (1,))


def _memory(span: Span) -> Any:
    storage, start, end = span
    return _view(storage.data_ptr() + start, end - start, _READ_ONLY) if end > start else b""
