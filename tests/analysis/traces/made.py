"""Traces and dumps written by hand, in PyTorch's formats."""

import json
import pickle

MM = "aten::mm(Tensor self, Tensor mat2) -> Tensor"
ALL_REDUCE = "c10d::allreduce_(Tensor[] tensors, ProcessGroup process_group) -> (Tensor[], Work)"


def tensor(storage, *shape, offset=0):
    return [storage, storage, offset, 0, 4, "cuda:0"], list(shape), "Tensor(float)"


def plain(value):
    return value, [], "String" if isinstance(value, str) else "Int"


class Trace:
    """Add nodes in the order in which they end."""

    def __init__(self, groups=None, world=1):
        self.nodes, self._next = [], 10
        if groups is not None:
            listed = [{"pg_name": "0", "ranks": [], "group_size": world}]
            listed += [{"pg_name": n, "ranks": r, "group_size": len(r)} for n, r in groups.items()]
            self.node("## process_group:init ##", [plain(json.dumps(listed))])

    def node(self, title, inputs=(), outputs=(), id=None):
        self._next += 10
        name, is_op, _ = title.partition("(")
        sides = [
            dict(
                zip(("values", "shapes", "types"), map(list, zip(*side, strict=True)), strict=False)
            )
            for side in (inputs, outputs)
        ]
        attrs = {"tid": 1, "op_schema": title if is_op else ""}
        self.nodes.append(
            {"id": id or self._next, "name": name.partition(".")[0], "ctrl_deps": 2}
            | {"inputs": sides[0], "outputs": sides[1]}
            | {"attrs": [{"name": k, "type": "", "value": v} for k, v in attrs.items()]}
        )
        return self._next

    def mm(self, left=1, right=2, result=3, size=2):
        square = size, size
        self.node(MM, [tensor(left, *square), tensor(right, *square)], [tensor(result, *square)])

    def all_reduce(self, size, group=None, place=0, number=1):
        """With a group, as on NCCL, and without, as on gloo."""
        value, shape, kind = tensor(1, size)
        data, start = ([value], [shape], f"GenericList[{kind}]"), self._next + 1
        if group is not None:
            fields = [number, [group, ""], place, "allreduce", [], [], -1, -1, 0]
            self.node("record_param_comms", [data, *map(plain, fields)], [data])
        self.node(ALL_REDUCE, [data, plain("<Object>")], [data], id=start)

    def text(self):
        process = self.nodes[0] | {
            "id": 1,
            "name": "[process]",
            "inputs": {},
            "attrs": self.nodes[0]["attrs"][:1],
        }
        nodes = ",\n".join(map(json.dumps, [*self.nodes, process]))
        head = '"schema": "1.1.1-chakra.0.0.4", "time": "2026-01-02 03:04:05"'
        return f'{{{head}, "nodes": [\n{nodes}\n], "finish_ts": 1}}'.encode()

    def save(self, path):
        path.write_bytes(self.text())
        return path


def save_dumps(folder, groups, calls, first=0):
    """`calls` has for each rank `(group, name, finished)` and perhaps a size, in the order made."""
    folder.mkdir(exist_ok=True)
    for rank, own in enumerate(calls):
        entries, counts = [], {}
        for at, (group, name, finished, *size) in enumerate(own or ()):
            is_p2p, key = "->" in name or "<-" in name, name.startswith(("send", "recv"))
            counts[group, key] = counts.get((group, key), 0) + 1
            entries.append(
                {
                    "record_id": first + at,
                    "process_group": (group, ""),
                    "profiling_name": f"nccl:{name}",
                    "collective_seq_id": counts.get((group, False), 0),
                    "p2p_seq_id": counts.get((group, True), 0),
                    "is_p2p": is_p2p,
                    "time_created_ns": 1_800_000_000_000_000_000 + 1_000_000 * at,
                    "state": "completed" if finished else "scheduled",
                    **{f"{side}_sizes": [size or [4]] for side in ("input", "output")},
                    **{f"{side}_dtypes": ["Float"] for side in ("input", "output")},
                }
            )
        config = {name: {"ranks": str(ranks)} for name, ranks in groups.items() if rank in ranks}
        if own is not None:
            dump = {"version": "2.9", "entries": entries, "pg_config": config, "pg_status": {}}
            (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump, 2))
    return folder
