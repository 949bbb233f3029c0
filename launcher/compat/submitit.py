"""submitit's private names. Tried on submitit 1.5.4."""

from typing import Any


def sbatch_script(body: str, directives: dict[str, Any], setup: list[str]) -> str:
    """A script with these `#SBATCH` lines and none of submitit's defaults, which runs `setup` and then `body`."""
    from submitit.slurm.slurm import _make_sbatch_string  # Late, since importing submitit would delay every launch.

    unset: dict[str, Any] = dict.fromkeys(("job_name", "time", "wckey"))
    return _make_sbatch_string(
        body, "/", stderr_to_stdout=True, use_srun=False, additional_parameters=directives, setup=setup, **unset
    )
