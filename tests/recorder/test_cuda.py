"""The CUDA paths. Those not marked `gpu` drive the same code on the CPU, with stand-ins."""

import inspect
import runpy
import sys
import types
from random import Random

import pytest
import torch
from torch import nn

from opledger.recorder.pytorch import cuda, higher_order
from opledger.recorder.pytorch.spot import products, sampler
from tests.commands import opledger, script, spawn

MM = 2 * 16 * 16 * 16
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def on_gpu(test):
    return GPU[0](GPU[1](test))


def product(device="cpu"):
    return torch.randn(16, 16, device=device) @ torch.randn(16, 16, device=device)


@pytest.fixture(params=["cpu", "any accelerator", pytest.param("cuda", marks=GPU)])
def graphs(request, monkeypatch):
    """A device, and a way to capture a function there."""
    if request.param == "cuda":
        product("cuda")  # cuBLAS must be set up before a capture.

        def capture(function):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                return graph, function()

        return "cuda", capture

    class Graph:
        capture_begin = capture_end = replay = lambda self: None

    def pretend(function):
        (graph := Graph()).capture_begin()
        result = function()
        graph.capture_end()
        return graph, result

    owner = (torch.cuda, "CUDAGraph") if request.param == "cpu" else (torch.accelerator, "Graph")
    monkeypatch.setattr(*owner, Graph)
    monkeypatch.setattr(cuda, "_is_captured", lambda tensors: True)
    return "cpu", pretend


def test_a_graph_counts_at_each_replay_and_not_at_its_capture(recorded, graphs):
    device, capture = graphs
    with recorded() as run:
        x, weights = torch.zeros(16, 16, device=device), torch.zeros(2, 16, 16, device=device)
        weights[1] = product(device)
        graph, result = capture(lambda: (weights[0].add_(x @ x), x.sin())[1])
        for _ in range(3):
            x.copy_(product(device))
            graph.replay()
        for tensor in (weights[0], weights[1], result):
            torch.save(tensor.clone(), "x.pt")
    assert run.tensor_math == 7 * MM
    # A graph reads a buffer whole, so the part that it updates depends on the other too.
    assert (run.lineages, run.gaps) == ([7 * MM, MM, MM], set())


@pytest.mark.parametrize("graphs", ["cpu"], indirect=True)
def test_a_backward_graph_depends_on_the_activations_that_its_capture_freed(recorded, graphs):
    _, capture = graphs
    with recorded() as run:
        x, ones = torch.randn(16, 16), torch.ones(16, 16)
        first, second = (torch.randn(16, 16, requires_grad=True) for _ in range(2))
        forward, result = capture(lambda: (x @ first).tanh() @ second)
        backward, grads = capture(lambda: torch.autograd.grad(result, (first, second), ones))
        forward.replay()
        backward.replay()
        torch.save(grads, "x.pt")
    # The three products of the backward pass, and the first of the forward pass.
    assert run.lineages == [4 * MM]


def test_a_graph_that_was_captured_before_recording_is_a_gap(recorded, graphs):
    device, capture = graphs
    graph, _ = capture(lambda: product(device))
    with recorded() as run:
        graph.replay()
    assert [code for code, _ in run.gaps] == ["unrecorded"]


def test_a_sample_leaves_a_gpu_as_contiguous_copies():
    weight, bias = torch.randn(16, 16), torch.tensor(2.0)
    named = {"self": bias, "mat1": torch.randn(16, 16), "mat2": weight.t()}
    cut = sampler._fetched(products.PLANS["aten.addmm"].cut(named, product(), Random(0)))
    bias.zero_()
    assert all(tensor.is_contiguous() for tensor in (*cut.operands[:3], cut.result))
    assert cut.operands[2].unique().tolist() == [2]


def test_data_that_leaves_through_the_cuda_array_interface_is_a_gap(recorded, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__cuda_array_interface__", property(lambda _: {"v": 3}))
    with recorded() as run:
        assert product().__cuda_array_interface__ == {"v": 3}
    assert run.gaps == {("to-host", "Tensor.__cuda_array_interface__")}


def test_a_triton_launch_is_an_opaque_op_that_writes_what_the_kernel_stores(recorded, monkeypatch):
    class JITFunction:
        __name__, arg_names, params = "double", ("source", "target", "size"), ()
        signature = inspect.signature(lambda source, target, size: None)

        def run(self, *args, grid, warmup, **kwargs):
            return "launched"

    monkeypatch.setitem(
        sys.modules, "triton.runtime.jit", types.SimpleNamespace(JITFunction=JITFunction)
    )
    monkeypatch.setattr(higher_order, "_stores", lambda *_: ["target"])
    with recorded() as run:
        source, target = product(), torch.empty(16, 16)
        assert (
            JITFunction().run(source, target=target, size=256, grid=(1,), warmup=False)
            == "launched"
        )
        JITFunction().run(source, target, 256, grid=(1,), warmup=True)
        torch.save(target, "x.pt")
    assert (run.lineages, run.gaps) == ([MM], {("opaque-op", "triton.double")})
    assert [len(row["outputs"]) for row in run.rows("category = 'opaque'")] == [1]


@pytest.fixture
def triton(monkeypatch):
    """The real front end, which PyTorch's analysis uses, with launches that do nothing."""
    triton = pytest.importorskip("triton")

    class Driver:
        def get_current_target(self):
            return triton.backends.compiler.GPUTarget("cuda", 90, 32)

    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: "launched")
    monkeypatch.setattr("torch.utils._triton.has_triton_tensor_descriptor_host_tma", lambda: True)
    return triton


