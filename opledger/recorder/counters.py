"""The bytes that this process has moved, as the kernel and NVML count them."""

import ctypes
import os
import socket
import stat
import struct
import threading
from contextlib import suppress

_TCP_BYTES = struct.Struct("120xQQ")
"""`tcpi_bytes_acked` and `tcpi_bytes_received` in Linux's `struct tcp_info`."""
_ALL_LINKS = 0xFFFFFFFF
_OWN_PROCESSES = 2
"""On a card: the script and its notary's prover. A container hides which process is which."""

# A Python socket made for the purpose would change the descriptor's blocking mode.
_getsockopt = ctypes.CDLL(None).getsockopt


class Sockets:
    """This process's TCP connections from now on. One that closes keeps its last reading."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._last: dict[int, tuple[int, int]] = {}  # by inode
        self._totals = (0, 0)
        with suppress(OSError):
            self.read()
        self._totals = (0, 0)

    def read(self) -> tuple[int, int]:
        """Bytes sent and received. Raises OSError if the descriptors cannot be listed."""
        with self._lock:
            alive = {self.take(int(name)) for name in os.listdir("/proc/self/fd")}
            self._last = {
                inode: last for inode, last in self._last.copy().items() if inode in alive
            }
            return self._totals

    def take(self, descriptor: int) -> int | None:
        """Add what is new on a descriptor. Returns its inode, if it is a TCP socket."""
        with self._lock, suppress(OSError):
            found = os.fstat(descriptor)
            counts = _tcp_bytes(descriptor) if stat.S_ISSOCK(found.st_mode) else None
            # Another thread may have closed it and opened something else.
            if counts and os.fstat(descriptor).st_ino == found.st_ino:
                last, self._last[found.st_ino] = self._last.get(found.st_ino, (0, 0)), counts
                sent, received = (
                    max(now - then, 0) for now, then in zip(counts, last, strict=True)
                )
                self._totals = self._totals[0] + sent, self._totals[1] + received
                return found.st_ino
        return None


def _tcp_bytes(descriptor: int) -> tuple[int, int] | None:
    info, size = ctypes.create_string_buffer(_TCP_BYTES.size), ctypes.c_uint32(_TCP_BYTES.size)
    failed = _getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    return None if failed or size.value < _TCP_BYTES.size else _TCP_BYTES.unpack(info)


class NvLinks:
    """A card's NVLink payload, over the stretches between readings in which it was not shared."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._last: tuple[int, int] | None = None
        self._totals = (0, 0)

    def read(self) -> tuple[int, int]:
        """Bytes sent and received. Raises OSError if they cannot be had, or be attributed."""
        last, self._last = self._last, None
        self._last = now = self._counters()
        if last:
            sent, received = (max(new - old, 0) for new, old in zip(now, last, strict=True))
            self._totals = self._totals[0] + sent, self._totals[1] + received
        return self._totals

    def _counters(self) -> tuple[int, int]:
        import pynvml as nvml

        fields = (
            nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
            nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
        )
        try:
            nvml.nvmlInit()
            try:
                card = nvml.nvmlDeviceGetHandleByUUID(self._uuid)
                values = nvml.nvmlDeviceGetFieldValues(card, [(f, _ALL_LINKS) for f in fields])
                if all(value.nvmlReturn == nvml.NVML_ERROR_NOT_SUPPORTED for value in values):
                    return 0, 0  # It has no links.
                users = len(nvml.nvmlDeviceGetComputeRunningProcesses(card))
            finally:
                nvml.nvmlShutdown()
        except nvml.NVMLError as error:
            raise OSError(str(error)) from error
        if users > _OWN_PROCESSES or any(value.nvmlReturn for value in values):
            raise OSError("the card is shared, or its counters are closed to this user")
        sent, received = (1024 * int(value.value.ullVal) for value in values)
        return sent, received
