"""`python -m launcher.jobs.batch [--in-step] RUN_DIR [SWEEP_DIR]`"""

import os
import sys
from pathlib import Path

from launcher.cluster.signals import catch_stop_signals
from launcher.cluster.sites.slurm_job import run_job
from launcher.sweep.summary import save_summary

if __name__ == "__main__":
    in_step = sys.argv[1] == "--in-step"
    folder, *sweep = map(Path, sys.argv[2:] if in_step else sys.argv[1:])
    with catch_stop_signals() as stop:
        try:
            sys.exit(run_job(folder, stop, in_step))
        finally:
            if sweep and (not in_step or os.environ["SLURM_PROCID"] == "0"):
                save_summary(sweep[0])