KERNELS = """
    import triton, triton.language as tl

    @triton.jit
    def copy(source, target, kernel=0, BACK: tl.constexpr = 0):
        at = tl.arange(0, 256)
        if BACK == 0:
            tl.store(target + at, tl.load(source + at))
        else:
            tl.store(source + at, tl.load(target + at))

    @triton.jit
    def tile(source, target):
        target.store([0, 0], source.load([0, 0]))

    @triton.jit
    def pair(both):
        tl.store(both[1], tl.load(both[0]))
"""


def tiled(tensor):
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(tensor, [16, 16])


@pytest.mark.parametrize(
    ("name", "launch", "written"),
    [
        ("copy", lambda run, a, b, _: run(a, target=b, kernel=2, num_warps=4), 1),
        ("copy", lambda run, a, b, _: (run(a * 1, a * 2, 2, 0), run(b, a, 2, 1)), 1),
        ("copy", lambda run, a, b, triton: run(a, triton.reinterpret(b, triton.language.int32)), 1),
        ("tile", lambda run, a, b, _: run(tiled(a), tiled(b)), 1),
        ("pair", lambda run, a, b, _: run((a, b)), 2),
    ],
    ids=["defaults", "constexpr", "reinterpreted", "descriptors", "tuple"],
)
def test_what_a_triton_kernel_stores_is_found_however_it_is_launched(
    recorded, folder, triton, name, launch, written
):
    kernel = runpy.run_path(script(folder, KERNELS))[name]
    with recorded() as run:
        source, target = product(), torch.empty(16, 16)
        launch(kernel[(1,)], source, target, triton)
        assert kernel.run(grid=(1,), warmup=True) == "launched"
        torch.save(target, "x.pt")
    assert (run.lineages, run.gaps) == ([MM], {("opaque-op", f"triton.{name}")})
    assert {len(row["outputs"]) for row in run.rows("category = 'opaque'")} == {written}


TRITON = """
    import torch, triton, triton.language as tl

    @triton.jit
    def double(source, target, SIZE: tl.constexpr):
        at = tl.arange(0, SIZE)
        tl.store(target + at, 2 * tl.load(source + at))

    source = torch.ones(16, 16, device="cuda") @ torch.ones(16, 16, device="cuda")
    double[(1,)](source, target := torch.empty_like(source), SIZE=256)
    torch.save(target, "x.pt")
"""


@on_gpu
def test_a_real_triton_kernel_keeps_its_dataflow(recorded, folder):
    with recorded() as run:
        runpy.run_path(script(folder, TRITON))
    assert (run.lineages, run.gaps) == ([MM], {("opaque-op", "triton.double")})
    assert [len(row["outputs"]) for row in run.rows("category = 'opaque'")] == [1]


@on_gpu
@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_training_on_a_side_stream_is_counted_and_never_synchronises(recorded, mode):
    with recorded() as run, torch.cuda.stream(torch.cuda.Stream()):
        model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)).cuda()
        forward = torch.compile(model, mode=mode) if mode else model
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        try:
            for step in range(6):
                torch.cuda.set_sync_debug_mode("error" if step > 3 else "default")
                forward(torch.randn(16, 16, device="cuda")).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.save(model.state_dict(), "x.pt")
    assert (run.lineages, run.gaps) == ([6 * 5 * MM], set())
    assert len(run.rows("phase = 'backward' and category = 'tensor_math'")) == 6 * 3


@on_gpu
def test_nccl_calls_are_logged(recorded, folder):
    options = {"rank": 0, "world_size": 1, "store": torch.distributed.HashStore()}
    torch.distributed.init_process_group("nccl", **options)
    try:
        with recorded() as run:
            model = nn.parallel.DistributedDataParallel(nn.Linear(16, 16).cuda())
            model(torch.randn(16, 16, device="cuda")).sum().backward()
            torch.save(model.module.weight.grad, "x.pt")
    finally:
        torch.distributed.destroy_process_group()
    assert run.rows("op = 'c10d.allreduce_'")
    assert run.lineages == [MM]


@on_gpu
def test_a_run_on_every_gpu_is_matched_and_counted(folder):
    pytest.importorskip("ray")
    text = """
        import os, torch, torch.distributed as dist
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        dist.all_reduce(x := torch.ones(16, 16, device="cuda") @ torch.ones(16, 16, device="cuda"))
        torch.save(x, f"{dist.get_rank()}.pt")
        dist.destroy_process_group()
    """
    assert spawn("run", script(folder, text), cwd=folder).status == 0
    assert {c["flops"] for c in opledger("lineage", "--json").json} == {
        torch.cuda.device_count() * MM
    }
