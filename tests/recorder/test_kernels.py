"""Real compilers make the kernels. Only the driver, which would load them, is made up."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from blake3 import blake3

import opledger
from opledger.recorder.kernels import Kernels
from opledger.recorder.kernels.ptx import has_matrix_instructions, may_have_matrix_instructions
from tests.commands import opledger as command
from tests.commands import script, sql

SCALE = 'extern "C" __global__ void scale(float *x) { x[threadIdx.x] *= 2; }'
TILE = """
extern "C" __global__ void tile(float *d, const unsigned *a) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]));
}"""
NAMED = 'extern "C" __global__ void mma(float *x) { asm("// mma.sync"); x[0] = lgammaf(x[1]); }'


@pytest.fixture
def load(monkeypatch, folder):
    """Compiles CUDA as every CuPy kernel is, and gives the bytes that reached the driver."""
    import cupy

    images = []

    class Module:
        def load(self, image):
            images.append(image)

        def _set_mapping(self, mapping):
            pass

    compiler = cupy.cuda.compiler
    monkeypatch.setattr(compiler, "function", types.ModuleType("function"))
    compiler.function.Module = Module
    monkeypatch.setattr(
        compiler, "_get_arch_for_options_for_nvrtc", lambda _: ("-arch=sm_90", "cubin")
    )
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    return lambda source: compiler._compile_module_with_cache(source, arch="90") and images[-1]


def kernels():
    details = (
        json.loads(row["detail"]) for row in sql("ledger", "from ops where op = 'opledger.kernel'")
    )
    return [detail for detail in details if detail["type"] == "kernel" and detail["digest"]]


def codes(session):
    return [finding.code for finding in session.findings]


@pytest.mark.parametrize(
    ("ptx", "found"),
    [
        ("wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 {%f1};", True),
        ("@%p1 mma.sp.sync.aligned.m16n8k32 {%f1};", True),
        ("{wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%f1};}", True),
        ("\ttcgen05.mma.cta_group::1.kind::f16 [%r1];", True),
        ('.file 1 "//"\n.pragma "//"; mma.sync.aligned {%f1};', True),
        ("wmma.load.a.sync.aligned.row.m16n16k16.f16 {%r1}; wgmma.fence.sync.aligned;", False),
        ('// mma.sync\n/* \n mma.sync */ .file 1 "mma.py"', False),
        ("fma.rn.f32 %f1, %f2, %f3, %f4; mov.u32 %r1, %mma.x; .entry gamma.x(", False),
    ],
)
def test_only_instructions_that_multiply_matrices_count(ptx, found):
    assert has_matrix_instructions(ptx) == found


def test_only_source_with_no_way_to_a_matrix_instruction_is_spared_a_second_compilation():
    assert not may_have_matrix_instructions("#include <cupy/carray.cuh>\n" + SCALE + "// tgamma")
    for way in ("#include <mine.h>", '#include "cupy/../x.h"', "a ## sm", "as\\\nm", "__hmma_m16"):
        assert may_have_matrix_instructions(way)


def test_each_kernel_is_logged_once_with_the_digest_of_what_was_loaded(load):
    with opledger.record() as session:
        images = [load(source) for source in (SCALE, NAMED, TILE, SCALE)]
        opledger.declare("matmul", [np.ones((4, 4))] * 2, np.ones((4, 4)))
    assert session.ok
    assert [(k["digest"], k["name"], k["matrix"]) for k in kernels()] == [
        (blake3(image).hexdigest(), name, name == "tile")
        for image, name in zip(images, ("scale", "mma", "tile"), strict=False)
    ]


def test_a_matrix_kernel_that_a_script_declares_as_something_else_is_flagged(load):
    with opledger.record() as session:
        load(TILE)
        opledger.declare("add", [np.ones(4)] * 2, np.ones(4))
    assert codes(session) == ["hidden-math"]
    assert "The kernel tile on rank 0 has matrix instructions" in command("verify").out


@pytest.mark.parametrize("category", ["tensor_math", "elementwise", None])
def test_a_matrix_kernel_is_held_to_the_op_that_loads_it(load, category):
    name = f"kernel_of_{category}"

    @torch.library.custom_op(f"mylib::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        load(TILE)
        return x.clone()

    if category:
        opledger.register_formula(f"mylib.{name}", lambda form: 4096, category)
    with opledger.record() as session:
        op(torch.ones(4))
    assert codes(session) == ["hidden-math"] * (category != "tensor_math")


def test_a_module_from_a_file_is_scanned_if_it_is_ptx_and_a_gap_if_not(load, folder):
    import cupy

    Path("tile.cubin").write_bytes(load(TILE))
    program = cupy.cuda.compiler._NVRTCProgram(TILE, method="ptx")
    Path("tile.ptx").write_bytes(program.compile(("-arch=compute_90",))[0])
    with opledger.record() as session:
        for path in ("tile.cubin", "tile.ptx"):
            cupy.RawModule(path=path)
    assert codes(session) == ["hidden-math"]
    assert [g.subject for g in session.gaps if g.code == "unscanned-kernel"] == ["tile.cubin"]


def test_the_hook_fits_cupys_real_module(folder):
    import cupy

    real = cupy.cuda.function.Module
    with opledger.record():
        assert isinstance(cupy.cuda.compiler.function.Module(), real)
    assert cupy.cuda.compiler.function.Module is real


COMPILES = """
    import sys, opledger
    with opledger.record():
        import torch
        torch.compile(lambda x: (x + 1).relu())(torch.ones(64))
