"""What a launch makes of the plan."""

import json
import re
import shlex
from pathlib import Path

import pytest

from launcher.cli.main import main
from launcher.cluster import run_ranks
from launcher.cluster.allocator import allocator_variables
from launcher.config import compose
from launcher.start.request import Request
from launcher.start.start import prepare_launch
from tests.parity.harness import slow
from tests.planning.test_plan import plan_of

ROOT = Path(__file__).parents[2]
ON_SLURM = "cluster=slurm cluster.dry_run=true cluster.gpus_per_node=2 hardware=a100 hardware.runtime_mib=0"
# 64 MiB of usable memory.
SMALL_GPUS = f"{ON_SLURM} hardware.memory_gib=4.0625"


def test_a_run_that_plainly_cannot_fit_is_refused_with_overrides_that_work(tmp_path, capsys):
    words = [*SMALL_GPUS.split(), "data.seq_len=8192", f"run.dir={tmp_path}"]
    assert main(words) == 2
    said = capsys.readouterr()
    assert "#SBATCH" not in said.out and "does not fit" in said.err and "run.force=true" in said.err
    assert main([*words, *re.findall(r"it fits in .* with: (.*)", said.err)[0].split()]) == 0
    assert "does not fit" not in capsys.readouterr().err
    assert main([*words, "run.force=true"]) == 0
    assert "does not fit" in capsys.readouterr().err


def test_rows_that_are_far_shorter_than_seq_len_are_only_warned_of(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": [1, 2, 3]}))
    words = f"{SMALL_GPUS} data.seq_len=8192 data=tokens data.path={tmp_path}/rows.jsonl run.dir={tmp_path}/run"
    assert main(words.split()) == 0
    assert "does not fit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("memory", "named", "dp", "sharding"), [(80, "", 4, 2), (4.2, "", 2, 4), (4.2, "parallel.dp=4", 4, 2)]
)
def test_with_experts_sharding_takes_the_ranks_that_the_run_needs(memory, named, dp, sharding, tmp_path):
    words = f"{ON_SLURM} model=tiny_moe model.config.intermediate_size=4096 parallel.ep=2 cluster.nodes=4 {named}"
    words += f" hardware.memory_gib={memory} data.seq_len=8 run.force=true run.dir={tmp_path}"
    _, launch = prepare_launch(Request(compose(words.split())))
    for degrees in (launch.topology().degrees, plan_of(words).case.degrees):
        assert (degrees.dp, degrees.sharding) == (dp, sharding)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("parallel.pp=4 train.global_batch=8", "bubble is 43% of the time; train.global_batch=24 makes it 20%"),
        ("parallel.pp=4 train.global_batch=24", None),
        ("parallel.pp=2 parallel.schedule=gpipe train.global_batch=4", "train.global_batch=16 makes it 20%"),
    ],
)
def test_a_large_bubble_is_named_with_the_batch_that_mends_it(words, said, tmp_path, capsys):
    assert main(f"{ON_SLURM} cluster.nodes=4 {words} run.dir={tmp_path}".split()) == 0
    error = capsys.readouterr().err
    assert said in error if said else "bubble" not in error


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({}, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}, {}),
        ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, {}),
        (
            {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"},
            {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"},
        ),
    ],
)
def test_segments_are_expandable_unless_the_user_says_otherwise(given, added, monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert allocator_variables() == added
    assert run_ranks(_allocator_settings, ranks=1, timeout=60) == [given | added]


def _allocator_settings(placement):
    import os

    return {name: value for name, value in os.environ.items() if name.endswith("ALLOC_CONF")}


def gpu_commands():
    """The overrides of each command in the docs that trains or plans a preset of billions of parameters."""
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    text = re.sub(r"\\\n\s*", "", "\n".join(page.read_text() for page in pages))
    commands = re.findall(r"^\s*launch (?:plan )?((?:\+?[\w.]+=\S+ +)*\+?model=\w+_\d+b\w*\b.*)$", text, re.MULTILINE)
    return sorted(
        {" ".join(shlex.split(command, comments=True)) for command in commands if "parallel=auto" not in command}
    )


JOBS = [
    "model=llama3_8b parallel.sharding=8 parallel.sharding_stage=3 data.pack=true",
    "model=llama3_70b parallel.mp=8 parallel.pp=4 parallel.sharding=4 parallel.sequence_parallel=true cluster.nodes=16 "
    "train.global_batch=128 data.pack=true",
    "model=qwen3_30b_a3b parallel.ep=8 parallel.cp=2 parallel.sharding_stage=3 cluster.nodes=4 train.global_batch=128",
]


@pytest.mark.parametrize("words", [JOBS[0], *map(slow, JOBS[1:])])
def test_ordinary_jobs_fit_on_h100s(words):
    assert plan_of(f"hardware=h100 data.seq_len=8192 {words}").fits


@pytest.mark.slow
@pytest.mark.parametrize("words", gpu_commands())
def test_each_gpu_command_in_the_docs_fits(words):
    """At 8,192 tokens too, unless it names its own length."""
    if "model.task=image_text_to_text" in words:  # With no data named, the plan makes up a row with an image.
        words = re.sub(r" (data|data\.path|train\.epochs)=\S+", "", words)
    assert plan_of(f"hardware=h100 data.seq_len=8192 {words}").fits
