import json
import re
import subprocess
import sys
from math import prod

import pytest

from launcher.cli.main import main
from launcher.config import compose
from launcher.hardware import find_hardware
from launcher.planning.advice import remedies
from launcher.planning.model import Model
from launcher.planning.plan import find_nodes, make_plan
from launcher.plugin import lay_out
from launcher.topology import Topology
from tests.planning.models import WithTiedLayers

GIB = 2**30
# Four layers of Llama 3 8B, which are quick to build.
WIDE = "model=llama3_8b model.config.num_hidden_layers=4 hardware=h100 data.seq_len=8192"


def plan_of(words):
    config = compose(words.split())
    return make_plan(config, find_nodes(config, find_hardware(config)), Model(config))


def test_the_document_adds_up(capsys):
    assert main(["plan", "--json", "parallel.pp=2", "parallel.mp=2", "parallel.dp=2", "cluster.device=cpu"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["world"], plan["fits"], len(plan["stages"])) == (8, True, 2)
    assert list(plan["memory_bytes"]) == ["parameters", "gradients", "optimizer", "activations", "buffers", "runtime"]
    assert sum(plan["memory_bytes"].values()) == pytest.approx(plan["peak_memory_bytes"], abs=6)
    assert plan["peak_memory_bytes"] == max(stage["peak_memory_bytes"] for stage in plan["stages"])
    assert sum(plan["seconds"].values()) == pytest.approx(plan["step_seconds"])
    # Eight microbatches of 128 x 64 floats, on or back.
    assert plan["groups"]["pp"]["bytes_per_step"] == 8 * 128 * 64 * 4
    assert plan["mfu"] is None


@pytest.mark.parametrize(
    "words",
    [
        "parallel.mp=3 parallel.pp=3 parallel.sharding=2 model.config.tie_word_embeddings=true",
        "model=tiny_moe parallel.ep=2 parallel.sharding=4 parallel.pp=2 parallel.schedule=zero_bubble",
    ],
)
def test_the_state_is_that_of_the_real_shard_records(words):
    plan = plan_of(f"cluster.device=cpu {words}")
    case, blueprint = plan.case, plan.case.model.blueprint
    topology = Topology(case.degrees)
    for rank, memory in zip(topology.group_of("pp", 0), plan.memory, strict=True):
        shards = lay_out(blueprint.plan, case.config, case.degrees, topology.coordinates(rank)).held_shards()
        assert memory.optimizer == 2 * 4 * sum(prod(shard.local_shape) for shard in shards)


def test_a_weight_that_two_layers_share_counts_once():
    plan = plan_of("model._target_=tests.planning.models.WithTiedLayers model.input_shape=[32] cluster.device=cpu")
    assert plan.fullest.optimizer == 2 * 4 * sum(weight.numel() for weight in WithTiedLayers().parameters())


def test_links_follow_the_order_of_the_axes():
    words = "hardware=h100 cluster.nodes=2 parallel.mp=2 parallel.dp=8"
    inner, outer = (plan_of(words + order).document() for order in ("", " parallel.order=[mp,dp]"))
    assert [inner["groups"][kind]["link"] for kind in ("mp", "dp")] == ["intra_node", "inter_node"]
    assert [outer["groups"][kind]["link"] for kind in ("mp", "dp")] == ["inter_node", "intra_node"]
    assert outer["groups"]["mp"]["exposed_seconds"] > inner["groups"]["mp"]["exposed_seconds"]


def test_recomputing_keeps_only_each_layers_input():
    case = plan_of(f"{WIDE} train.recompute=true").case
    assert case.microbatch[0].kept_bytes == 8192 * 4096 * 2


def test_flops_are_counted_as_the_literature_does():
    model = Model(compose(WIDE.split()))
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert model.flops_per_token == 6 * (4 * layer + 4096 * 128256) + 12 * 4 * 4096 * 8192


def test_a_run_that_does_not_fit_exits_0_with_changes_that_make_it_fit(capsys):
    words = f"{WIDE} hardware.memory_gib=24"
    assert main(["plan", "--json", *words.split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert not plan["fits"] and plan["peak_memory_bytes"] > plan["capacity_bytes"] == 20 * GIB
    remedy = plan["remedies"][0]
    fixed = plan_of(" ".join([words, *remedy["overrides"]]))
    assert fixed.fits and fixed.peak_bytes == remedy["peak_memory_bytes"]


@pytest.mark.parametrize("nodes", ["parallel.sharding=8", "parallel.sharding=4 cluster.gpus_per_node=4"])
def test_more_nodes_are_asked_for_when_nothing_else_is_enough(nodes):
    words = f"{WIDE} data.seq_len=128 model.config.vocab_size=512 train.global_batch=64 train.recompute=true"
    words += f" {nodes} parallel.sharding_stage=3 parallel.offload=true hardware.memory_gib=6.5"
    (remedy, *_) = remedies(plan_of(words))
    assert any(word.startswith("cluster.nodes=") for word in remedy.overrides)
    assert plan_of(" ".join([words, *remedy.overrides])).fits


def test_a_remedy_names_the_sharding_that_auto_had_become():
    words = "model=tiny_moe model.config.intermediate_size=4096 parallel.ep=2 cluster.nodes=4 cluster.gpus_per_node=2"
    words += " hardware=a100 hardware.runtime_mib=0 hardware.reserved_gib=0 data.seq_len=8 hardware.memory_gib=0.09"
    found = remedies(plan := plan_of(words))
    assert plan.fallback and found
    for remedy in found:
        pasted = plan_of(" ".join([words, *remedy.overrides]))
        assert (pasted.case.degrees, pasted.peak_bytes) == (remedy.plan.case.degrees, remedy.plan.peak_bytes)


def test_a_card_that_is_all_reserved_fits_nothing(capsys):
    assert main(["plan", "hardware=h100", "hardware.memory_gib=2"]) == 0
    assert "no simple change makes it fit" in capsys.readouterr().out


def test_nodes_have_equally_many_ranks_as_in_a_launch():
    plan = plan_of("hardware=h100 parallel.mp=4 parallel.pp=3").document()
    assert (plan["ranks_per_node"], plan["groups"]["mp"]["link"]) == (6, "inter_node")


def test_a_plan_for_gpus_does_not_look_for_them_here():
    assert plan_of("hardware=h100 engine=deepspeed train.precision=fp16 cluster.device=cuda").fits


def test_a_plan_says_that_it_has_not_read_the_script(capsys):
    assert main(["plan", "script=loop.py"]) == 0
    assert "the script is not read" in capsys.readouterr().out


def test_a_deep_model_is_tried_on_its_first_layers_and_its_last():
    blueprint, ran = Model(compose(["model.config.num_hidden_layers=16"])).blueprint, set()
    for index, name in enumerate(blueprint.parts.layers):
        blueprint.model.get_submodule(f"{name}.mlp").register_forward_hook(lambda *_, index=index: ran.add(index))
    assert (blueprint.looks_ahead, blueprint.needs_whole_sequences, blueprint.mixes_tokens_itself) == (None,) * 3
    assert ran == {*range(12), 15}


@pytest.mark.slow
def test_the_largest_llama_is_planned_in_under_a_gigabyte():
    words = "model=llama3_405b hardware=h100 cluster.nodes=2048 parallel.mp=8 parallel.pp=16 parallel.sharding=128"
    words += " parallel.sequence_parallel=true data.seq_len=8192 train.global_batch=2048 train.recompute=true"
    # Unlike ru_maxrss, this peak does not start at the parent's.
    code = "import sys; from launcher.cli.main import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    said = subprocess.check_output([sys.executable, "-c", code, "plan", *words.split()], text=True, timeout=300)
    assert "on 16,384 ranks" in said
    assert int(re.findall(r"VmHWM:\s*(\d+) kB", said)[0]) * 1024 < 10**9


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("parallel.mp=16", "more than the model's 8 query heads"),
        ("parallel.dp=3", "train.global_batch"),
        ("hardware=h10", "did you mean h100"),
        ("hardware.memory_gib=0", "above 0"),
        ("hardware=h100 cluster.nodes=2 parallel.dp=32 train.global_batch=32", "cluster.nodes=4"),
        ("hardware=h100 cluster.gpus_per_node=16", "hardware.devices_per_node=16"),
        ("hardware=h100 cluster.ranks_per_node=16", "asks for 16 GPUs on a node"),
        ("--cfg job", "--cfg: does nothing here"),
        ("parallel=4", "parallel.dp=4 or parallel.mp=4"),
    ],
)
def test_what_a_launch_would_refuse_is_refused(words, said, capsys):
    assert main(["plan", *words.split()]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(("memory", "warns"), [(4.0655, True), (80, False)])
def test_a_submission_warns_if_it_will_not_fit(memory, warns, tmp_path, capsys):
    words = f"cluster=slurm cluster.dry_run=true cluster.gpus_per_node=2 hardware=a100 hardware.memory_gib={memory}"
    assert main([*words.split(), f"run.dir={tmp_path}"]) == 0
    said = capsys.readouterr()
    assert "#SBATCH" in said.out
    assert ("this run does not fit" in said.err, "it fits in" in said.err) == (warns, warns)