"""


def test_a_policy_lists_the_kernels_that_are_allowed(folder):
    subprocess.run([sys.executable, script(folder, COMPILES)], check=True)
    (kernel,) = kernels()
    for allowed, status in ((kernel["digest"].upper(), 0), ("0" * 64, 1), ("abc", 2)):
        Path("policy.toml").write_text(f'allowed_kernels = ["{allowed}"]')
        result = command("verify", "--policy", "policy.toml")
        assert (result.status, kernel["digest"] in result.out) == (status, status == 1)
    assert "A compiled region was not spot-checked" in command("verify").out


def test_kernels_from_before_a_recording_are_not_taken_as_allowed(load):
    load(SCALE)
    Path("policy.toml").write_text("allowed_kernels = []")
    with opledger.record(policy="policy.toml") as session:
        torch.ones(1)
    assert set(codes(session)) == {"policy-kernel"}


@pytest.mark.parametrize("launched", ["tile", "other"])
def test_a_kernel_from_inductors_launcher_is_held_to_its_region(folder, monkeypatch, launched):
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedTritonKernel

    Path("tile.cubin").write_bytes(b"machine code")
    Path("tile.ptx").write_text("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32")
    kernel = object.__new__(StaticallyLaunchedTritonKernel)
    driver = types.SimpleNamespace(_load_kernel=lambda *_: (None, 1, 0, 0))
    vars(kernel).update(
        function=None, cubin_path="tile.cubin", name="tile", shared=0, C_impl=driver
    )
    kernel.device_agnostic = False  # Since PyTorch 2.14.
    made, init = [], Kernels.__init__
    monkeypatch.setattr(Kernels, "__init__", lambda *args: made.append(args[0]) or init(*args))
    with opledger.record() as session:
        exec("kernel.load_kernel(0)", {"__name__": "torch._inductor.runtime", "kernel": kernel})
        made[0].region_without_math(f"{launched}.run(x, stream=stream0)")
    assert codes(session) == ["hidden-math"] * (launched == "tile")
    assert [k["digest"] for k in kernels()] == [blake3(b"machine code").hexdigest()]


TRITON = """
    import sys, unittest.mock, opledger
    with opledger.record() as session:
        import triton, triton.language as tl
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, compiler

        @triton.jit
        def square(x):
            places = x + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
            tl.store(places, tl.dot(tl.load(places), tl.load(places)))

        @triton.jit
        def double(x):
            tl.store(x, 2 * tl.load(x))

        if sys.argv[1:]:
            opledger.register_formula("triton.square", lambda form: 2 * 32**3)
        target = GPUTarget("cuda", 90, 32)
        made = [triton.compile(ASTSource(f, {"x": "*fp16"}), target) for f in (square, double)]
        compiler.max_shared_mem = lambda device: 1 << 20
        compiler.driver = unittest.mock.MagicMock()
        compiler.driver.active.utils.load_binary.return_value = (1, 2, 0, 0, 1024)
        for kernel in made:
            kernel.run
            kernel.module = None
    sys.exit(len(session.findings))
"""


@pytest.mark.slow
@pytest.mark.parametrize("formula", [[], ["with a formula"]])
def test_triton_kernels_are_scanned(folder, formula):
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_CACHE_DIR": str(folder / "cache")}
    done = subprocess.run([sys.executable, script(folder, TRITON), *formula], env=env)
    assert done.returncode == (not formula)
    assert [(k["name"], k["matrix"]) for k in kernels()] == [("square", True), ("double", False)]
