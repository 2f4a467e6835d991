"""Devices that compute wrong numbers: CPU kernels that replace PyTorch's own.

As a script, with a fault's name, it is a short DDP run in which rank 1 goes wrong halfway.
"""

import contextlib
import sys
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


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(6):
        is_faulty = torch.distributed.get_rank() == 1 and step >= 3
        with wrong_products(sys.argv[1]) if is_faulty else contextlib.nullcontext():
            parallel(torch.randn(8, 32)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
