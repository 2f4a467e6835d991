"""The system's byte counters: real sockets, and a card that exists only as NVML's answers."""

import socket

import pynvml
import pytest

from opledger.recorder.counters import NvLinks, Sockets
from opledger.recorder.pytorch.state import traffic
from opledger.storage.digests import Counted
from opledger.storage.rows import Note
from tests.attest import fake_nvml


def test_sockets_count_only_new_tcp_bytes_and_keep_those_of_closed_ones():
    def move(sender, receiver, size):
        sender.sendall(bytes(size))
        receiver.recv(size, socket.MSG_WAITALL)
        receiver.sendall(b"!")  # It carries the acknowledgement.
        sender.recv(1)

    left, right = socket.socketpair()
    with socket.create_server(("127.0.0.1", 0)) as server, left, right:
        with socket.create_connection(server.getsockname()) as one, server.accept()[0] as other:
            move(one, other, 30_000)
            sockets = Sockets()
            move(one, other, 20_000)
            move(left, right, 10_000)
            counts = sockets.read()
        assert counts == pytest.approx((20_000, 20_000), abs=2_000)
        assert sockets.read() == pytest.approx(counts, abs=2_000)


class Card:
    def __init__(self, patch):
        self.kib, self.processes, self.status = [100, 200], 2, pynvml.NVML_SUCCESS
        self.sessions = fake_nvml.install(patch, [fake_nvml.FakeCard("GPU-0")])
        patch.setattr(pynvml, "nvmlDeviceGetFieldValues", self.fields)
        patch.setattr(
            pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda card: [None] * self.processes
        )

    def fields(self, card, asked):
        values = (pynvml.c_nvmlFieldValue_t * len(asked))()
        for value, (field, scope) in zip(values, asked, strict=True):
            assert scope == 2**32 - 1
            value.nvmlReturn = self.status
            value.value.ullVal = self.kib[field - pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX]
        return values


def test_nvlink_bytes_count_only_while_the_card_is_not_shared(monkeypatch):
    card, links = Card(monkeypatch), NvLinks("GPU-0")
    assert links.read() == (0, 0)
    card.kib = [101, 203]
    assert links.read() == (1024, 3072)
    card.kib, card.processes = [5000, 5000], 3
    with pytest.raises(OSError, match="shared"):
        links.read()
    card.kib, card.processes = [9000, 9000], 2
    assert links.read() == (1024, 3072)
    assert card.sessions == []


@pytest.mark.parametrize(
    ("status", "rows"),
    [
        (pynvml.NVML_SUCCESS, [Counted("NVLink", 1024, 0), Counted("NVLink", 2048, 0)]),
        (pynvml.NVML_ERROR_NOT_SUPPORTED, []),
        (pynvml.NVML_ERROR_NO_PERMISSION, [Note("unchecked", "Traffic over NVLink")]),
    ],
)
def test_a_cards_counters_are_logged_or_else_a_gap(monkeypatch, status, rows):
    class Outbox(list):
        put = list.append

    card, meter = Card(monkeypatch), traffic.Traffic(outbox := Outbox())
    monkeypatch.setattr(traffic, "_card", lambda: "GPU-0")
    card.status = status
    for _ in range(3):
        meter.read()
        card.kib[0] += 1
    assert outbox == rows
