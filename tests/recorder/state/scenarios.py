"""What the ranks of `ranks.py` run."""

import copy
import gc
import os
import socket
import threading
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as Parallel

from opledger.recorder.pytorch.state import messages
from opledger.recorder.pytorch.unseen import unseen
from tests.recorder import workloads
from tests.recorder.state import planted
from tests.recorder.workloads import WIDTH, batch, mlp, train

plant = planted.train


def workload(*names):
    for name in names:
        getattr(workloads, name)()


def buffers_and_ignored_parameters():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))
    Parallel._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
    train(Parallel(model, broadcast_buffers=False))


def tied_weights_and_bucket_views():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model[1].weight = model[0].weight
    parallel = Parallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=True)
    for _ in range(3):
        parallel(batch()).sum().backward()
        torch._foreach_mul_([model[0].weight.grad], 0.5)
        optimizer.step()


def _late_group():
    """A group whose calls move nothing. As under NCCL, the data comes after they have returned."""
    import torch.testing._internal.distributed.fake_pg

    del torch._C._distributed_c10d.FakeWork.wait  # NCCL's works have only that of `Work`.
    return dist.new_group(backend="fake")


def _pass_on(sent, got):
    rank, size = dist.get_rank(), dist.get_world_size()
    with unseen():
        for work in (dist.irecv(got, (rank - 1) % size), dist.isend(sent, (rank + 1) % size)):
            work.wait()


def coalesced_messages():
    rank, size, group = dist.get_rank(), dist.get_world_size(), _late_group()
    pairs = [(batch(), batch()) for _ in range(2)]
    with dist._coalescing_manager(group, torch.device("cpu"), async_ops=True) as calls:
        for sent, got in pairs:
            dist.irecv(got, (rank - 1) % size, group)
            dist.isend(sent, (rank + 1) % size, group)
    for pair in pairs:
        _pass_on(*pair)
    calls.wait()


def messages_whose_tags_nccl_ignores():
    rank, size, group = dist.get_rank(), dist.get_world_size(), _late_group()
    dist.distributed_c10d._world.pg_backend_config[group] = "cpu:nccl"
    for _ in range(2):
        dist.send(sent := batch(), (rank + 1) % size, group, tag=rank)
        work = dist.irecv(got := batch(), (rank - 1) % size, group, tag=rank)
        _pass_on(sent, got)
        work.wait()


def calls_chained_in_place_on_a_device():
    messages.on_host = lambda storage: False
    group, whole = _late_group(), torch.randn(dist.get_world_size() * WIDTH)
    own = whole.view(-1, WIDTH)[dist.get_rank()]
    dist.reduce_scatter_tensor(own, whole, group=group, async_op=True)
    work = dist.all_gather_into_tensor(whole, own, group=group, async_op=True)
    with unseen():
        dist.all_reduce(whole)
    work.wait()


def results_that_a_device_has_ready_early():
    """One is read after a further call has found it done, and one never is."""
    messages.on_host = lambda storage: False
    results = [batch(), batch()]
    works = [dist.all_reduce(result, async_op=True) for result in results]
    while not all(work.is_completed() for work in works):
        os.sched_yield()
    dist.barrier()
    results[0].mul_(dist.get_rank())
    return results


def foreach_on_an_unwaited_result():
    """Gloo is done before the op, which is the first to read the result, and changes it."""
    dist.all_reduce(result := torch.ones(64), async_op=True).get_future().wait()
    torch._foreach_mul_([result], dist.get_rank() + 2.0)
    train(Parallel(mlp()))


def uneven_inputs():
    model = Parallel(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with Join([model]):
            for _ in range(2 + dist.get_rank()):
                model(batch()).sum().backward()
                optimizer.step()
                optimizer.zero_grad()


def zero():
    for views in (False, True):
        model = Parallel(mlp())
        options = {"parameters_as_bucket_view": views, "lr": 0.1}
        train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **options))


def saves_at_different_steps():
    """Each rank saves an average of its own, which it swaps in and out."""
    model, rank = Parallel(mlp()), dist.get_rank()
    optimizer, average = torch.optim.AdamW(model.parameters()), mlp(rank)
    for step in range(4):
        train(model, optimizer, 1)
        if step in (rank, 3):
            kept = copy.deepcopy(model.module.state_dict())
            model.module.load_state_dict(average.state_dict())
            torch.save([model.state_dict(), optimizer.state_dict()], f"{rank}.pt")
            model.module.load_state_dict(kept)
    model.load_state_dict(torch.load(f"{rank}.pt")[0])
    train(model := Parallel(mlp()), optimizer := torch.optim.SGD(model.parameters()))
    for parameter, older in zip(model.parameters(), average.parameters(), strict=True):
        parameter.data = older.data


def closures_and_numpy_readers():
    model = Parallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    view = model.module[0].weight.detach().numpy()
    for _ in range(3):
        optimizer.step(lambda: model(batch()).sum().backward())
        assert view.sum() + model.module[2].weight.detach().numpy().sum()
    shared = torch.ones(64).numpy()
    dist.all_reduce(torch.from_numpy(shared))
    shared += dist.get_rank()


