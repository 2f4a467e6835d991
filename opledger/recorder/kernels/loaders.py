"""Where each library loads compiled code. All of it is private to them."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from opledger.recorder.kernels.ptx import (
    as_ptx,
    has_matrix_instructions,
    may_have_matrix_instructions,
)
from opledger.recorder.kernels.register import Kernels
from opledger.recorder.patches import Patches, require


def _scan(ptx: str | None) -> bool | None:
    return None if ptx is None else has_matrix_instructions(ptx)


def _inductor(kernels: Kernels, patches: Patches, codecache: ModuleType) -> None:
    cache = require(codecache, "CppCodeCache")
    load = require(cache, "_load_library").__func__

    def load_cpp(cls: type, path: str, key: str) -> Any:
        library = load(cls, path, key)
        kernels.loaded(Path(path).read_bytes(), "C++", "inductor", False)
        return library

    def load_cutlass(init: Callable[..., None], wrapper: Any, lib_path: str) -> None:
        init(wrapper, lib_path)
        kernels.loaded(Path(lib_path).read_bytes(), "CUTLASS", "inductor", None)

    patches.replace(cache, "_load_library", classmethod(load_cpp))
    patches.wrap(require(codecache, "DLLWrapper"), "__init__", load_cutlass)


def _inductor_launcher(kernels: Kernels, patches: Patches, module: ModuleType) -> None:
    def load(original: Callable[..., None], kernel: Any, *args: Any, **kwargs: Any) -> None:
        path = kernel.cubin_path  # Loading clears it.
        original(kernel, *args, **kwargs)
        if path:
            beside = Path(path).with_suffix(".ptx")
            ptx = beside.read_text(errors="replace") if beside.exists() else None
            kernels.loaded(Path(path).read_bytes(), kernel.name, "inductor", _scan(ptx))

    patches.wrap(require(module, "StaticallyLaunchedTritonKernel"), "load_kernel", load)


def _triton(kernels: Kernels, patches: Patches, compiler: ModuleType) -> None:
    def load(original: Callable[..., None], kernel: Any) -> None:
        is_new = kernel.module is None
        original(kernel)
        if is_new:
            matrix = _scan(kernel.asm.get("ptx"))
            kernels.loaded(kernel.kernel, kernel.name, "triton", matrix, f"triton.{kernel.name}")

    patches.wrap(require(compiler, "CompiledKernel"), "_init_handles", load)


def _cupy(kernels: Kernels, patches: Patches, cupy: ModuleType) -> None:
    compiler = cupy.cuda.compiler
    function = require(compiler, "function")

    class Module(function.Module):  # type: ignore[misc,name-defined]
        def load(self, image: bytes) -> None:
            super().load(image)
            compiled = sys._getframe(1).f_locals
            names = re.findall(r"__global__\s+void\s+(\w+)", compiled["source"]) or ["CUDA"]
            kernels.loaded(image, names[0], "cupy", _scan_cupy(compiler, image, compiled))

    class RawModule(cupy.RawModule):  # type: ignore[misc,name-defined]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            if (path := options.get("path")) and os.path.isfile(path):
                image = Path(path).read_bytes()
                kernels.loaded(image, os.path.basename(path), "cupy", _scan(as_ptx(image)))

    stand_in = ModuleType(function.__name__)
    vars(stand_in).update(vars(function), Module=Module)
    patches.replace(compiler, "function", stand_in)
    patches.replace(cupy, "RawModule", RawModule)


def _scan_cupy(compiler: Any, image: bytes, compiled: Mapping[str, Any]) -> bool | None:
    """CuPy mostly compiles straight to machine code, so a suspect is compiled once more."""
    if (ptx := as_ptx(image)) is not None:
        return has_matrix_instructions(ptx)
    source, options = compiled["source"], compiled["options"]
    forced = [each for each in options if each.startswith(("-D", "--def", "-inc", "--pre-inc"))]
    if not may_have_matrix_instructions("\n".join([source, *forced])):
        return False
    try:
        expressions = compiled["name_expressions"]
        program = compiler._NVRTCProgram(source, name_expressions=expressions, method="ptx")
        more = (f"-arch=compute_{compiled['arch']}", "--device-as-default-execution-space")
        return _scan(as_ptx(program.compile((*options, *more))[0]))
    except Exception:  # It needs nvcc or Jitify.
        return None


_LOADERS = {
    "torch._inductor.codecache": ("inductor", _inductor),
    "torch._inductor.runtime.static_triton_launcher": ("inductor", _inductor_launcher),
    "triton.compiler.compiler": ("triton", _triton),
    "cupy": ("cupy", _cupy),
}


def hook(kernels: Kernels, patches: Patches) -> None:
    kernels.missed = {name for module, (name, _) in _LOADERS.items() if module in sys.modules}
    for module, (_, hook_module) in _LOADERS.items():
        patches.on_import(module, partial(hook_module, kernels, patches))
    patches.callback(kernels.close)
