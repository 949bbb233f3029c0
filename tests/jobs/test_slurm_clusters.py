"""A job that is sent to another cluster, whose ids mean nothing on this one."""

import os
import shutil

import pytest

from launcher.cluster.sites import jobs_using
from tests.jobs.conftest import needs_slurm
from tests.jobs.runs import assert_matches_one_process, launch_while, overrides, status, until
from tests.jobs.slurm_cluster import slurm_says, two_clusters


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("slurmdbd"), reason="apt-get install slurmdbd mariadb-server")
def test_a_job_on_another_cluster_guards_its_folder_and_is_waited_for(run, monkeypatch, capfd):
    needs_slurm()
    words = overrides(2, "cluster=slurm", "cluster.sbatch.hold=true", f"run.dir={run}")

    def release():
        job = until(lambda: (run / "status.json").exists() and status(run).get("slurm_job"), "the job's id")
        assert not slurm_says("squeue", "--noheader")
        (problem,) = jobs_using(run)
        assert f"scancel --clusters=far {job}" in problem.fix
        slurm_says("scontrol", "release", job, env={**os.environ, "SLURM_CONF": str(far)})

    with two_clusters() as (near, far):
        monkeypatch.setenv("SLURM_CONF", str(near))
        # Here the clusters differ only by their config, which a real node finds by itself.
        there = f"cluster.setup=['export SLURM_CONF={far}']"
        assert launch_while(release, [*words, there, "cluster.sbatch.clusters=far", "cluster.wait=true"]) == 0
    assert "stop: scancel --clusters=far" in capfd.readouterr().out
    assert_matches_one_process(run, 2)
