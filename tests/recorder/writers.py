"""Other threads that add 1 to a tensor, at a moment of a test's choice."""

import contextlib
import threading

import torch

_written, _may_return = threading.Event(), threading.Event()
_library = torch.library.Library("writers", "DEF")
_library.define("add_slowly(Tensor(a!) tensor) -> ()")
_library.impl(
    "add_slowly",
    lambda tensor: (tensor.add_(1), _written.set(), _may_return.wait(), None)[-1],
    "CPU",
)


@contextlib.contextmanager
def finished(tensor):
    (thread := threading.Thread(target=tensor.add_, args=(1,))).start()
    thread.join()
    yield


@contextlib.contextmanager
def still_running(tensor):
    """The values have changed, and the op has yet to be logged."""
    _written.clear(), _may_return.clear()
    (thread := threading.Thread(target=torch.ops.writers.add_slowly, args=(tensor,))).start()
    try:
        assert _written.wait(60)
        yield
    finally:
        _may_return.set()
        thread.join()


WRITERS = {"finished": finished, "still running": still_running}
