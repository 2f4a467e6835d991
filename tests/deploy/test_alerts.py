"""Each alert fires when it should and no other does, by Prometheus's own evaluation."""

import subprocess

import pytest
import yaml

from tests.deploy.programs import DEPLOY, need

ALERTS = DEPLOY / "monitoring/alerts.yaml"

# One value a minute. `5x60` is 5 at minutes 0 to 60, and `_x10` is ten minutes with none.
DEVICE = {"device_failed": "0x60", "device_lag_seconds": "0.7x60", "device_unsent_bytes": "9x60"}
HEALTHY = {
    "run_devices": "2x60",
    "audit_running_seconds": "3x60",
    **dict.fromkeys(("run_flops", "checkpoint_flops"), "8e24x60"),
    **dict.fromkeys(("run_flops_limit", "checkpoint_flops_limit"), "1e25x60"),
    **{f'{name} device="{rank}"': values for name, values in DEVICE.items() for rank in "01"},
}
GONE = {name: f"{values.replace('x60', 'x9')} stale" for name, values in HEALTHY.items()}
FINDING = 'findings_total code="stalled"'

# What differs from a healthy run, the minute, and the alerts that then fire.
CASES = {
    "healthy": ({}, 20, []),
    "the first finding": ({FINDING: "_x10 1x50"}, 10, ["Finding"]),
    "an old finding": ({FINDING: "_x10 1x50"}, 41, []),
    "another finding": ({FINDING: "1x44 2x15"}, 46, ["Finding"]),
    "a finding of a cluster since deleted": ({FINDING: "_x10 1 stale"}, 20, ["Finding"]),
    "a lost notary": ({'losses_total part="notary"': "_x10 1x50"}, 11, ["PartLost"]),
    "a closed run": (GONE | {'runs_ended_total outcome="passed"': "_x10 1 stale"}, 20, []),
    "a killed launcher": (GONE, 20, ["RunVanished"]),
    "no closing verdict": (
        GONE | {'runs_ended_total outcome="unclosed"': "_x10 1x50"},
        20,
        ["RunVanished"],
    ),
    "a silent device": ({'device_failed device="1"': "0x9 stale"}, 13, ["DeviceUnrecorded"]),
    "one missed scrape": ({'device_failed device="1"': "0x9 stale 0x40"}, 12, []),
    "a full disk everywhere": (
        {f'device_failed device="{rank}"': "0x9 1x50" for rank in "01"},
        13,
        ["DeviceUnrecorded"],
    ),
    "lag": ({'device_lag_seconds device="0"': "0+60x60"}, 4, ["SealingLags"]),
    "an outage": ({'device_unsent_bytes device="0"': "0+9e6x60"}, 8, ["UploadsWait"]),
    "a stuck audit": ({"audit_running_seconds": "0+60x60"}, 11, ["AuditSlow"]),
    "a large run": ({"run_flops": "9.1e24x60"}, 1, ["FlopsNearLimit"]),
    "a large checkpoint": ({"checkpoint_flops": "9.1e24x60"}, 1, ["CheckpointNearLimit"]),
}


def test_every_alert_has_a_case():
    rules = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    tested = {f"Opledger{name}" for *_, names in CASES.values() for name in names}
    assert {rule["alert"] for rule in rules} == tested


def series(name, values):
    metric, _, label = name.partition(" ")
    return {"series": f'ray_opledger_{metric}{{run="r",script="s",{label}}}', "values": values}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_alert_fires_for_its_own_cause_alone(case, tmp_path):
    need("promtool")
    changes, minute, firing = CASES[case]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f'{{alertname="Opledger{n}"}}', "value": 1} for n in firing],
    }
    inputs = [series(*each) for each in (HEALTHY | changes).items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    done = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "test.yaml"], capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
