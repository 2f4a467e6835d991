"""Forks real, recorded gloo ranks for each line of its input, so that torch is imported once."""

import json
import os
import signal
import sys
import traceback

import torch
import torch._dynamo  # Every optimizer imports it.
import torch.distributed as dist

from opledger.recorder import Recording
from opledger.storage.ring import Ring
from tests.recorder.state import scenarios


def run(rank, rings, folder, name, arguments):
    signal.alarm(120)
    os.dup2(2, 1)
    os.chdir(folder)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    recording = Recording(Ring(os.open(rings[rank], os.O_RDWR)), rank, len(rings))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=len(rings))
    _kept = getattr(scenarios, name)(*arguments)
    dist.barrier()
    recording.close()


def fork(*job):
    if pid := os.fork():
        return pid
    try:
        run(*job)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    for line in sys.stdin:
        job = json.loads(line)
        pids = [fork(rank, *job) for rank in range(len(job[0]))]
        print(json.dumps([os.waitpid(pid, 0)[1] for pid in pids]), flush=True)
