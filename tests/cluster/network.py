"""A real Ray cluster on machines that are namespaces, joined by a switch and with no route out.

Each machine has its own address, host name, process ids, home and Ray folder. They share the rest
of the disk, except that the workers see an empty folder in place of `Cluster.private`.
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

ADDRESSES = {"head": "10.77.0.1", "one": "10.77.0.2", "two": "10.77.0.3"}
HEAD = f"{ADDRESSES['head']}:6379"
RAY = [sys.executable, "-P", "-m", "ray.scripts.scripts"]
# To learn its own address, Ray looks up the route to a public one. Give it the head's instead.
_SITE = f"""import sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(self, name, path, target=None):
        if name == "ray._private.services":
            spec = PathFinder.find_spec(name, path)
            load = spec.loader.exec_module

            def exec_module(module):
                load(module)
                find = module.node_ip_address_from_perspective
                module.node_ip_address_from_perspective = lambda to=None: find(to or "{HEAD}")

            spec.loader.exec_module = exec_module
            return spec

sys.meta_path.insert(0, Finder())
"""
_OWN = ["--net", "--uts", "--mount", "--pid"]
# It reaps orphans, and ends with the test, which takes all of its machine's processes along.
_INIT = "import signal, sys; signal.signal(17, signal.SIG_IGN); print(flush=True); sys.stdin.read()"

_LISTEN = """import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
socket.send_fds(socket.socket(fileno=0), [b"."], [server.fileno()])"""


def why_not():
    """Why no such cluster can be made here, if so."""
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"needs {', '.join(missing)}, from iproute2 and util-linux"
    probe = ["unshare", *_OWN, "--fork", "--mount-proc", "ip", "link", "add", "type", "veth"]
    refused = subprocess.run(probe, capture_output=True).returncode
    return "needs the right to make network namespaces" if refused else None


class Machine:
    def __init__(self, env):
        self.env = env
        self._holder = subprocess.Popen(
            ["unshare", *_OWN, "--kill-child", "--mount-proc", sys.executable, "-Sc", _INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._holder.stdout.readline()
        (self.init,) = psutil.Process(self._holder.pid).children()
        self._namespace = os.readlink(f"/proc/{self.init.pid}/ns/pid")

    def command(self, *args, cwd="/"):
        enter = ["nsenter", "--target", str(self.init.pid), *_OWN]
        return [*enter, "env", "--chdir", str(cwd), *map(str, args)]

    def run(self, *args, cwd="/", env=None, check=True):
        # A file and not a pipe, which the daemons that a command leaves would hold open.
        with tempfile.TemporaryFile("w+") as output:
            status = subprocess.run(
                self.command(*args, cwd=cwd),
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            ).returncode
            output.seek(0)
            said = output.read()
        assert not (check and status), said
        return said

    def shell(self, *lines):
        return self.run("sh", "-ec", "\n".join(lines))

    def processes(self, word=""):
        """Those whose command line or title holds the word."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                ours = os.readlink(f"/proc/{process.pid}/ns/pid") == self._namespace
                if ours and process.status() != "zombie" and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def listen(self, port):
        """A socket of this process that listens on the machine's loopback."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = self.command(sys.executable, "-Sc", _LISTEN, port)
            subprocess.run(command, stdin=theirs, check=True)
            return socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.init.kill()
        self._holder.stdin.close()
        self._holder.stdout.close()


class Cluster:
    """A head with no GPU and no core to offer, and two workers with two made-up GPUs each."""

    def __init__(self, dashboard=False, env=None):
        self.root = Path(tempfile.mkdtemp(prefix="opl", dir="/tmp"))
        self.private = self.root / "private"
        self.machines, self._dashboard, self._ports = {}, dashboard, {}
        for name in ("private", "own", "site"):
            (self.root / name).mkdir()
        hosts = {"localhost": "127.0.0.1"} | ADDRESSES
        (self.root / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
        (self.root / "token").write_text(secrets.token_hex(32))
        (self.root / "site/sitecustomize.py").write_text(_SITE)
        path = [str(self.root / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        own = self.root / "own"
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not (name.lower().endswith("_proxy") or name.startswith(("GLOO_", "RAY_")))
        } | {
            "HOME": str(own),
            "PYTHONPATH": os.pathsep.join(path),
            "RAY_TMPDIR": str(own),
            "OPLEDGER_SPOOL": str(own / "spool"),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.root / "token"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_JOB_STOP_WAIT_TIME_S": "90",
            "RAY_raylet_start_wait_time_s": "300",
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            **(env or {}),
        }
        self._switch = Machine(self.env)

    def __enter__(self):
        try:
            self._switch.shell("ip link add switch type bridge", "ip link set switch up")
            self.boot("head")
            with ThreadPoolExecutor() as threads:
                list(threads.map(self.boot, ["one", "two"]))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for machine in (*self.machines.values(), self._switch):
            machine.close()
        shutil.rmtree(self.root)

    def __getitem__(self, name):
        return self.machines[name]

    def boot(self, name):
        machine = self.machines[name] = Machine(self.env)
        port = self._ports[name] = f"v{secrets.token_hex(4)}"
        ends = [port, "netns", self._switch.init.pid, "type", "veth"]
        ends += ["peer", "name", "eth0", "netns", machine.init.pid]
        enter = ["nsenter", "--target", self._switch.init.pid, "--net"]
        subprocess.run(list(map(str, [*enter, "ip", "link", "add", *ends])), check=True)
        self._switch.shell(f"ip link set {port} master switch up")
        machine.shell(
            f"hostname {name}",
            "ip link set lo up",
            f"ip address add {ADDRESSES[name]}/24 dev eth0",
            f"ip link set eth0 address 02:00:00:00:00:0{ADDRESSES[name][-1]} up",
            f"mount --bind {self.root}/hosts /etc/hosts",
            f"mount -t tmpfs none {self.root}/own",
            # Without it, Ray's head asks cloud metadata addresses where it is.
            f"echo {{}} >{self.root}/own/ray_bootstrap_config.yaml",
            *[f"mount -t tmpfs none {self.private}"] * (name != "head"),
        )
        assert machine.shell("ip route").split()[::9] == ["10.77.0.0/24"]
        options = [f"--node-ip-address={ADDRESSES[name]}", "--object-store-memory=100000000"]
        if name == "head":
            options += ["--head", "--num-cpus=0", f"--include-dashboard={self._dashboard}"]
        else:
            options += [f"--address={HEAD}", "--num-cpus=2", "--num-gpus=2"]
        said = machine.run(*RAY, "start", *options, env={"CUDA_VISIBLE_DEVICES": "4,6"})
        said += machine.shell(f"cat {self.root}/own/ray/session_2*/logs/*.err")
        assert "external connectivity" not in said, said

    def cut_off(self, name):
        """Its packets vanish, and nothing tells it so."""
        self._switch.shell(f"ip link set {self._ports[name]} nomaster")

    def reconnect(self, name):
        self._switch.shell(f"ip link set {self._ports[name]} master switch")

    def power_off(self, name):
        self.cut_off(name)
        self.machines.pop(name).close()
