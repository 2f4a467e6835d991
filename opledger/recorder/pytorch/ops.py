"""Running one op and logging its row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from opledger.graph import Argument, Category, Form
from opledger.recorder.arrays import spec_of
from opledger.recorder.journal import Journal
from opledger.recorder.memory import Foreign, Memory
from opledger.recorder.pytorch.roles import Roles
from opledger.recorder.pytorch.scopes import Scopes
from opledger.recorder.pytorch.spot.sampler import WINDOW, Sampler, Weighted
from opledger.recorder.pytorch.tensors import outline, tensor_argument, tensors_in
from opledger.storage.rows import BLOCKS_PER_OP

Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@dataclass(frozen=True)
class Target:
    """Where rows go. Fake tensors compute nothing, except on a tape, where they stand in."""

    journal: Journal
    memory: Memory
    scopes: Scopes
    ignored: type | None = FakeTensor
    sampler: Sampler | None = None

    def sampler_for(self, roles: Roles) -> Sampler | None:
        return self.sampler if Sampler.covers(roles) else None


def form_of(roles: Roles, values: Sequence[Any], results: Sequence[Tensor]) -> Form:
    args: dict[str, Argument] = {}
    for at in sorted((*roles.tensors, *roles.parameters)):
        value = tensor_argument(values[at]) if at in roles.tensors else values[at]
        if value is not None:
            args[roles.names[at]] = tuple(value) if isinstance(value, list | tuple) else value
    return Form(roles.op, args, tuple(map(spec_of, results)))


def logged(roles: Roles, run: Callable[..., Any], target: Target) -> Handler:
    """A function that runs an op and logs it, whatever its arguments."""
    journal, memory, sampler = target.journal, target.memory, target.sampler_for(roles)
    overwritten = [at for at in roles.writes if at not in roles.reads]

    def stays_foreign(values: Sequence[Any]) -> bool:
        if roles.category is not Category.ELEMENTWISE:
            return roles.category is Category.MOVEMENT
        read = tensors_in([values[at] for at in roles.reads])
        return not any(tensor.requires_grad for tensor in read) and memory.all_foreign(read)

    def handle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = roles.bind(args, kwargs)
        # Before the op runs, as it may give a sparse tensor new storage.
        blocks: list[int] = []
        for at in roles.reads:
            found = memory.read(tensors_in(values[at]))
            blocks += filter(None, found) if at in roles.writes else found
        is_foreign = Foreign in map(type, blocks) and stays_foreign(values)
        blocks += memory.kept(tensors_in([values[at] for at in overwritten]))
        form = (
            [outline(values[at]) for at in roles.tensors],
            [values[at] for at in roles.parameters] + [not values[at] for at in roles.dropout],
        )

        result = run(*args, **kwargs)

        writes = roles.training is None or values[roles.training]
        written = tensors_in([values[at] for at in roles.writes]) if writes else []
        results = tensors_in(result) or written
        if any(tensor.is_meta or type(tensor) is target.ignored for tensor in results):
            return result  # Nothing was computed.
        fresh = [tensor for tensor in results if not any(tensor is other for other in written)]
        key = (id(roles), *form[0], *map(_hashable, form[1]), outline(results), len(written))
        site = journal.sites.get(key)
        if site is None and sampler:
            site = sampler.define(key, roles, form_of(roles, values, results), values, result)
        elif site is None:
            site = journal.define(key, form_of(roles, values, results), len(fresh) + len(written))
        needs_grad = any(
            tensor.requires_grad for at in roles.reads for tensor in tensors_in(values[at])
        )
        scope = target.scopes.current(needs_grad)
        base = journal.write(site, scope, blocks)

        for number, tensor in enumerate(fresh + written, 1):
            block = base + min(number, BLOCKS_PER_OP - 1)
            if number > len(fresh):
                memory.write(tensor, block)
            elif number == 1 and roles.fills_result:
                memory.produce(tensor, block)
            else:
                memory.claim(tensor, block)
            if is_foreign and not scope & 1:  # Training makes activations and gradients.
                memory.taint(tensor)
        if sampler and isinstance(site, Weighted):
            seq = base // BLOCKS_PER_OP
            sampler.total += site.flops
            if seq >= sampler.end or site.weight > sampler.bars[seq % WINDOW]:
                sampler.look(seq, site, roles, values, result, blocks)
        return result

    return handle


def _hashable(parameter: Any) -> Any:
    return tuple(parameter) if type(parameter) is list else parameter


def zipped(
    roles: Roles,
    run: Callable[..., Any],
    memory: Memory,
    plan: Callable[[Roles, Callable[..., Any]], Handler],
) -> Handler:
    """For an op on lists, log a row for each index, or each parameter would depend on all."""
    # The op has run by the time its rows are logged, so each row is told its part of the result.
    # Those parts may share one new buffer, so a part that looks like a view has been written.
    log_row = plan(replace(roles, fills_result=True), lambda *_, result: result)
    numbers = {*roles.tensors, *roles.writes}

    def handle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if memory.awaited:
            memory.read(tensors_in(args))
        values = list(roles.bind(args, kwargs))
        results = run(*args, **kwargs)
        lists = [(at, values[at]) for at in numbers if isinstance(values[at], list | tuple)]
        returned = results if type(results) is tuple else [results]
        columns = [column for column in returned if type(column) is list and column]
        for index in range(max((len(items) for _, items in lists), default=0)):
            for at, items in lists:
                values[at] = items[index] if items else None
            row = tuple([column[index] for column in columns])
            log_row(tuple(values), {"result": row[0] if len(row) == 1 else row or None})
        return results

    return handle
