"""Running a tape on many inputs, a batch at a time, on all cores."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from opledger.certify.runtime.tape import Tape
from opledger.errors import UsageError

T = TypeVar("T")

_MOST = 64
_BATCH_BYTES = {"cpu": 1 << 26, "gpu": 1 << 30}
_SCRATCH = 2
"""A call may need as much again as its result."""

_controller = cache(ThreadpoolController)


def _keep_freed_memory() -> None:
    """glibc unmaps large blocks, to be faulted in again, until it has seen a larger one freed."""
    np.empty(31 << 20, np.uint8)


def in_batches(
    tape: Tape, count: int, work: Callable[[slice], T], threads: int | None = None
) -> Iterator[T]:
    """Call `work`, which runs the tape, on consecutive slices of so many inputs."""
    device, each = "cpu" if tape.machine.tile else "gpu", _SCRATCH * tape.input_bytes + 1
    size = max(1, min(_MOST, _BATCH_BYTES[device] // each))
    if device == "gpu":
        threads = 1
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if (needed := tape.shared_bytes + each) > memory:
            raise UsageError(
                f"This method needs about {needed / 2**30:,.0f} GiB for one input of this network, "
                f"and the machine has {memory / 2**30:,.0f}. crown-ibp and ibp need far less."
            )
        room = (memory - tape.shared_bytes) // (2 * each * size)
        threads = max(1, min(threads or len(os.sched_getaffinity(0)), count, room))
    rounds = -(-count // (size * threads))
    size = -(-count // (rounds * threads)) if count else 1
    slices = [slice(start, start + size) for start in range(0, count, size)]
    with contextlib.ExitStack() as stack:
        try:
            _keep_freed_memory()
            tape.prepare()
            if threads == 1:
                yield from map(work, slices)
                return
            # Threads share out the element-wise work too, which BLAS's own would not.
            stack.enter_context(_controller().limit(limits=1, user_api="blas"))
            pool = ThreadPoolExecutor(threads, "opledger-certify")
            stack.callback(pool.shutdown, cancel_futures=True)
            yield from pool.map(work, slices)
        except MemoryError as error:
            raise UsageError(f"The certifier ran out of memory: {error}") from error
