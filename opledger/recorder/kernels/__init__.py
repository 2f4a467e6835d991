"""The compiled kernels that a workload loads through Inductor, Triton or CuPy."""

from opledger.recorder.kernels.register import Kernels

__all__ = ["Kernels"]
