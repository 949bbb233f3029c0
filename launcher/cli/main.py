"""The `launch` command: pick the subcommand, and turn its errors into exit statuses."""

import os
import sys
from difflib import get_close_matches
from importlib import import_module
from importlib.resources import files
from keyword import iskeyword

from launcher.conf import GROUPS
from launcher.disks import disk_fault
from launcher.errors import Problem, RequestError, RunError

# Each is launcher/cli/NAME.py with `run(argv) -> int`, imported only when it is asked for.
COMMANDS = {
    "data": "Show the first samples, what is learnt of them, and what is left out",
    "topology": "Show the rank grid and its groups; starts no ranks",
    "verify": "Check this layout against one process, parameter by parameter",
    "plan": "Estimate memory, traffic and speed; starts no ranks",
    "tune": "Search for the fastest layout that fits",
    "bench": "Time the collectives of each group, and measure the hardware",
    "doctor": "Check this machine's set-up",
    "report": "Draw a run or a sweep as one HTML page",
    "inspect": "Show, verify or compare checkpoints",
    "reshard": "Rewrite a checkpoint for another layout",
    "export": "Write a checkpoint as a Hugging Face or DCP folder",
    "import": "Read a Hugging Face, DCP, DeepSpeed or PaddlePaddle checkpoint",
}

_HELP = """\
Train a PyTorch model on any parallel layout.

usage: launch [OVERRIDES]          train, as in: launch +model=tiny parallel.mp=4
       launch -m OVERRIDES         sweep, as in: launch -m parallel.mp=1,2,4
       launch COMMAND [--help]

commands:
{commands}

presets (GROUP=NAME):
{presets}

common keys (KEY=VALUE):
  parallel.dp .mp .pp .sharding .sep .cp .ep     data.path .seq_len     model.path
  train.steps .global_batch .micro_batch         optim.lr               run.dir

flags:
  --cfg job            Print every key with its value, and run nothing
  --config-dir DIR     Also look for presets in DIR
  --config-path DIR    Start from DIR/config.yaml, such as an earlier run's
  --hydra-help         Hydra's other flags, and tab completion
  --version

exit status: 0 done, 1 the run failed, 2 the request is wrong"""


def main(argv: list[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except RequestError as error:
        print("\n".join(f"error: {problem}" for problem in error.problems), file=sys.stderr)
        return 2
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `launch topology | head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if not (fault := disk_fault(error)):
            raise
        print(f"error: {fault}", file=sys.stderr)
        return 1


def _dispatch(argv: list[str]) -> int:
    word = argv[0] if argv else ""
    if word in COMMANDS:
        module = f"{word}_" if iskeyword(word) else word
        return import_module(f"launcher.cli.{module}").run(argv[1:])
    if word == "help" or {"-h", "--help"} & set(argv):
        print(_help())
        return 0
    if word == "--version":
        print(f"parallel-launcher {import_module('importlib.metadata').version('parallel-launcher')}")
        return 0
    if word.isidentifier():
        guess = "".join(f"did you mean `launch {name}`? " for name in get_close_matches(word, COMMANDS, 1))
        fix = f"{guess}the commands are {', '.join(COMMANDS)}; to train, give only KEY=VALUE overrides"
        raise RequestError(Problem(word, "no such command", fix))
    return import_module("launcher.cli.train").run(argv)


def _help() -> str:
    presets = {
        group: sorted(file.name.removesuffix(".yaml") for file in (files("launcher.conf") / group).iterdir())
        for group in GROUPS
    }
    return _HELP.format(
        commands="\n".join(f"  {name:<13}{summary}" for name, summary in COMMANDS.items()),
        presets="\n".join(f"  {group:<13}{', '.join(names)}" for group, names in presets.items()),
    )


if __name__ == "__main__":
    sys.exit(main())
