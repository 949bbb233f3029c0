"""`launch verify --replay`, on right layouts and with a fault planted on one rank."""

import json
import socket

import numpy as np
import pytest

from launcher.cli.main import main
from launcher.verification.replay_verdict import limits_for
from launcher.verification.sketches import Sketch, sketch_error
from tests.jobs.conftest import cluster, in_scratch_folder, slurm  # noqa: F401
from tests.jobs.runs import metrics, overrides
from tests.parity.harness import expand

FAULTS = "tests.verification.faults"
MLP = "model.layers.1.mlp"
TINY = "data.seq_len=32 cluster.device=cpu train.global_batch=4 train.steps=2"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its checkpoint is of step 2, and its metrics go on to step 3."""
    run = tmp_path_factory.mktemp("replay") / "run"
    assert main(overrides(3, "parallel.mp=2", "checkpoint.every=2", "track.tensorboard=true", f"run.dir={run}")) == 0
    return run


def replay(capfd, run, words="", status=0, *more):
    capfd.readouterr()
    code = main(["verify", "--json", "--replay", str(run), *expand(words), *more])
    out, err = capfd.readouterr()
    assert code == status, out + err
    return json.loads(out)


def fault(**settings):
    return " ".join(
        f"callbacks.fault.{key}={value}" for key, value in {"_target_": f"{FAULTS}.Fault", **settings}.items()
    )


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def ranks(verdict, take):
    return [seat["rank"] for seat in verdict["ran_on"][take]]


def test_another_layout_takes_the_runs_own_step_and_nothing_is_changed(trained, capfd):
    before = contents(trained.parent)
    verdict = replay(capfd, trained, f"mp=1 dp=2 checkpoint.resume={trained}/checkpoints/step_2")
    assert (verdict["ok"], verdict["step"], verdict["first_module"]) == (True, 3, None)
    assert [take["loss"] for take in verdict["takes"]] == pytest.approx([metrics(trained)[2]["loss"]] * 2, rel=1e-5)
    assert verdict["errors"].keys() == {"output", "gradient", "parameter's gradient", "loss"}
    assert 0 < verdict["errors"]["output"] < 1e-5
    assert contents(trained.parent) == before


def test_a_fault_ahead_of_a_sum_over_ranks_is_traced_to_its_rank_and_host(trained, capfd):
    assert main(["verify", "--replay", str(trained), *fault(module=f"{MLP}.act_fn", factor=1.01).split()]) == 1
    out = capfd.readouterr().out.partition("FAILED: ")[2]
    assert out.startswith(f"the output of {MLP}.act_fn is off by 1.0e-02")
    assert f"second take: rank 1 (mp=1) on {socket.gethostname()}" in out and "rank 0" not in out


@slow
@pytest.mark.parametrize(
    ("layout", "planted", "module", "rank"),
    [
        ("mp=1 dp=2", {"module": MLP}, MLP, 1),
        ("mp=1 pp=2 dp=1", {"module": "model.norm"}, "model.norm", 1),
        ("mp=1 dp=2", {"module": MLP, "what": "backward"}, MLP, 1),
        ("mp=1 sep=2", {"module": MLP, "factor": "nan"}, MLP, 1),
        ("mp=1 dp=2", {"module": f"{MLP}.up_proj", "what": "weight"}, f"{MLP}.up_proj", None),
        ("mp=1 dp=2 train.precision=bf16", {"module": MLP, "factor": 1.3}, MLP, 1),
        ("", {"module": f"{MLP}.act_fn", "what": "backward"}, f"{MLP}.act_fn", 1),
    ],
)
def test_a_planted_fault_is_named(layout, planted, module, rank, trained, capfd):
    verdict = replay(capfd, trained, f"{layout} {fault(**planted)}", status=1)
    assert verdict["first_module"] == module, verdict["departure"]
    assert rank is None or ranks(verdict, "second") == [rank]


def test_tokens_are_spared_only_where_the_takes_round_differently():
    values = np.ones((8192, 4))
    wrong = values.copy()
    wrong[:400] *= 1000

    def error(dtypes, has_experts, same_layout):
        spared = limits_for(dtypes, has_experts, None, same_layout).spared
        return sketch_error(Sketch(np.arange(8192), values), Sketch(np.arange(8192), wrong), spared)

    for has_experts in (False, True):
        assert error(["bfloat16"] * 2, has_experts, True) == pytest.approx(999 * (400 / 1024) ** 0.5)
        assert error(["bfloat16"] * 2, has_experts, False) == error(["float32", "bfloat16"], has_experts, True) == 0


@slow
def test_in_16_bits_one_wrong_token_fails_on_one_layout_and_is_named_on_two(capfd):
    assert main([*expand(f"{TINY} train.precision=bf16"), "run.dir=run"]) == 0
    planted = fault(module=MLP, what="token", rank=0, factor=1000)
    assert replay(capfd, "run", planted, status=1)["first_module"] == MLP
    main(["verify", "--json", "--replay", "run", "train.recompute=true", *planted.split()])
    verdict = json.loads(capfd.readouterr().out)
    assert (verdict["same_layout"], verdict["first_inexact"]) == (False, MLP)


@slow
def test_a_device_that_is_always_wrong_is_found_on_one_layout(tmp_path, capfd, monkeypatch):
    own = f"model._target_={FAULTS}.classifier model.input_shape=[4] data._target_={FAULTS}.points"
    assert main([*expand(f"{own} cluster.device=cpu train.steps=2 train.global_batch=3 dp=3"), "run.dir=run"]) == 0
    assert replay(capfd, "run")["first_inexact"] is None
    monkeypatch.setenv("FAULTY_DEVICE", "2")
    verdict = replay(capfd, "run", status=1)
    assert verdict["first_module"] == "1"
    assert verdict["suspect"] == {"host": socket.gethostname(), "device": "CPU process 2"}


@slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("train.precision=bf16 mp=2 sequence_parallel=true", "mp=1 sequence_parallel=false pp=2 train.recompute=true"),
        ("train.precision=bf16 model=tiny_moe ep=2", "ep=1 mp=2"),
        ("model=tiny_moe data.pack=true ep=2 cp=2 train.recompute=selective", ""),
        ("data.pack=true sharding=2 sharding_stage=3 train.micro_batch=2", "sharding=1 sep=2 train.micro_batch=1"),
        ("pp=2 parallel.schedule=zero_bubble model.config.attention_dropout=0.1", ""),
        ("model.config.attention_dropout=0.1 model.lora.r=2", "mp=2"),
        ("model.config.attention_dropout=0.1 train.dropout=exact", "cp=2"),
        ("mp=2 train.compile=true train.compile_backend=aot_eager", ""),
        ("sharding=2", "engine=deepspeed"),
    ],
)
def test_right_layouts_agree(first, second, capfd):
    assert main([*expand(f"{TINY} {first}"), "run.dir=run"]) == 0
    verdict = replay(capfd, "run", second)
    assert verdict["errors"].keys() >= {"output", "gradient", "parameter's gradient"}
    assert verdict["same_layout"] == (not second)
    assert second or verdict["first_inexact"] is None
    is_off = "dropout" in first and "exact" not in first and bool(second)
    assert any(note.startswith("dropout is off") for note in verdict["notes"]) == is_off


@slow
@pytest.mark.usefixtures("slurm")
def test_through_slurm_the_faulty_node_is_named(trained, capfd, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    verdict = replay(capfd, trained, f"cluster.nodes=2 mp=1 dp=2 {fault(module=MLP)}", 1, "cluster=slurm")
    assert verdict["first_module"] == MLP
    assert [seat["host"] for seat in verdict["ran_on"]["second"]] == ["n2"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--steps 2", "--steps: --replay takes one step"),
        ("--tolerance 0", "--tolerance: cannot be 0"),
        ("run.dir={run}/inside", "would write inside"),
        ("parallel.mp=64", "parallel.mp"),
        ("cluster.rendezvous=localhost:1", "start it once"),
        ("--replay nowhere", "is not a run folder"),
    ],
)
def test_a_wrong_request_starts_nothing(words, said, trained, capfd):
    before = contents(trained.parent)
    assert main(["verify", "--replay", str(trained), *words.format(run=trained).split()]) == 2
    assert said in capfd.readouterr().err
    assert contents(trained.parent) == before
