"""A real run, scraped by a real Prometheus with the configuration, rules and queries of deploy/."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest
import requests
import yaml

from tests.commands import OPLEDGER, opledger, script
from tests.deploy.programs import DEPLOY, eventually, free_ports, need, server

MONITORING = DEPLOY / "monitoring"
LIMIT = 10**19
"""Two ranks' figures together pass 2^63."""

HEAD = """
    import os, sys
    from opledger.cluster.connection import connect

    with connect(None):
        import ray
        address, port = ray.get_runtime_context().gcs_address, ray.nodes()[0]["MetricsExportPort"]
        os.write(1, f"{address} {port} {os.environ['RAY_AUTH_TOKEN_PATH']}\\n".encode())
        sys.stdin.read()
"""

WORKLOAD = f"""
    import os, time
    import numpy as np
    import opledger

    weights, file = np.ones(4), f"rank-{{os.environ['RANK']}}.npy"
    opledger.declare("train", weights, weights, flops={LIMIT * 48 // 100})
    np.save(file, weights)
    opledger.checkpoint(file, weights)
    while not os.path.exists("go"):
        time.sleep(0.05)
    opledger.declare("train", weights, weights, flops={LIMIT // 10})
"""


@contextlib.contextmanager
def prometheus(folder, target, token):
    """Gives a function from a query to its series. Only the discovery of pods is replaced."""
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(MONITORING / file) for file in config["rule_files"]]
    (job,) = config["scrape_configs"]
    del job["kubernetes_sd_configs"]
    found = {"name": "pod", "label_ray_io_is_ray_node": "yes", "container_port_name": "metrics"}
    labels = {f"__meta_kubernetes_pod_{name}": value for name, value in found.items()}
    job["static_configs"] = [{"targets": [target], "labels": labels}]
    job["authorization"]["credentials_file"] = token
    (folder / "prometheus.yaml").write_text(yaml.dump(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def query(expression):
        with contextlib.suppress(requests.ConnectionError):
            reply = requests.get(f"http://{address}/api/v1/query", {"query": expression})
            assert reply.status_code in (200, 503), reply.text
            return reply.json()["data"]["result"] if reply.ok else None

    options = "--config.file=prometheus.yaml", "--storage.tsdb.path=data"
    with server(folder, "prometheus", *options, f"--web.listen-address={address}"):
        yield query


@pytest.mark.slow
def test_a_runs_figures_reach_the_dashboard_and_its_last_finding_raises_an_alert(folder):
    need("prometheus")
    (folder / "policy.toml").write_text(f"max_run_flops = '{LIMIT}'\nmax_checkpoint_flops = 1e26")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    often = os.environ | {"RAY_metrics_report_interval_ms": "2000"}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, script(folder, HEAD, "head.py")]
        head = stack.enter_context(subprocess.Popen(command, env=often, **pipes))
        address, port, token = head.stdout.readline().split()
        query = stack.enter_context(prometheus(folder, f"127.0.0.1:{port}", token))
        joining = {"RAY_AUTH_TOKEN_PATH": token, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        options = ["--address", address, "-n", "2", "--policy", "policy.toml"]
        command = [*OPLEDGER, "run", *options, script(folder, WORKLOAD, 'tr"aín.py')]
        run = stack.enter_context(subprocess.Popen(command, env=often | joining))
        stack.callback((folder / "go").touch)

        def values(name):
            return [float(each["value"][1]) for each in query(f"ray_opledger_{name}") or ()]

        def firing():
            return {each["metric"]["alertname"] for each in query('ALERTS{alertstate="firing"}')}

        def sealed():
            devices = sorted(folder.glob("ledger/ops/*/*"))
            return sum(file.stat().st_size for device in devices for file in device.iterdir())

        eventually(lambda: values("checkpoints") == [2] and len(values("device_ops")) == 2)
        eventually(lambda: sum(values("device_bytes")) == sealed())
        (status,) = opledger("sql", "ledger", "select count(*) as ops from ops", "--json").json
        assert sum(values("device_ops")) == status["ops"]
        assert (values("run_flops"), values("run_flops_limit")) == ([0.96 * LIMIT], [LIMIT])
        assert values("checkpoint_flops_limit") == [1e26]
        assert 0.48 * LIMIT <= values("checkpoint_flops")[0] <= 0.96 * LIMIT
        assert (values("audit_ok"), values("device_lag_seconds")) == ([1], [0, 0])
        assert values("audit_seconds")[0] > 0
        eventually(lambda: firing() == {"OpledgerFlopsNearLimit"})
        assert requests.get(f"http://127.0.0.1:{port}/metrics").status_code == 401

        live = {each["metric"]["__name__"] for each in query('{__name__=~"ray_opledger_.+"}')}
        counters = {f"ray_opledger_{name}_total" for name in ("findings", "losses", "runs_ended")}
        alerts = (MONITORING / "alerts.yaml").read_text()
        assert set(re.findall(r"ray_opledger_\w+", alerts)) <= live | counters
        manual = (DEPLOY.parent / "docs/deploy.md").read_text()
        assert all(f"`{name.removeprefix('ray_opledger_')}`" in manual for name in live | counters)

        panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        queries = [re.sub(r"\$__\w+", "5m", each).replace("$run", ".+") for each in queries]
        eventually(lambda: all(query(each) for each in queries if "findings" not in each))

        (folder / "go").touch()
        assert run.wait(120) == 1
        eventually(lambda: not values("run_devices") and firing() == {"OpledgerFinding"})
        assert values('findings_total{code="policy-run-flops"}') == [1]
        assert values('runs_ended_total{outcome="failed"}') == [1]
        assert all(query(each) for each in queries if "findings" in each)
