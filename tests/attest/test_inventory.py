import threading
from pathlib import Path

import pynvml
import pytest

from opledger.attest import DeviceInfo, take_inventory
from opledger.attest.bounds import conforms
from opledger.attest.inventory import Host, NvLink, code_digest
from opledger.attest.messages import Utilisation
from opledger.attest.nvml import utilisation_gauge
from opledger.attest.utilisation import Meter
from opledger.attest.visibility import well_formed
from opledger.errors import UsageError
from tests.attest.fake_nvml import FakeCard, fail_to_start, install

SLICES = [
    FakeCard("MIG-d1", "H100 MIG 1g.10gb", cores=2048, mib=9984, instance=7),
    None,
    FakeCard("MIG-d2", "H100 MIG 3g.40gb", cores=7680, mib=40192, instance=2),
]
MACHINE = [
    FakeCard("GPU-aa11", links=[1, 1, None, "switch", 9]),
    FakeCard("GPU-aa22", "Tesla T4", (7, 5), 2560, 15360, 256, 5001),
    FakeCard("GPU-bb33", slices=SLICES),
]


def test_a_card_is_listed_with_all_that_nvml_says(monkeypatch: pytest.MonkeyPatch) -> None:
    sessions = install(monkeypatch, MACHINE)
    inventory = take_inventory()
    h100, t4, *_ = inventory.gpus
    assert h100 == DeviceInfo(
        kind="gpu",
        index=0,
        uuid="GPU-aa11",
        name="NVIDIA H100 80GB HBM3",
        capability=(9, 0),
        sms=132,
        memory_bytes=81559 << 20,
        free_bytes=80535 << 20,
        bytes_per_second=3_352_320_000_000,
        pci="00000000:01:00.0",
        nvlinks=(NvLink("GPU-aa22", 2), NvLink("switch", 1), NvLink("00000000:0A:00.0", 1)),
        mig=False,
        compute_mode="shared",
        driver="580.65.06",
        cuda="13.2",
    )
    assert (t4.sms, t4.bytes_per_second // 10**9, t4.nvlinks) == (40, 320, ())
    assert conforms(inventory.host, Host)
    assert not sessions


def test_a_card_in_mig_mode_is_listed_as_its_slices(monkeypatch: pytest.MonkeyPatch) -> None:
    install(monkeypatch, MACHINE)
    assert [(g.kind, g.index, g.sms, g.memory_bytes >> 20) for g in take_inventory().gpus[2:]] == [
        ("mig", 2, 16, 9984),
        ("mig", 2, 60, 40192),
    ]


VISIBLE = {
    "1,0": ["GPU-aa22", "GPU-aa11"],
    " 1 , 0": ["GPU-aa22", "GPU-aa11"],
    "0,-1,1": ["GPU-aa11"],
    "0,7,1": ["GPU-aa11"],
    "1gpu": ["GPU-aa22"],
    "0,0": [],
    "": [],
    "-1": [],
    "NoDevFiles": [],
    "GPU-aa22,GPU-aa11": ["GPU-aa22", "GPU-aa11"],
    "GPU-aa2": ["GPU-aa22"],
    "GPU-aa": [],
    "GPU-aa1,GPU-aa11": [],
    "GPU-aa11,1": ["GPU-aa11"],
    "1,GPU-aa11": ["GPU-aa22"],
    "2": ["MIG-d1"],
    "GPU-bb": ["MIG-d1"],
    "MIG-d2,MIG-d1": ["MIG-d2", "MIG-d1"],
    "MIG-d": [],
    "MIG-GPU-bb33/2/0": ["MIG-d2"],
}


@pytest.mark.parametrize("variable", VISIBLE)
def test_only_visible_devices_are_listed(monkeypatch: pytest.MonkeyPatch, variable: str) -> None:
    install(monkeypatch, MACHINE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    inventory = take_inventory()
    assert [gpu.uuid for gpu in inventory.gpus] == VISIBLE[variable]
    assert inventory.absence == (None if inventory.gpus else "CUDA_VISIBLE_DEVICES hides them all")


def test_what_a_card_does_not_say_is_left_unknown(monkeypatch: pytest.MonkeyPatch) -> None:
    install(monkeypatch, [FakeCard("GPU-1", cores=None, mib=None, bus_bits=None)])
    (gpu,) = take_inventory().gpus
    assert (gpu.sms, gpu.memory_bytes, gpu.free_bytes, gpu.bytes_per_second) == (None,) * 4


def test_exclusive_mode_is_detected(monkeypatch: pytest.MonkeyPatch) -> None:
    mode = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    install(monkeypatch, [FakeCard("GPU-1"), FakeCard("GPU-2", mode=mode)])
    assert [gpu.exclusive for gpu in take_inventory().gpus] == [False, True]


def test_a_lost_card_is_an_error_unless_it_is_hidden(monkeypatch: pytest.MonkeyPatch) -> None:
    install(monkeypatch, [FakeCard("GPU-1", lost=True), FakeCard("GPU-2")])
    with pytest.raises(UsageError, match="GPU is lost"):
        take_inventory()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [gpu.uuid for gpu in take_inventory().gpus] == ["GPU-2"]


def test_no_driver_is_no_gpu_and_a_broken_one_is_an_error(monkeypatch: pytest.MonkeyPatch) -> None:
    for code in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
        fail_to_start(monkeypatch, code)
        assert take_inventory().absence == "no NVIDIA driver is loaded"
    fail_to_start(monkeypatch, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    with pytest.raises(UsageError, match="version mismatch"):
        take_inventory()


@pytest.mark.parametrize("busy", [73, None])
def test_utilisation_is_read_where_there_is_one(monkeypatch: pytest.MonkeyPatch, busy) -> None:
    install(monkeypatch, [FakeCard("GPU-1", busy=busy)])
    with utilisation_gauge("GPU-1") as gauge:
        meter = Meter(gauge)
        with meter.watching():
            pass
    result = meter.result()
    assert (result and (result.mean, result.peak)) == (busy and (busy, busy))


def test_the_meter_reads_while_the_work_goes_on() -> None:
    readings, read = iter([20, 90]), threading.Semaphore(0)

    def gauge() -> int | None:
        read.release()
        return next(readings, None)

    meter = Meter(gauge)
    with meter.watching():
        assert read.acquire(timeout=60)
    assert meter.result() == Utilisation(mean=55, peak=90, readings=2)


def test_the_code_digest_covers_sources_and_names_and_not_the_place(tmp_path: Path) -> None:
    def digest(folder: str, files: dict[str, str]) -> bytes:
        for name, text in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(text)
        return code_digest(tmp_path / folder)

    first = digest("first", {"a.py": "1", "gpu/k.cu": "2"})
    assert digest("moved", {"a.py": "1", "gpu/k.cu": "2", "__pycache__/a.pyc": "3"}) == first
    assert digest("edited", {"a.py": "1", "gpu/k.cu": "3"}) != first
    assert digest("renamed", {"b.py": "1", "gpu/k.cu": "2"}) != first


@pytest.mark.parametrize(
    ("variable", "kept"),
    [("-1", ""), ("none", ""), ("2,-1,0", "2"), ("3, 1", "3, 1"), ("GPU-a,MIG-b,", "GPU-a,MIG-b")],
)
def test_ray_is_not_given_entries_that_name_no_device(variable, kept):
    assert well_formed(variable) == kept
