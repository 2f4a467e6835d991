import base64
import os
import stat

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import opledger as api
from opledger.storage.identity import (
    VARIABLE,
    identity_is_explicit,
    spell_key,
    using_identity,
)
from opledger.storage.records import public_key
from tests.commands import opledger


@pytest.fixture(autouse=True)
def home(folder, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    monkeypatch.delenv(VARIABLE, raising=False)


def private(key, form=pem.PrivateFormat.PKCS8, encryption=None):
    return key.private_bytes(pem.Encoding.PEM, form, encryption or pem.NoEncryption())


@pytest.mark.parametrize("form", ["pem", "text", "openssh"])
def test_an_auditor_verifies_only_while_trusting_the_exported_key(folder, form):
    key = opledger("key", "new", "lab.pem", "--json").json["key"]
    with using_identity("lab.pem"), api.record():
        pass
    exported = opledger("key", "export", "--identity", "lab.pem", "--format", form, "-o", "lab.pub")
    assert exported.status == 0

    def codes():
        return [finding["code"] for finding in opledger("verify", "--json").json["findings"]]

    assert codes() == ["untrusted-key"]
    assert opledger("key", "trust", "lab.pub", "--name", "The Lab").status == 0
    assert opledger("key", "trust", key, "--json").json == {"name": "The Lab", "key": key}
    assert opledger("key", "trust", key, "--name", "alias").status == 0
    listed = opledger("key", "list", "--json").json
    assert [(row["name"], row["key"]) for row in listed] == [("The Lab", key), ("alias", key)]
    assert codes() == []
    assert opledger("key", "untrust", "alias", "--json").json["names"] == ["The Lab", "alias"]
    assert codes() == ["untrusted-key"]
    assert not (folder / "config/opledger/identity.pem").exists()


def test_the_option_comes_before_the_variable_and_that_before_the_config_folder(monkeypatch):
    default = opledger("key", "show", "--json").json["key"]
    a, b = (opledger("key", "new", name, "--json").json["key"] for name in "ab")
    assert stat.S_IMODE(os.stat("a").st_mode) == 0o600
    assert opledger("key", "show", "--identity", "b", "--json").json["key"] == b
    assert not identity_is_explicit()
    monkeypatch.setenv(VARIABLE, "a")
    assert identity_is_explicit()
    assert opledger("key", "show", "--identity", "b", "--json").json["key"] == b
    assert opledger("key", "show", "--json").json["key"] == a
    assert [row["key"] for row in opledger("key", "list", "--json").json] == [a, default]


def test_a_named_identity_is_never_made(folder, monkeypatch):
    monkeypatch.setenv(VARIABLE, "secret/identity.pem")
    result = opledger("key", "show")
    assert (result.status, "No such file" in result.err) == (2, True)
    assert opledger("key", "show", "--identity", "").status == 2
    assert os.listdir(folder) == []


def test_an_identity_may_be_a_mounted_secret_a_pipe_or_from_ssh_keygen(folder):
    key = Ed25519PrivateKey.generate()
    # The kubelet writes a dated folder, links `..data` to it, and links each file through that.
    (folder / "..2027_01_01").mkdir()
    (folder / "..2027_01_01/identity.pem").write_bytes(private(key))
    (folder / "..data").symlink_to("..2027_01_01")
    (folder / "identity.pem").symlink_to("..data/identity.pem")
    (folder / "ssh").write_bytes(private(key, pem.PrivateFormat.OpenSSH))
    (folder / "windows").write_bytes(b"\xef\xbb\xbf" + private(key).replace(b"\n", b"\r\n"))
    reader, writer = os.pipe()
    os.write(writer, private(key))
    os.close(writer)
    for file in ("identity.pem", "ssh", "windows", f"/dev/fd/{reader}"):
        shown = opledger("key", "show", "--identity", file, "--json").json
        assert shown["key"] == spell_key(public_key(key))
    os.close(reader)
    os.chmod("ssh", 0o644)
    assert "Every user may read" in opledger("key", "show", "--identity", "ssh").out


def test_what_is_not_an_identity_is_refused(folder):
    locked = private(Ed25519PrivateKey.generate(), encryption=pem.BestAvailableEncryption(b"x"))
    (folder / "locked").write_bytes(locked)
    (folder / "curve").write_bytes(private(ec.generate_private_key(ec.SECP256R1())))
    opledger("key", "export", "-o", "public")
    for file in ("locked", "curve", "public", "/dev/zero"):
        assert "not an unencrypted Ed25519" in opledger("key", "show", "--identity", file).err
    assert "is a folder" in opledger("key", "show", "--identity", ".").err


def test_a_private_key_in_the_wrong_place_is_refused_and_not_repeated(folder, monkeypatch):
    key = Ed25519PrivateKey.generate()
    texts = [private(key).decode(), private(key, pem.PrivateFormat.OpenSSH).decode()]
    texts += [texts[0].split("\n")[1], base64.b64encode(private(key)).decode()]
    for text in texts:
        (folder / "file").write_text(text)
        results = [
            opledger("key", "show", f"--identity={text}"),
            opledger("key", "new", "--", text),
            opledger("key", "trust", "--", text),
            opledger("key", "untrust", "--", text),
            opledger("key", "trust", "file"),
        ]
        with monkeypatch.context() as patch:
            patch.setenv(VARIABLE, text)
            results.append(opledger("key", "show"))
        for result in results:
            assert result.status == 2
            assert max(text.split("\n"), key=len)[-24:] not in result.out + result.err


def test_no_command_replaces_a_key(folder):
    a, b = (opledger("key", "new", name, "--json").json["key"] for name in "ab")
    before = (folder / "a").read_bytes()
    assert opledger("key", "new", "a").status == 2
    assert opledger("key", "export", "--identity", "a", "-o", "a").status == 2
    assert (folder / "a").read_bytes() == before
    assert opledger("key", "trust", a, "--name", "lab").status == 0
    assert "Another key" in opledger("key", "trust", b, "--name", "lab").err
    assert opledger("key", "trust", b, "--name", "../identity").status == 2
    (folder / "both").write_text(f"{a}\n{b}\n")
    assert "more than one" in opledger("key", "trust", "both").err
    assert [row["key"] for row in opledger("key", "list", "--json").json] == [a]


def test_a_damaged_trusted_key_is_named_and_can_be_removed(folder):
    opledger("key", "trust", "ab" * 32, "--name", "lab")
    (folder / "config/opledger/trusted/lab.pub").write_text("scribble")
    assert "lab.pub is not a public key" in opledger("key", "list").err
    assert opledger("key", "untrust", "lab").status == 0
    assert opledger("key", "list", "--json").json == []
