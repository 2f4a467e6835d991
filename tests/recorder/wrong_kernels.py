"""Devices that compute wrong numbers: CPU kernels that replace PyTorch's own."""

import contextlib
import warnings

import torch


def _skipping(product, a, b):
    """The last quarter of each sum is left out."""
    kept = a.shape[1] * 3 // 4
    return product(a[:, :kept], b[:kept])


def _lower(tensor):
    lower = torch.float8_e4m3fn if tensor.dtype is torch.bfloat16 else torch.bfloat16
    return tensor.to(lower).to(tensor.dtype)


FAULTS = {
    "products 5% off": lambda product, a, b: product(a, b) * 1.05,
    "lower precision": lambda product, a, b: product(_lower(a), _lower(b)),
    "skipped work": _skipping,
}


@contextlib.contextmanager
def wrong_products(fault):
    def product(a, b):
        return torch.mm(a, b, out=a.new_empty(0))

    def addmm(bias, a, b, beta=1, alpha=1):
        return beta * bias + alpha * FAULTS[fault](product, a, b)

    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")  # About overriding a kernel.
        library.impl("mm", lambda a, b: FAULTS[fault](product, a, b), "CPU")
        library.impl("addmm", addmm, "CPU")
        yield
