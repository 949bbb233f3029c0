import errno
import os
import re
import subprocess
import sys
import tracemalloc
from itertools import count
from pathlib import Path

import pytest
import torch

from launcher.checkpoint import Key
from launcher.checkpoint.destination import Destination
from launcher.config import compose
from launcher.errors import RequestError, RunError
from launcher.plugin import lay_out
from launcher.shards.model_plan import ModelPlan
from launcher.topology import resolve_topology
from tests.checkpoint.helpers import (
    assert_equal,
    contents,
    launch,
    manifest,
    sample_state,
    tensors_of,
    write_checkpoint,
)
from tests.checkpoint.models import make_model


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    make_model("mixtral", tie_word_embeddings=True).save_pretrained(folder / "hf")
    assert launch("import", folder / "hf", folder / "ours") == 0
    return folder / "ours"


@pytest.mark.parametrize("layout", ["mp=4", "pp=2 sharding=3", "ep=2 mp=2 dp=2", "ep=4 cp=2 pp=2"])
def test_each_rank_finds_what_it_owns_in_its_own_file(moe, layout, tmp_path):
    overrides = [f"parallel.{degree}" for degree in layout.split()]
    assert launch("reshard", moe, tmp_path / "b", *overrides) == 0
    assert_equal(tensors_of(tmp_path / "b"), tensors_of(moe))

    document, config = manifest(tmp_path / "b"), compose(overrides)
    topology = resolve_topology(config.parallel)
    assert document["degrees"] == vars(topology.degrees)
    plan = ModelPlan({entry["name"]: entry["shape"] for entry in document["tensors"]}, **document["cuts"])
    stored = {(t["name"], c["file"], *c["offset"], *c["size"]) for t in document["tensors"] for c in t["chunks"]}
    assert stored == {
        (shard.name, f"rank_{rank}.safetensors", *piece.box.offset, *piece.box.size)
        for rank in range(topology.world)
        for shard in lay_out(plan, config, topology.degrees, topology.coordinates(rank)).held_shards()
        for piece in shard.pieces
        if piece.owned
    }

    assert launch("reshard", tmp_path / "b", tmp_path / "a") == 0
    assert list(contents(tmp_path / "a").values()) == [
        (moe / path.name).read_bytes() for path in contents(tmp_path / "a")
    ]


def test_without_cuts_it_splits_dim_0_and_keeps_the_optimizer_and_counters(tmp_path):
    source = write_checkpoint(tmp_path / "a", sample_state())
    assert launch("reshard", source, tmp_path / "b", "parallel.mp=4") == 0
    assert_equal(tensors_of(tmp_path / "b"), sample_state())
    document = manifest(tmp_path / "b")
    assert document["counters"] == {"step": 7}
    embed = next(entry for entry in document["tensors"] if entry["name"] == "embed")
    assert [chunk["size"] for chunk in embed["chunks"]] == [[26, 8], [25, 8], [25, 8], [25, 8]]


@pytest.mark.parametrize("override", ["parallel.pp=3", "parallel.mp=8", "parallel.ep=8"])
def test_a_layout_that_the_model_cannot_have_is_refused(moe, override, tmp_path, capsys):
    assert launch("reshard", moe, tmp_path / "b", override) == 2
    assert override.partition("=")[0] in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_it_changes_neither_its_source_nor_a_destination_unasked(tmp_path):
    source = write_checkpoint(tmp_path / "run" / "checkpoints" / "step_7", sample_state())
    earlier = write_checkpoint(tmp_path / "earlier", {Key("weight", "other"): torch.ones(2)})
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "thesis.tex").write_text("...")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    assert launch("reshard", source, earlier) == 2
    for dest in (source, source / "inner", tmp_path / "run", tmp_path / "link", tmp_path / "mine"):
        assert launch("reshard", source, dest, "--overwrite") == 2
    assert launch("reshard", source, tmp_path / "mine" / "thesis.tex" / "x") == 2
    assert contents(tmp_path) == before

    assert launch("reshard", tmp_path / "run", earlier, "--overwrite") == 0
    assert_equal(tensors_of(earlier), sample_state())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["earlier", "link", "mine", "run"]


def test_one_tensor_far_above_the_memory_cap_is_streamed(tmp_path):
    state = {Key("weight", "big"): torch.arange(18_000_000, dtype=torch.int32).reshape(2, -1)}
    source = write_checkpoint(tmp_path / "a", state)
    compose([])
    tracemalloc.start()
    status = launch("reshard", source, tmp_path / "b", "--max-memory=8MiB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, peak < 8 << 20) == (0, True)
    assert_equal(tensors_of(tmp_path / "b"), state)
    assert len(manifest(tmp_path / "b")["tensors"][0]["chunks"]) == 2


def test_reshard_and_inspect_import_no_torch(moe, tmp_path):
    script = (
        "import sys; from launcher.cli.main import main;"
        "assert main(['reshard', *sys.argv[1:], 'parallel.mp=2']) == main(['inspect', *sys.argv[1:]]) == 0;"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, moe, tmp_path / "b"], check=True, timeout=120)


def test_overwrite_replaces_adapters_and_spares_another_programs_manifest(tmp_path):
    for name in ("site/manifest.json", "peft/adapter_config.json", "peft/adapter_model.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    Destination(tmp_path / "peft", overwrite=True).check(tmp_path / "source")
    with pytest.raises(RequestError, match="is not a checkpoint or an export"):
        Destination(tmp_path / "site", overwrite=True).check(tmp_path / "source")


def _files(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("failures", [1, 99])
def test_a_failure_at_any_call_of_an_overwrite_says_where_the_old_output_is(tmp_path, failures):
    for fatal in count():
        target = write_checkpoint(tmp_path / f"{fatal}" / "out", sample_state())
        before, calls = _files(target), count(-fatal)

        def failing(real, calls=calls):
            def call(*args):
                if 0 <= next(calls) < failures:
                    raise OSError(errno.EIO, "Input/output error")
                return real(*args)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("fsync", "rename"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                with Destination(target, overwrite=True).writing(tmp_path / "source") as folder:
                    (folder / "new").touch()
                break
            except RunError as error:
                message = str(error)
        moved = re.search("What it held before is in (.*)[.]$", message)
        assert bool(moved) != ("and is as it was" in message)
        assert _files(Path(moved[1]) if moved else target) == before
    assert fatal > 3 and _files(target) == {"new"}
