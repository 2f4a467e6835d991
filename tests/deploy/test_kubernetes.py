"""The manifests, put to a real API server that has KubeRay's definitions. No pod runs."""

import gzip
import re
import secrets
import shlex
import subprocess
from importlib.metadata import version

import pytest
import yaml
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from opledger.storage.identity import VARIABLE
from tests.commands import opledger
from tests.deploy.programs import DEPLOY, eventually, free_ports, need, server
from tests.graph.networks import shared

MANIFESTS = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
each_manifest = pytest.mark.parametrize("file", MANIFESTS, ids=lambda file: file.name)


def cluster_of(file):
    spec = yaml.safe_load(file.read_text())["spec"]
    return spec.get("rayClusterSpec", spec)


def pods_of(file):
    """The head's first."""
    cluster, spec = cluster_of(file), yaml.safe_load(file.read_text())["spec"]
    templates = [g["template"] for g in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    return [each["spec"] for each in (*templates, spec.get("submitterPodTemplate")) if each]


@each_manifest
def test_a_cluster_needs_a_token_and_only_its_head_has_the_key(file):
    cluster, (head, *others) = cluster_of(file), pods_of(file)
    assert (cluster["authOptions"]["mode"], cluster["rayVersion"]) == ("token", version("ray"))
    assert cluster["headGroupSpec"]["rayStartParams"]["num-gpus"] == "0"
    container = head["containers"][0]
    path = f"{container['volumeMounts'][0]['mountPath']}/identity.pem"
    assert {"name": VARIABLE, "value": path} in container["env"]
    assert "identity" not in str(others).lower()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    need("etcd", "kube-apiserver", "kubectl")
    definitions = [shared(f"kuberay/{name}.crd.yaml.gz") for name in ("rayclusters", "rayjobs")]
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    client, peer, port = free_ports(3)
    key = ec.generate_private_key(ec.SECP256R1())
    (folder / "accounts.pem").write_bytes(
        key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    )
    (folder / "accounts.pub").write_bytes(
        key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    )
    (folder / "tokens.csv").write_text(f"{token},test,1,system:masters\n")
    (folder / "config").touch()
    etcd = (
        f"etcd --unsafe-no-fsync --listen-peer-urls http://127.0.0.1:{peer} --listen-client-urls "
        f"http://127.0.0.1:{client} --advertise-client-urls http://127.0.0.1:{client}"
    )
    api = (
        f"kube-apiserver --etcd-servers=http://127.0.0.1:{client} --secure-port={port} "
        "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        "--cert-dir=. --token-auth-file=tokens.csv --service-account-issuer=test "
        "--service-account-key-file=accounts.pub --service-account-signing-key-file=accounts.pem"
    )
    options = (
        f"--kubeconfig=config --cache-dir=cache --server=https://127.0.0.1:{port} --token={token} "
        "--certificate-authority=apiserver.crt"
    )

    def run(command, given=""):
        """The error, if there is one."""
        done = subprocess.run(
            ["kubectl", *options.split(), *shlex.split(command)],
            cwd=folder,
            input=given,
            capture_output=True,
            text=True,
        )
        return done.stderr if done.returncode else None

    with server(folder, *etcd.split()), server(folder, *api.split()):
        eventually(lambda: run("get namespace default") is None)
        for definition in definitions:
            text = gzip.decompress(definition.read_bytes()).decode()
            assert run("apply --server-side -f -", text) is None
        eventually(lambda: run("wait --for=condition=Established --all crd") is None)
        assert run("label namespace default pod-security.kubernetes.io/enforce=restricted") is None
        assert run("create serviceaccount default") is None

        assert opledger("key", "new", folder / "identity.pem").status == 0
        (folder / "token").write_text(secrets.token_hex(32))
        manual = (DEPLOY.parent / "docs/deploy.md").read_text()
        preparation = re.findall(r"^kubectl (create .*)$", manual, re.MULTILINE)
        assert [run(command) for command in preparation] == [None] * 3
        yield run


DRY_RUN = "create --dry-run=server --validate=strict -f -"


@pytest.mark.slow
@each_manifest
def test_the_api_server_accepts_a_manifest_and_would_refuse_a_slip(kubectl, file):
    text = file.read_text()
    assert kubectl(DRY_RUN, text) is None
    assert "unknown field" in kubectl(DRY_RUN, text.replace("authOptions", "authOption"))
    assert "Unsupported value" in kubectl(DRY_RUN, text.replace("mode: token", "mode: tokens"))


@pytest.mark.slow
@each_manifest
def test_each_pod_is_valid_and_meets_the_restricted_standard(kubectl, file):
    """A definition checks a pod's fields, and only the pod itself whether they fit together."""
    for spec in pods_of(file):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
        assert kubectl(DRY_RUN, yaml.safe_dump(pod)) is None
    del spec["securityContext"]
    assert "violates PodSecurity" in kubectl(DRY_RUN, yaml.safe_dump(pod))


@pytest.mark.slow
@each_manifest
def test_the_manual_makes_the_secrets_that_a_manifest_names(kubectl, file):
    wanted = {
        cluster_of(file)["authOptions"]["secretName"]: "auth_token",
        pods_of(file)[0]["volumes"][0]["secret"]["secretName"]: r"identity\.pem",
    }
    for name, key in wanted.items():
        query = f"--allow-missing-template-keys=false -o 'jsonpath={{.data.{key}}}'"
        assert kubectl(f"get secret {name} {query}") is None
