"""Short DDP runs with one fault on rank 1, and no opledger.

python planted.py FAULT [STEP [STEPS]]   the fault starts in that step, counted from 0.

A faulty link needs `environment()`, which puts one under gloo's sockets.
"""

import ctypes
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FAULTY = 1
EXPECTED = {
    "flipped_bit": "changed-without-op",
    "flipped_bit_by_op": "replica-drift",
    "numpy_write": "changed-without-op",
    "link_all_reduce": "corrupt-message",
    "link_broadcast": "corrupt-message",
    "link_all_gather": "corrupt-message",
    "link_send": "corrupt-message",
}
"""The code of a finding that each fault must give, with `FAULTY` as its only device."""


def environment(folder):
    library, source = Path(folder, "link.so").absolute(), Path(__file__).with_name("link.cpp")
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library)}


def corrupt(sent=True, received=True):
    if dist.get_rank() == FAULTY:
        ctypes.CDLL(None).corrupt(sent, received)


def flip(weight):
    """As a cosmic ray would: the highest bit of a float's exponent, with no op and no view."""
    ctypes.c_uint32.from_address(weight.data_ptr()).value ^= 1 << 30


def flipped_bit_by_op(weight):
    weight.detach().view(torch.int32)[0, 0] ^= 1 << 30


def numpy_write(weight):
    weight.detach().numpy()[0, 0] += 1e-3


def link_broadcast():
    dist.broadcast(torch.randn(256), 0)


def link_all_gather():
    dist.all_gather([torch.empty(256) for _ in range(dist.get_world_size())], torch.randn(256))


def link_send():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sending = dist.isend(torch.randn(256), (rank + 1) % ranks)
    dist.recv(torch.empty(256), (rank - 1) % ranks)
    sending.wait()


WRITES = {"flipped_bit": flip, "flipped_bit_by_op": flipped_bit_by_op, "numpy_write": numpy_write}
CALLS = {each.__name__: each for each in (link_broadcast, link_all_gather, link_send)}


def train(fault=None, start=3, steps=6):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(steps):
        if fault in WRITES and step == start and dist.get_rank() == FAULTY:
            WRITES[fault](model[0].weight)
        if fault == "link_all_reduce" and step == start:
            corrupt()
        parallel(torch.randn(8, 32)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if fault in CALLS:
            corrupt(step >= start, step >= start)
            dist.barrier()
            CALLS[fault]()
            corrupt(False, False)
            dist.barrier()
    if fault == "link_all_reduce":
        corrupt(False, False)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    train(*sys.argv[1:2], *map(int, sys.argv[2:]))
    dist.destroy_process_group()
