"""What an op does with its arguments, from the schema that a trace spells out."""

import re
import tomllib
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from opledger.graph import PARAMETERS

KINDS_FILE = Path(__file__).with_name("kinds.toml")
"""What a schema does not say. It spares an import from loading PyTorch."""

_ARGUMENT = re.compile(r"(?:\([^()]*\)|\[[^\]]*\]|[^,])+")
_DISCRETE = re.compile(r"(bool|int|SymInt|str)(\[\d*\])?\??")


class Schema(NamedTuple):
    """Arguments are numbered as in the schema. `shown` are the tensors that a form shows."""

    op: str
    names: tuple[str, ...]
    shown: tuple[int, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    parameters: tuple[int, ...]
    returns_arguments: bool
    kinds: frozenset[str]
    """Of `composite`, `silent`, `allocation`, `zipped` and `ignores_self`."""


@cache
def _kinds() -> dict[str, frozenset[str]]:
    return {k: frozenset(v.split()) for k, v in tomllib.loads(KINDS_FILE.read_text()).items()}


@lru_cache(1 << 14)
def parse_schema(text: str) -> Schema:
    """Such as `aten::mul_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)`."""
    full, _, rest = re.sub(r'"[^"]*"', "", text).partition("(")
    listed, _, returns = rest.rpartition(") -> ")
    name, _, overload = full.partition(".")
    op = name.replace("::", ".")
    short = op.removeprefix("aten.")
    keys = {short, f"{short}:{overload or 'default'}"}
    kinds = {kind for kind, names in _kinds().items() if not keys.isdisjoint(names)}
    is_view = re.match(r"\(?Tensor\(\w+( -> \*)?\)", returns) and "composite" not in kinds
    if is_view or op.startswith(("prim.", "profiler.")) or op.endswith(".wait_tensor"):
        kinds.add("silent")

    declared = [each.partition("=")[0].strip() for each in _ARGUMENT.findall(listed)]
    positional = declared.index("*") if "*" in declared else len(declared)
    arguments = [each.rpartition(" ") for each in declared if each != "*"]
    tensors = [at for at, (kind, _, _) in enumerate(arguments) if "Tensor" in kind]
    writes = [at for at in tensors if "!" in arguments[at][0]]
    shown = [at for at in tensors if at < positional or at not in writes]
    return Schema(
        op=op,
        names=tuple(name for _, _, name in arguments),
        shown=tuple(shown),
        reads=tuple(at for at in shown if at or "ignores_self" not in kinds),
        writes=tuple(writes),
        parameters=tuple(
            at
            for at, (kind, _, name) in enumerate(arguments)
            if name in PARAMETERS and _DISCRETE.fullmatch(kind)
        ),
        returns_arguments="!" in returns,
        kinds=frozenset(kinds),
    )
