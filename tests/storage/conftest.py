import contextlib

import pytest

from tests.s3 import Relay, seaweed


@pytest.fixture(scope="session")
def s3_port():
    with seaweed() as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """S3 as this process and its children find it, behind a relay of this test's own."""
    with contextlib.closing(Relay(s3_port)) as relay:
        for name, value in relay.environment.items():
            monkeypatch.setenv(name, value)
        yield relay


@pytest.fixture(autouse=True)
def spool(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("spool")
    monkeypatch.setenv("OPLEDGER_SPOOL", str(folder))
    return folder
