"""`python -m launcher.jobs.batch RUN_DIR [SWEEP_DIR]`"""

import sys
from pathlib import Path

from launcher.cluster.signals import catch_stop_signals
from launcher.cluster.sites.slurm_job import run_job
from launcher.sweep.summary import save_summary

if __name__ == "__main__":
    with catch_stop_signals() as stop:
        try:
            sys.exit(run_job(Path(sys.argv[1]), stop))
        finally:
            if len(sys.argv) > 2:
                save_summary(Path(sys.argv[2]))
