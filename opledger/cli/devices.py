"""`opledger devices`."""

from opledger.attest import DeviceInfo, Inventory, take_inventory
from opledger.attest.inventory import Host
from opledger.cli.terminal import out, print_json, say, table
from opledger.words import UNKNOWN, plural, rate, size


def show_devices(json: bool) -> None:
    inventory = take_inventory()
    if json:
        print_json({"devices": inventory.gpus, "host": inventory.host, "no_gpu": inventory.absence})
        return
    if inventory.gpus:
        _show_gpus(inventory)
    else:
        say(out, "No GPU:", "bold", f"{inventory.absence}.")
    say(out, "Host:", "bold", host_line(inventory.host))


def host_line(host: Host) -> str:
    parts = host.cpu, plural(host.cores, "core"), size(host.memory_bytes), host.system
    return f"{host.name} ({', '.join(parts)})"


def _show_gpus(inventory: Inventory) -> None:
    gpus = inventory.gpus
    headers = ["GPU", "Name", "Capability", "SMs", "Memory", "Free", "Bandwidth", "MIG", "Mode"]
    table(headers, map(_row, gpus), right=(0, 2, 3, 4, 5, 6))
    out.print()
    names = {gpu.uuid: f"GPU {gpu.index}" for gpu in gpus}
    for gpu in gpus:
        links = ", ".join(f"{x.links} to {names.get(x.peer, x.peer)}" for x in gpu.nvlinks)
        say(out, f"GPU {gpu.index}:", "bold", f"{gpu.uuid}, NVLink: {links or 'none'}")
    say(out, "Driver:", "bold", f"{gpus[0].driver}, for CUDA up to {gpus[0].cuda or UNKNOWN}")


def _row(gpu: DeviceInfo) -> list[str]:
    return [
        str(gpu.index),
        gpu.name,
        ".".join(map(str, gpu.capability or [UNKNOWN])),
        str(gpu.sms or UNKNOWN),
        size(gpu.memory_bytes),
        size(gpu.free_bytes),
        rate(gpu.bytes_per_second),
        "slice" if gpu.kind == "mig" else {True: "on", False: "off", None: UNKNOWN}[gpu.mig],
        gpu.compute_mode or UNKNOWN,
    ]
