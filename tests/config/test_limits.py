"""Requests past reason, and URLs where paths belong."""

import resource
import subprocess
import sys

import pytest

from launcher.cli.main import main
from launcher.config import compose
from launcher.config.checks import batch_problems
from launcher.errors import RequestError

START = "defaults: [config, _self_]\n"
ALIASES = "".join(f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(8))
LOOK_UPS = "".join(f"  a{n + 1}: '{f'${{script_args.a{n}}}${{.a{n}}}' * 5}'\n" for n in range(8))
FILES = {
    "aliases": (f"{START}script_args:\n  a0: &a0 [x, x]\n{ALIASES}", "limit of 100,000 values"),
    "look_ups": (f"{START}script_args:\n  a0: x\n{LOOK_UPS}", "limit of 100,000 look-ups"),
    "deep": (f"{START}script_args:\n  a: {'[' * 120}{']' * 120}\n", "deep.yaml:3: is nested deeper than the limit"),
    "deeper": (f"{START}script_args:\n  a: {'[' * 2000}{']' * 2000}\n", "nested deeper than the limit"),
    "large": (START + "#" * (3 << 20), "limit of 2 MiB"),
    "loop": ("defaults: [config, loop, _self_]\n", "includes itself"),
    "twice": (f"{START}optim.lr: 0.1\noptim:\n  lr: 0.2\n", "optim.lr is set twice"),
    "twice_below": (f"{START}model:\n  lora: {{r: 1}}\nmodel.lora.r: 2\n", "model.lora.r is set twice"),
    "section": (f"{START}parallel: 2\nparallel.mp: 2\n", "parallel is set twice"),
    "section_last": (f"{START}parallel.mp: 2\nparallel: 2\n", "parallel is set twice"),
}
REQUESTS = {
    "parallel.dp=100000": "whose limit is",
    "cluster.ranks_per_node=100000": "whose limit is",
    "data.seq_len=1000000000": "limit of 16,777,216",
    "train.global_batch=1e9": "limit of 16,777,216",
    "plan train.micro_batch=1e9": "limit of 16,777,216",
    "model.config.num_hidden_layers=1000000000": "limit of 4,096",
    "verify model.config.vocab_size=1000000000": "limit of 268,435,456",
    "verify --steps 1000000000": "limit of 10,000",
    "model.lora.r=1000000000": "limit of 65,536",
    "topology parallel.dp=1000000000": "at most 1,048,576 ranks",
    "-m train.seed=range(0,1000) optim.lr=range(0,1,0.001)": "limit is 100,000",
    f"script_args.a={'[' * 500}{']' * 500}": "nested deeper than the limit",
}
ALL_IN_TURN = """
import sys
from launcher.cli.main import main
for command in sys.argv[1:]:
    print("status", main(command.split()), file=sys.stderr)
sys.exit("torch" in sys.modules)
"""


def test_each_is_refused_at_a_stated_limit_without_torch_and_under_a_cap_on_memory_and_cpu_time(tmp_path):
    cases = dict(REQUESTS)
    for name, (text, cause) in FILES.items():
        (tmp_path / f"{name}.yaml").write_text(text)
        cases[f"--config-dir . --config-name {name}"] = cause

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [sys.executable, "-c", ALL_IN_TURN, *cases]
    done = subprocess.run(command, cwd=tmp_path, preexec_fn=cap, capture_output=True, text=True)
    *answers, rest = done.stderr.split("status 2\n")
    assert (done.returncode, rest, len(answers)) == (0, "", len(cases)), done.stderr[-3000:]
    assert [case for (case, cause), answer in zip(cases.items(), answers, strict=True) if cause not in answer] == []
    assert {path.suffix for path in tmp_path.iterdir()} == {".yaml"}


def test_a_ranks_share_of_a_step_has_a_limit_that_more_ranks_meet():
    config = compose(["train.global_batch=65536", "data.seq_len=8192"])
    assert ["the limit is 134,217,728" in problem.cause for problem in batch_problems(config, 1)] == [True]
    assert not list(batch_problems(config, 64))


def test_dotted_keys_and_sections_that_do_not_clash_are_joined(tmp_path):
    text = "model.lora.r: 4\nmodel:\n  lora: {alpha: 2}\noptim:\noptim.lr: 0.5\nscript_args: {a: 1, b: '${.a}'}\n"
    (tmp_path / "mine.yaml").write_text(START + text)
    config = compose(["--config-dir", str(tmp_path), "--config-name", "mine"])
    assert (config.model.lora.r, config.model.lora.alpha, config.optim.lr, config.script_args["b"]) == (4, 2, 0.5, 1)


def test_a_url_is_refused_for_each_key_that_names_a_path(monkeypatch):
    keys = ["run.dir", "checkpoint.resume", "data.cache_dir", "data.path", "model.path", "model.tokenizer", "script"]
    with pytest.raises(RequestError) as error:
        compose([f"{key}=s3://bucket/a" for key in keys])
    assert {problem.key for problem in error.value.problems if "is a URL" in problem.cause} == set(keys)
    with pytest.raises(RequestError, match="fix: write /mnt/a"):
        compose(["run.dir=file:///mnt/a"])
    assert compose(["data.path=hf://datasets/a/b", "run.dir=runs/12:00/a"]).run.dir == "runs/12:00/a"
    monkeypatch.setenv("LAUNCHER_DATA_CACHE", "gs://bucket")
    with pytest.raises(RequestError, match="LAUNCHER_DATA_CACHE: gs://bucket is a URL"):
        compose([])


@pytest.mark.parametrize(
    "command",
    [
        "run.dir=s3://bucket/a",
        "hydra.run.dir=gs://bucket/a",
        "-m train.seed=0,1 hydra.sweep.dir=s3://bucket/a",
        "export run s3://bucket/a",
        "inspect s3://bucket/a",
        "report run -o s3://bucket/a.html",
    ],
)
def test_a_url_makes_no_local_folder(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    assert "is a URL" in capsys.readouterr().err and not list(tmp_path.iterdir())
