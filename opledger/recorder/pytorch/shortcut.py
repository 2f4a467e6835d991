"""The hot path: `ops.logged` for the usual case, written out in a straight line for each op.

Usual means that each tensor argument is plain, that each storage read holds one block, and that
each one written is written whole. Anything else goes to the general handler, before the op has run.
A loop or a call costs about as much here as the work itself, which is why the code is generated.
"""

from collections.abc import Callable, Sequence
from time import time_ns
from typing import Any

from torch import Tensor, strided

from opledger.recorder.pytorch.ops import Handler, Target, form_of
from opledger.recorder.pytorch.roles import Roles
from opledger.recorder.pytorch.spot.sampler import WINDOW
from opledger.recorder.pytorch.tensors import outline, tensors_in
from opledger.storage.ring import OP_HEADER, PACK
from opledger.storage.rows import BLOCKS_PER_OP

_TEMPLATE = """
def handle(args, kwargs):
    values = {values}{guard}
    blocks = ()
    needs_grad = False
    try:
{arguments}
    except (AttributeError, RuntimeError):
        return general(args, kwargs)  # A list, or memory that is new or has no storage.
    key = (IDENTITY, {key})
    result = run(*args, **kwargs)
{results}
    site = sites.get(key) or define(key, bind(args, kwargs), result)
    record = PACK[{header} + len(blocks)](site, scope_of(needs_grad), time_ns() // 1000, *blocks)
    block = (seq := append(record)) * {blocks_per_op}
{writes}{sample}
    return result
"""

_ARGUMENT = """
        tensor = values[{at}]
        if type(tensor) in NUMBERS:
            storage{at} = shape{at} = dtype{at} = None
        else:
            storage{at} = tensor.untyped_storage()
            shape{at}, dtype{at} = tensor.shape, tensor.dtype"""
_READ = """
            block = storage{at}.{mark}
            if type(block) is not int:
                return general(args, kwargs)
            blocks += (block,)
            needs_grad = needs_grad or tensor.requires_grad"""
_KNOWN = """
            storage{at}.{mark}"""
_WHOLE = """
            if tensor.nbytes != storage{at}.nbytes():
                return general(args, kwargs)"""
_WRITE = """
    if storage{at} is not None:
        storage{at}.{mark} = block = block + 1"""

_RESULTS = """
    if type(result) is Tensor and not result.is_meta:
        try:
            storage = result.untyped_storage()
            key += (result.shape, result.dtype)
        except RuntimeError:
            storage = None
            key += (outline(result),)
    elif type(result) in NUMBERS:
        storage = None
    elif is_nothing(result):
        return result
    else:
        storage = None
        key += (outline(result),)"""
_CLAIM = """
    if storage is not None and not hasattr(storage, "{mark}"):
        storage.{mark} = block + 1
    elif type(result) not in NUMBERS:
        claim(result, block)"""

_IN_TRAINING = """
    if not values[{at}]:
        return general(args, kwargs)"""

_PAST_RESULTS = """
    block += len(result)"""

_SAMPLE = f"""
    sampler.total += site.flops
    if seq >= sampler.end or site.weight > bars[seq % {WINDOW}]:
        sampler.look(seq, site, roles, bind(args, kwargs), result, blocks)"""


def shortcut(roles: Roles, run: Callable[..., Any], target: Target, general: Handler) -> Handler:
    """A quicker handler, for an op that either returns new tensors or updates its arguments, or
    that in training does both."""
    does_both = roles.training is not None
    if not (set(roles.writes) <= set(roles.reads) if does_both else roles.is_pure_or_in_place):
        return general
    returns = does_both or not roles.writes
    journal, memory, mark = target.journal, target.memory, target.memory.mark

    sampler = target.sampler_for(roles)

    def define(key: tuple[Any, ...], values: Sequence[Any], result: Any) -> int:
        if sampler:
            form = form_of(roles, values, tensors_in(result))
            return sampler.define(key, roles, form, values, result)
        outputs = tensors_in([result if returns else None, [values[at] for at in roles.writes]])
        return journal.define(
            key, form_of(roles, values, tensors_in(result) or outputs), len(outputs)
        )

    def is_nothing(result: Any) -> bool:
        first = tensors_in(result)[:1]
        return bool(first) and (first[0].is_meta or type(first[0]) is target.ignored)

    def claim(result: Any, block: int) -> None:
        for number, tensor in enumerate(tensors_in(result), 1):
            own = block + min(number, BLOCKS_PER_OP - 1)
            if tensor.layout is strided and not hasattr(storage := tensor.untyped_storage(), mark):
                setattr(storage, mark, own)
            else:
                (memory.produce if number == 1 and roles.fills_result else memory.claim)(
                    tensor, own
                )

    def spell(template: str, numbers: Sequence[int]) -> str:
        return "".join(template.format(at=at, mark=mark) for at in numbers)

    last = max((*roles.tensors, *roles.parameters, *roles.dropout), default=-1)
    bound = "args + DEFAULTS[len(args):]" if last < roles.positional else "bind(args, kwargs)"
    source = _TEMPLATE.format(
        values=f"args if len(args) > {last} else {bound}",
        arguments="".join(
            spell(
                _ARGUMENT
                + (_READ if at in roles.reads else _KNOWN * (at in roles.writes))
                + _WHOLE * (at in roles.writes),
                [at],
            )
            for at in roles.tensors
        )
        or "        pass",
        key=spell("shape{at}, dtype{at}, ", roles.tensors)
        + spell(
            "tuple(values[{at}]) if type(values[{at}]) is list else values[{at}], ",
            roles.parameters,
        )
        + spell("not values[{at}], ", roles.dropout),
        sample=_SAMPLE if sampler else "",
        guard=spell(_IN_TRAINING, [] if roles.training is None else [roles.training]),
        results=_RESULTS * returns,
        writes=spell(_CLAIM, [0]) * returns
        + _PAST_RESULTS * does_both
        + spell(_WRITE, roles.writes),
        header=OP_HEADER,
        blocks_per_op=BLOCKS_PER_OP,
    )
    names: dict[str, Any] = {
        "PACK": PACK,
        "DEFAULTS": roles.defaults,
        "IDENTITY": object(),
        "NUMBERS": frozenset({type(None), float, int, bool}),
        "Tensor": Tensor,
        "time_ns": time_ns,
        "outline": outline,
        "bind": roles.bind,
        "sites": journal.sites,
        "append": journal.append,
        "scope_of": target.scopes.current,
        "run": run,
        "general": general,
        "define": define,
        "is_nothing": is_nothing,
        "claim": claim,
        "roles": roles,
        "sampler": sampler,
        "bars": sampler.bars if sampler else None,
    }
    exec(compile(source, f"<opledger: {roles.op}>", "exec"), names)
    handler: Handler = names["handle"]
    return handler
