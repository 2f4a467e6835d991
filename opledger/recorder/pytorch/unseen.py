"""Running the checks' own ops, so that no mode of the recorder's or the script's sees them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from opledger.recorder.patches import require

_no_dispatch = require(torch._C, "_DisableTorchDispatch")
_no_function = require(torch._C, "DisableTorchFunction")


@contextmanager
def unseen() -> Iterator[None]:
    with _no_dispatch(), _no_function():
        yield
