"""Finding matrix instructions in PTX."""

import re

_INERT = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"', re.DOTALL)
_MATRIX = re.compile(r"(?<![\w$%.])(?:(?:wmma|tcgen05)\.mma|wgmma\.mma_async|mma)\s*\.\w")
_MAY_HOLD_ANY = re.compile(
    r"asm|mma|##|%:|\\\r?\n|\b(?:include|import)\b(?!\s*[<\"]cupy/[\w/]+\.\w+[>\"])"
)


def has_matrix_instructions(ptx: str) -> bool:
    return _MATRIX.search(_INERT.sub(" ", ptx)) is not None


def may_have_matrix_instructions(cuda: str) -> bool:
    """No compiler makes them of loops. They take assembly, a built-in, or a header with either."""
    return _MAY_HOLD_ANY.search(cuda.replace("gamma", "")) is not None


def as_ptx(image: bytes) -> str | None:
    """The driver loads PTX as well as machine code."""
    is_text = b".version" in image and b"\0" not in image.rstrip(b"\0")
    return image.decode(errors="replace") if is_text else None