def sharpness_aware():
    """SAM calls its closure with weights that each rank has moved in its own way."""

    class Sharp(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            weights = self.param_groups[0]["params"]
            kept = [weight.clone() for weight in weights]
            torch._foreach_add_(weights, [torch.randn_like(each) for each in weights], alpha=0.01)
            torch.enable_grad()(closure)()
            torch._foreach_copy_(weights, kept)
            super().step()

    model = Parallel(mlp())
    optimizer = Sharp(model.parameters())
    for _ in range(3):
        optimizer.step(lambda: model(batch()).sum().backward())


def rescaled_rows_and_aliased_outputs():
    model = Parallel(nn.Sequential(nn.Embedding(50, WIDTH, max_norm=1), mlp()))
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(3):
        model(torch.tensor([3 * step + dist.get_rank()])).sum().backward()
        optimizer.step()
    dist.all_gather([torch.zeros(4)] * 3, torch.full((4,), 1.0 + dist.get_rank()))


def own_weights_after_ddp():
    train(Parallel(model := mlp()))
    gc.collect()
    model.load_state_dict(mlp(dist.get_rank() + 1).state_dict())
    train(model)


def steps_of_their_own(how):
    model = Parallel(mlp())
    if how == "unwrapped":  # A metric's call averages no gradient.
        train(model)
        model.module.register_forward_hook(lambda *_: dist.all_reduce(torch.ones(1)))
    if how == "hook":
        model.register_comm_hook(None, debugging_hooks.noop_hook)
    with model.no_sync() if how == "no_sync" else nullcontext():
        train(model.module if how == "unwrapped" else model)


def drift_under_a_hook_of_the_scripts():
    def hook(state, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda done: done.value()[0] / (3 + (dist.get_rank() == 1)))

    model = Parallel(mlp())
    model.register_comm_hook(None, hook)
    train(model, torch.optim.SGD(model.parameters(), 0.1))


def placements(drift):
    mesh = workloads.mesh()
    weights = [
        nn.Parameter(distribute_tensor(torch.randn(6, 6), mesh, [placement]))
        for placement in (Replicate(), Shard(0))
    ]
    optimizer = torch.optim.AdamW(weights)
    for step in range(3):
        if drift and step == 1 and dist.get_rank() == 2:
            weights[0].detach().to_local().mul_(1.001)
        sum(weight.square().sum().full_tensor() for weight in weights).backward()
        optimizer.step()


def drift_late_in_a_run():
    """After the last step that is looked at anyway."""
    model = Parallel(mlp())
    optimizer = train(model, steps=35)
    if dist.get_rank() == 1:
        planted.flipped_bit_by_op(model.module[2].weight)
        planted.flipped_bit_by_op(model.module[2].weight[1:])
        model.module[2].weight.detach().clamp_(-1, 1)
    train(model, optimizer, 1)


def every_call():
    rank, group = dist.get_rank(), dist.group.WORLD
    sends, receives = [rank + peer for peer in range(3)], [peer + rank for peer in range(3)]

    def some(count=3, size=128):
        return [torch.randn(size) for _ in range(count)]

    return {
        "all_reduce": lambda: dist.all_reduce(torch.randn(1024)),
        "coalesced": lambda: functional.all_reduce_coalesced(some(), "sum", group)[0].sum(),
        "functional": lambda: functional.all_reduce(torch.randn(1024), "sum", group).sum(),
        "broadcast_root": lambda: dist.broadcast(torch.randn(128), 1),
        "all_gather": lambda: dist.all_gather_into_tensor(torch.empty(384), torch.randn(128)),
        "gather": lambda: dist.gather(torch.randn(128), None if rank else some(), 0),
        "scatter": lambda: dist.scatter(torch.empty(128), None if rank else some(), 0),
        "all_to_all": lambda: dist.all_to_all_single(
            torch.empty(sum(receives), 32), torch.randn(sum(sends), 32), receives, sends
        ),
        "from_anyone": lambda: (
            dist.send(torch.randn(128), 0) if rank else [dist.recv(each) for each in some(2)]
        ),
    }


def calls(names, sent=False, received=False):
    planted.corrupt(sent, received)
    dist.barrier()
    for name in names or every_call():
        every_call()[name]()
    planted.corrupt(False, False)


def bulk_calls():
    def large(count=1):
        return torch.randn(count * 3 << 19)

    rank = dist.get_rank()
    dist.all_reduce(large())
    dist.broadcast(large(), 0)
    dist.reduce(large(), 1)
    dist.reduce_scatter_tensor(large(), large(3))
    dist.reduce_scatter(large(), list(large(3).chunk(3)))
    dist.all_gather_into_tensor(large(3), large())
    dist.gather(large(), None if rank else list(large(3).chunk(3)), 0)
    dist.scatter(large(), None if rank else list(large(3).chunk(3)), 0)
    dist.all_to_all_single(large(), large())


def hidden_all_reduce():
    """A backend's own method passes no dispatcher."""
    train(Parallel(mlp()))
    dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([torch.ones(1 << 20)]).wait()


def side_channel():
    if dist.get_rank() == 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            sender = socket.create_connection(server.getsockname())
            with sender, server.accept()[0] as receiver:
                threading.Thread(target=sender.sendall, args=(os.urandom(4 << 20),)).start()
                assert len(receiver.makefile("rb").read(4 << 20)) == 4 << 20


def one_path():
    for _ in range(20):
        torch.save(torch.randn(1 << 16), "same.pt")
