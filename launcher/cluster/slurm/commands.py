"""Run Slurm's commands, with an environment that does not change their answers, and wait for a busy controller."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping

from launcher.errors import RunError

PATIENCE_SECONDS = 90.0
# What a client prints when the controller gave no answer. It may have carried the request out all the same.
NO_ANSWER = (
    "timed out|Unable to contact|standby mode|Zero Bytes|Rate limit|missing socket|Communication connection failure"
    "|temporarily unavailable"
)
# These say how to reach Slurm. Its other variables describe the job that we are in, or filter what is listed.
_KEPT = ("SLURM_CONF", "SLURM_JWT", "SLURM_SACK", "SLURM_UMASK")
_DROPPED = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SINFO_", "SCONTROL_")
_TORCH_CACHE = "TORCHINDUCTOR_CACHE_DIR"

Reply = subprocess.CompletedProcess[str]


class ControllerSilent(RunError):
    """Slurm's controller did not answer."""


def portable_environment() -> dict[str, str]:
    """Ours, for other nodes. torch writes its default cache folder into it, which they may not be able to make."""
    environment = dict(os.environ)
    if environment.get(_TORCH_CACHE, "").startswith(f"{tempfile.gettempdir()}/torchinductor_"):
        del environment[_TORCH_CACHE]
    return environment


def clean_environment() -> dict[str, str]:
    found = portable_environment().items()
    return {name: value for name, value in found if name.startswith(_KEPT) or not name.startswith(_DROPPED)}


def ask(*command: str, text: str = "", environment: Mapping[str, str] | None = None) -> Reply:
    """A request that is safe to send twice. It is sent until the controller answers, or `PATIENCE_SECONDS` are over."""
    give_up, pause = time.monotonic() + PATIENCE_SECONDS, 1.0
    while True:
        try:
            return send(*command, text=text, environment=environment)
        except ControllerSilent:
            if time.monotonic() + pause > give_up:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 15.0)


def send(*command: str, text: str = "", environment: Mapping[str, str] | None = None) -> Reply:
    """A request, once. In a session of its own, so that a Ctrl-C does not cut it in half."""
    env = clean_environment() if environment is None else environment
    try:
        reply = subprocess.run(
            command, input=text, env=env, capture_output=True, text=True, errors="replace", start_new_session=True
        )
    except FileNotFoundError:
        raise RunError(f"Slurm's {command[0]} is not on the PATH") from None
    if reply.returncode and re.search(NO_ANSWER, reply.stderr + reply.stdout):
        raise ControllerSilent(f"Slurm's controller did not answer {command[0]}: {complaint(reply)}")
    return reply


def complaint(reply: Reply) -> str:
    lines = (reply.stderr.strip() or reply.stdout.strip()).splitlines()
    return "; ".join(line.removeprefix(f"{reply.args[0]}: ").removeprefix("error: ") for line in lines)


def output_of(*command: str) -> str:
    reply = ask(*command)
    if reply.returncode:
        raise RunError(f"`{' '.join(command)}` failed: {complaint(reply)}")
    return reply.stdout
