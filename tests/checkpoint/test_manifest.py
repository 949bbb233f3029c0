"""The format, and what every command does with a checkpoint that breaks it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import xxhash

from launcher.checkpoint import Metadata, newest_checkpoint, open_checkpoint
from tests.checkpoint.helpers import (
    DATA,
    assert_equal,
    contents,
    flip,
    launch,
    manifest,
    sample_state,
    tensors_of,
    truncate,
    write_checkpoint,
)

SHARD = "rank_1.safetensors"


def edited(change):
    """Change the manifest and seal it again as the docs say, so that only the change itself is wrong."""

    def damage(folder):
        document = manifest(folder)
        del document["xxh3"]
        change(document, next(entry for entry in document["tensors"] if entry["name"] == "embed")["chunks"])
        for entry in document["tensors"]:
            del entry["chunks"]
        seal = xxhash.xxh3_64_hexdigest(json.dumps(document, separators=(",", ":")).encode())
        (folder / "manifest.json").write_text(json.dumps(document | {"xxh3": seal}, indent=1))

    return damage


def step_7_to_6(folder):
    flip(folder / "manifest.json", (folder / "manifest.json").read_text().index('"step": 7') + 8)


DAMAGE = {
    "truncated shard": (lambda f: truncate(f / SHARD), SHARD, "were written"),
    "missing shard": (lambda f: (f / SHARD).unlink(), SHARD, "missing"),
    "flipped byte": (lambda f: flip(f / SHARD), SHARD, "checksum"),
    "flipped optimizer byte": (lambda f: flip(f / SHARD, -3000), SHARD, "checksum"),
    "flipped header byte": (lambda f: flip(f / SHARD, 60), SHARD, "checksum"),
    "flipped step": (step_7_to_6, "manifest.json", "its own checksum"),
    "truncated manifest": (lambda f: truncate(f / "manifest.json"), "manifest.json", "not a valid"),
    "missing manifest": (lambda f: (f / "manifest.json").unlink(), "manifest.json", "missing"),
    "gap": (edited(lambda _, chunks: chunks.pop()), "manifest.json", "gap"),
    "overlap": (edited(lambda _, chunks: chunks.append(chunks[0])), "manifest.json", "overlap"),
    "shifted box": (edited(lambda _, chunks: chunks[1].update(offset=[0, 3])), "manifest.json", "overlap"),
    "box outside": (edited(lambda _, chunks: chunks[1].update(offset=[1, 4])), "manifest.json", "not inside"),
    "newer format": (edited(lambda doc, _: doc.update(format_version=3)), "manifest.json", "format 3"),
    "path upwards": (edited(lambda _, chunks: chunks[0].update(file="../x")), "manifest.json", "outside its folder"),
    "absolute path": (edited(lambda doc, _: doc["files"].update({"/x": {}})), "manifest.json", "outside its folder"),
    "no such tiling": (edited(lambda doc, _: doc["tensors"][0].update(tiling=99)), "manifest.json", "not a valid"),
    "wrong file": (edited(lambda _, chunks: chunks[0].update(file=SHARD)), SHARD, "as the manifest says"),
    "wrong type": (edited(lambda doc, _: doc.update(counters=[])), "manifest.json", "not a valid"),
    "unknown axis": (edited(lambda doc, _: doc["degrees"].update(zz=2)), "manifest.json", "not a valid"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_refused_by_name_and_nothing_changes(kind, tmp_path, capsys):
    damage, file, cause = DAMAGE[kind]
    source, dest = write_checkpoint(tmp_path / "source", sample_state()), tmp_path / "dest"
    damage(source)
    before = contents(tmp_path)
    for command in (["inspect"], ["reshard", dest], ["export", dest], ["export", dest, "--format=dcp"]):
        assert launch(command[0], source, *command[1:]) == 2
        error = capsys.readouterr().err
        assert f"error: {source / file}: " in error
        assert cause in error
        assert contents(tmp_path) == before
    assert launch("inspect", source, "--json") == 2
    assert json.loads(capsys.readouterr().out)["ok"] is False


def test_the_script_in_the_docs_rebuilds_every_tensor_and_the_seal_is_as_documented(tmp_path):
    folder = write_checkpoint(tmp_path / "c", sample_state(), ranks=3)
    assert_equal(tensors_of(folder), sample_state())
    edited(lambda *_: None)(folder)
    assert launch("inspect", folder) == 0


def test_format_1_is_read_checked_and_resharded_into_the_present_one(tmp_path, capsys):
    old = shutil.copytree(DATA / "format_1" / "step_2", tmp_path / "old")
    assert launch("reshard", old, tmp_path / "new", "parallel.sharding=3") == 0
    assert [manifest(folder)["format_version"] for folder in (old, tmp_path / "new")] == [1, 2]
    assert_equal(tensors_of(tmp_path / "new"), tensors_of(old))
    flip(old / SHARD)
    assert launch("inspect", old) == 2 and "checksum" in capsys.readouterr().err


def test_a_config_value_that_json_lacks_is_saved_as_text(tmp_path):
    metadata = Metadata(config={"args": {"folder": Path("a"), 3: float("inf")}})
    saved = open_checkpoint(write_checkpoint(tmp_path / "c", sample_state(), metadata))
    assert saved.metadata.config == {"args": {"folder": "a", "3": float("inf")}}


def test_a_run_folder_means_its_newest_whole_checkpoint(tmp_path, capsys):
    assert newest_checkpoint(tmp_path) is None
    for step in (9, 10, 11):
        write_checkpoint(tmp_path / "checkpoints" / f"step_{step}", sample_state(), Metadata(counters={"step": step}))
    assert newest_checkpoint(tmp_path).step == 11
    truncate(tmp_path / "checkpoints" / "step_11" / SHARD)
    assert newest_checkpoint(tmp_path).step == open_checkpoint(tmp_path).step == 10
    assert launch("inspect", tmp_path, "--json") == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["step"] == 10
    assert f"step_11/{SHARD}" in err


def test_a_newer_format_is_not_skipped_as_damage(tmp_path):
    for step in (1, 2):
        folder = write_checkpoint(tmp_path / "checkpoints" / f"step_{step}", sample_state())
    DAMAGE["newer format"][0](folder)
    assert launch("inspect", tmp_path) == 2


def test_inspect_compares_across_layouts(tmp_path, capsys):
    state = sample_state()
    a, same = write_checkpoint(tmp_path / "a", state), write_checkpoint(tmp_path / "same", state, ranks=3)
    state["exp_avg", "norm"][2] += 0.25
    state["weight", "half"][0, 0] = torch.nan
    changed = write_checkpoint(tmp_path / "changed", state)
    assert launch("inspect", a, same) == 0
    assert "equal to" in capsys.readouterr().out
    assert launch("inspect", a, changed, "--json", "--tolerance=1") == 1
    found = json.loads(capsys.readouterr().out)["comparison"]
    assert found["differences"] == {"norm (exp_avg)": pytest.approx(0.25)}
    assert found["mismatches"] == ["half differs in a value that is not finite"]

    del state["weight", "count"]
    assert launch("inspect", a, write_checkpoint(tmp_path / "later", state, Metadata(counters={"step": 8}))) == 1
    out = capsys.readouterr().out
    assert "step is 7 against 8" in out
    assert f"count is only in {a}" in out


def test_inspect_takes_the_same_infinities_in_two_types_as_equal(tmp_path, capsys):
    state = sample_state()
    state["weight", "half"][0, :2] = torch.tensor([torch.inf, torch.nan])
    narrow = write_checkpoint(tmp_path / "narrow", state)
    state["weight", "half"] = state["weight", "half"].float()
    assert launch("inspect", narrow, write_checkpoint(tmp_path / "wide", state), "--json") == 1
    (mismatch,) = json.loads(capsys.readouterr().out)["comparison"]["mismatches"]
    assert "against F32" in mismatch
