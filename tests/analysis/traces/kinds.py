"""What the recorder makes of each op of the installed PyTorch, as the importer keeps it.

Write the file again with `python -m tests.analysis.traces.kinds`.
"""

import textwrap
from collections import defaultdict

import torch
import torch.distributed._functional_collectives
import torch.distributed.fsdp

from opledger.analysis.traces.schemas import KINDS_FILE
from opledger.recorder.pytorch.roles import Kind, kind_of, name_of, roles_of

NAMESPACES = ("aten", "c10d", "_c10d_functional", "fsdp")


def kinds():
    """By op and overload. Only those ops are dispatched, and so traced, that have a kernel."""
    found = defaultdict(dict)
    for full in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        if namespace in NAMESPACES:
            func = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            kind, roles = kind_of(func), roles_of(func)
            unread = 0 in roles.tensors and 0 not in roles.reads
            words = [kind.name.lower()] * (kind is not Kind.PLAIN)
            words += ["ignores_self"] * (unread and kind in (Kind.PLAIN, Kind.ZIPPED))
            found[name_of(func)][overload or "default"] = frozenset(words)
    return found


def text():
    lists = defaultdict(set)
    for op, overloads in kinds().items():
        for word in frozenset.union(*overloads.values()):
            some = [overload for overload, words in overloads.items() if word in words]
            names = [op] if len(some) == len(overloads) else [f"{op}:{each}" for each in some]
            lists[word].update(name.removeprefix("aten.") for name in names)
    head = f"# What the recorder makes of the ops of PyTorch {torch.__version__.partition('+')[0]}"
    return f"{head}. Written by tests/analysis/traces/kinds.py.\n" + "".join(
        f'\n{word} = """\n{textwrap.fill(" ".join(sorted(names)), 100)}\n"""\n'
        for word, names in sorted(lists.items())
    )


if __name__ == "__main__":
    KINDS_FILE.write_text(text())
