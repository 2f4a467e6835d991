"""A light data-parallel script. It resumes from its latest checkpoint, and ends on a file `end`.

A step is one product of `STEP` FLOPs on each rank, so the lineage of `step-N.pt` is known. Each
rank notes in `steps-ATTEMPT-RANK.txt` when it ran one.
"""

import glob
import os
import signal
import sys
import time
from datetime import timedelta

STEP = 2 * 8**3


def train(pause, every):
    import torch
    import torch.distributed as dist

    def save():
        torch.save({"weights": weights, "step": step, "at": time.time()}, "partial.pt")
        os.rename("partial.pt", f"step-{step:08}.pt")

    dist.init_process_group("gloo", timeout=timedelta(seconds=600))
    rank, weights, step = dist.get_rank(), torch.ones(8, 8), 0
    if saved := sorted(glob.glob("step-*.pt")):
        weights, step, _ = torch.load(saved[-1]).values()
    told = []
    if "graceful" in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    name = f"steps-{os.environ['TORCHELASTIC_RUN_ID']}-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    dist.barrier()
    os.write(1, f"rank {rank} is process {os.getpid()} and begins at step {step}\n".encode())
    with open(f"{name}-{rank}.txt", "w", buffering=1) as times:
        ends = False
        while not ends:
            weights = (weights @ weights).tanh()
            print(time.time(), file=times)
            dist.all_reduce(weights)
            step += 1
            dist.all_reduce(votes := torch.tensor(len(told) + os.path.exists("end")))
            ends = bool(votes)
            if rank == 0 and (ends or step % every == 0):
                save()
            time.sleep(pause)


if __name__ == "__main__":
    train(float(sys.argv[1]), int(sys.argv[2]))
