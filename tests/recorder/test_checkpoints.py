import io
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from blake3 import blake3
from torch import save as imported_earlier

MM = 2 * 16 * 16 * 16


def product():
    return torch.randn(16, 16) @ torch.randn(16, 16)


def to_open_file(value, **options):
    with open("x.pt", "wb") as file:
        torch.save(value, file, **options)


def through_a_buffer(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    Path("x.part").write_bytes(buffer.getvalue())
    Path("x.part").rename("x.pt")


def through_a_temporary_file(value):
    descriptor, name = tempfile.mkstemp(dir=".")
    with os.fdopen(descriptor, "wb") as file:
        torch.save(value, file)
    os.replace(name, "x.pt")


def through_a_temporary_folder(value):
    os.mkdir("partial")
    torch.save(value, os.path.abspath("partial/x.pt"))
    os.rename("partial", "whole")
    shutil.move("whole/x.pt", ".")


SAVES = {
    "path": lambda value: torch.save(value, "x.pt"),
    "pathlib": lambda value: imported_earlier(value, Path("./x.pt")),
    "legacy": lambda value: torch.save(value, "x.pt", _use_new_zipfile_serialization=False),
    "open file": to_open_file,
    "legacy open file": lambda value: to_open_file(value, _use_new_zipfile_serialization=False),
    "buffer": through_a_buffer,
    "temporary file": through_a_temporary_file,
    "temporary folder": through_a_temporary_folder,
}


@pytest.mark.parametrize("how", SAVES)
def test_a_save_is_known_by_its_bytes_and_its_last_name(recorded, how):
    with recorded() as run:
        SAVES[how]({"w": product(), "step": 3})
    (saved,) = run.session.checkpoints
    data = Path("x.pt").read_bytes()
    assert (saved.path, saved.lineage.total) == ("x.pt", MM)
    assert [(file.digest, file.size) for file in saved.files] == [
        (blake3(data).hexdigest(), len(data))
    ]


@pytest.mark.parametrize("how", ["path", "open file", "buffer"])
def test_recording_does_not_change_the_saved_bytes(recorded, how):
    value = product()
    SAVES[how](value)
    plain = Path("x.pt").read_bytes()
    with recorded():
        SAVES[how](value)
    assert Path("x.pt").read_bytes() == plain


LOADS = {
    "path": lambda: torch.load("moved.pt"),
    "mmap": lambda: torch.load("moved.pt", mmap=True),
    "map_location": lambda: torch.load("moved.pt", map_location=lambda storage, _: storage.clone()),
    "buffer": lambda: torch.load(io.BytesIO(Path("moved.pt").read_bytes())),
}


@pytest.mark.parametrize("how", LOADS)
def test_a_resumed_run_inherits_by_content(recorded, how):
    with recorded() as first:
        torch.save(product(), "x.pt")
    os.rename("x.pt", "moved.pt")
    with recorded() as second:
        torch.save(LOADS[how]() @ torch.ones(16, 16), "y.pt")
    (saved,) = second.session.checkpoints
    assert (saved.lineage.total, saved.parents) == (2 * MM, (f"{first.session.run}/1",))
    assert second.gaps == set()


def test_a_file_that_no_run_saved_has_unknown_ancestry(recorded):
    torch.save(product(), "downloaded.pt")
    with recorded() as run:
        torch.save(torch.load("downloaded.pt") * 2, "x.pt")
    assert run.session.checkpoints[0].at_least
    assert run.gaps == {("unknown-ancestry", "downloaded.pt")}


def test_overwriting_and_deleting_lose_no_checkpoint(recorded):
    with recorded() as run:
        weights = product()
        for _ in range(3):
            weights = weights @ weights
            torch.save(weights, "last.pt")
        os.remove("last.pt")
    assert run.lineages == [2 * MM, 3 * MM, 4 * MM]
    assert len({saved.files for saved in run.session.checkpoints}) == 3


def test_pickling_a_tensor_is_a_gap_and_no_checkpoint(recorded):
    with recorded() as run:
        pickle.loads(pickle.dumps(torch.ones(1))).neg()
        assert run.gaps == set()
        pickle.loads(pickle.dumps(product())).neg()
    assert run.session.checkpoints == []
    assert run.gaps == {("to-host", "pickle"), ("from-host", "float32")}


def test_a_save_that_fails_is_no_checkpoint(recorded):
    with recorded() as run:
        with pytest.raises(RuntimeError, match="does not exist"):
            torch.save(product(), "nowhere/x.pt")
        with pytest.raises(Exception, match="pickle"):
            torch.save([product(), lambda: None], "x.pt")
        torch.save(torch.ones(1), os.devnull)
    assert [(saved.path, saved.lineage.total) for saved in run.session.checkpoints] == [
        (os.devnull, 0)
    ]


def test_a_path_that_is_not_unicode_is_kept_as_text(recorded):
    with recorded() as run, open(b"caf\xe9 \xc3\xa9.pt", "wb") as file:
        torch.save(product(), file)
    assert run.session.checkpoints[0].path == "caf\\udce9 é.pt"


def test_open_behaves_as_a_builtin_after_a_save_to_a_buffer(recorded):
    with recorded():
        torch.save(product(), io.BytesIO())

        class Holder:
            opener = open

        Holder().opener("x", "w").close()
        assert pickle.loads(pickle.dumps(open)) is open


@pytest.mark.filterwarnings("ignore")
def test_consolidating_a_sharded_optimizer_makes_no_checkpoint(recorded):
    from torch.distributed.optim.zero_redundancy_optimizer import _broadcast_object

    torch.distributed.init_process_group(
        "gloo", rank=0, world_size=1, store=torch.distributed.HashStore()
    )
    try:
        with recorded() as run:
            _broadcast_object(product(), 0, torch.distributed.group.WORLD)
    finally:
        torch.distributed.destroy_process_group()
    assert run.session.checkpoints == []
    assert ("to-host", "pickle") in run.gaps


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_secrets_in_a_url_stay_out_of_the_ledger(recorded):
    import torch.distributed.checkpoint as dcp

    urls = ["memory://me:hunter2@host/x", "memory://host/y?sig=hunter2"]
    with recorded() as run:
        for url in urls:
            dcp.save({"w": product()}, checkpoint_id=url, no_dist=True)
        dcp.load({"w": torch.zeros(16, 16)}, checkpoint_id=urls[0], no_dist=True)
    paths = [saved.path for saved in run.session.checkpoints]
    assert (paths, run.lineages) == (["memory://host/x", "memory://host/y"], [MM, MM])
    assert len(run.rows("op = 'opledger.load'")) == 1
    assert "hunter2" not in str(run.rows())
