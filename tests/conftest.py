import os
import signal

import pytest

# Tests run side by side, and BLAS's threads would spin against each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def private_environment(tmp_path_factory):
    """Keep tests away from the user's identity key, and their ranks on loopback."""
    # A job that a shell starts in the background has this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", "/dev/null")
        for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "RAY_ADDRESS", "OPLEDGER_IDENTITY"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
