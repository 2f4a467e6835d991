"""A real S3 server on loopback, and a relay in front of it that counts requests and can fail."""

import contextlib
import json
import re
import shutil
import socket
import struct
import subprocess
import tempfile
import threading
import time
import uuid
from pathlib import Path

import psutil
import pytest
from pyarrow import fs

KEY, SECRET, REGION, BUCKET = "tester", "secret-of-the-tests", "us-east-1", "ledgers"
_EMPTY_VOLUME = bytes([3, 0, 0, 0, 0, 0, 0, 0])
_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP/1\.1\r\n")


def client(port):
    return fs.S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region=REGION,
        endpoint_override=f"http://127.0.0.1:{port}",
        allow_bucket_creation=True,
        allow_delayed_open=True,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
    )


@contextlib.contextmanager
def seaweed():
    """Yields the port of a server that has one empty bucket."""
    if not (weed := shutil.which("weed")):
        pytest.skip("needs SeaweedFS: `weed` is not on PATH")
    with tempfile.TemporaryDirectory(prefix="weed") as folder:
        user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        actions = {"actions": ["Admin", "Read", "Write", "List"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user | actions]}))
        # SeaweedFS 4.18 takes no write in its first 15 s if it has a volume with an id above 0.
        Path(folder, f"{BUCKET}_0.dat").write_bytes(_EMPTY_VOLUME)
        Path(folder, f"{BUCKET}_0.idx").touch()
        parts = ("s3", "master", "volume", "filer")
        with contextlib.ExitStack() as held:
            ports = {
                f"{part}.{kind}": held.enter_context(_listener()).getsockname()[1]
                for part in parts
                for kind in ("port", "port.grpc")
            }
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.electionTimeout": "100ms",
            "master.heartbeatInterval": "50ms",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 16,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": f"{folder}/s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": f"{folder}/s3.sock",
            "filer.localSocket": f"{folder}/filer.sock",
        }
        command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
        with open(f"{folder}/log", "w") as log:
            server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            _wait_for(server, ports["s3.port"], Path(folder, "log"))
            connections = psutil.Process(server.pid).net_connections()
            ends = {end.ip for each in connections for end in (each.laddr, each.raddr) if end}
            assert ends == {"127.0.0.1"}
            yield ports["s3.port"]
        finally:
            server.kill()
            server.wait()
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def _listener():
    return socket.create_server(("127.0.0.1", 0), backlog=256)


def _wait_for(server, port, log):
    deadline = time.monotonic() + 120
    while True:
        assert server.poll() is None, log.read_text()
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            client(port).create_dir(BUCKET)
            with client(port).open_output_stream(f"{BUCKET}/ready") as file:
                file.write(b"ready")
            return
        except OSError:
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)


class Relay:
    """`fault(method, target)` may answer `reset`, `hang`, `busy` or `lose` (the reply)."""

    def __init__(self, port):
        self.direct = client(port)
        self.requests = []
        self.fault = lambda method, target: None
        self.delay = 0
        self.most_at_once = self._at_once = 0
        self._lock = threading.Lock()
        self._upstream = port
        self._listener = _listener()
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self._accept, daemon=True).start()

    def ledger(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex}"

    def fail(self, how="reset"):
        """Fail every request from now on, or with None, none."""
        self.fault = lambda method, target: how

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        far, losing = socket.create_connection(("127.0.0.1", self._upstream)), threading.Event()
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._reply, args=(far, near, losing), daemon=True).start()
        with near, far, contextlib.suppress(OSError):
            fault = None
            while data := near.recv(1 << 20):
                if request := _REQUEST.match(data):
                    fault = self._arrive(request[1].decode(), request[2].decode())
                if fault == "lose":
                    losing.set()
                if fault == "busy":
                    near.sendall(b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n")
                if fault in ("reset", "busy"):
                    break
                if fault != "hang":
                    far.sendall(data)
            if fault == "reset":
                near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            far.shutdown(socket.SHUT_RDWR)

    def _arrive(self, method, target):
        with self._lock:
            self.requests.append((method, target))
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        time.sleep(self.delay)
        with self._lock:
            self._at_once -= 1
        return self.fault(method, target)

    def _reply(self, far, near, losing):
        with contextlib.suppress(OSError):
            while data := far.recv(1 << 20):
                if losing.is_set() and not data.startswith(b"HTTP/1.1 100"):
                    break
                near.sendall(data)
            near.shutdown(socket.SHUT_RDWR)
