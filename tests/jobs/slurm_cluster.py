"""A private two-node cluster of real Slurm on loopback, with two pretend GPUs a node."""

import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from launcher.cluster.network import answers
from tests.jobs.runs import until
from tests.ports import free_ports

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun")

_CONF = """\
ClusterName={name}
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={munge}/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool_%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd_%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd_%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8 RealMemory=16000 Gres=gpu:h100:2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8 RealMemory=16000 Gres=gpu:h100:2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
PartitionName=010 Nodes=n1,n2 State=UP
"""
FRIENDLY = "SelectTypeParameters=CR_CPU\n"
# What large sites do, with limits that are small enough to reach.
STRICT = """\
PrivateData=nodes,jobs
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
MaxArraySize=2
MessageTimeout=3
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=n1,n2 PriorityTier=9 State=UP
"""


def slurm_says(*command, env=None):
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=True).stdout.strip()


@contextmanager
def private_cluster(settings=FRIENDLY, name="test", munge=None):
    """Yields the path for SLURM_CONF. `munge` is the folder of a munged that clusters share."""
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, ExitStack() as daemons:
        home = Path(folder)
        home.chmod(0o755)
        conf = home / "slurm.conf"
        conf.write_text(_CONF.format(home=home, ports=free_ports(3), name=name, munge=munge or home) + settings)
        for index, device in enumerate(("/dev/null", "/dev/zero")):
            (home / f"gpu{index}").symlink_to(device)
        (home / "gres.conf").write_text(f"Name=gpu Type=h100 File={home}/gpu[0-1]\n")
        env, start = {**os.environ, "SLURM_CONF": str(conf)}, partial(_start, daemons, home)
        if munge is None:
            _start_munge(start, home)
        start("slurmctld", "-D", "-c")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        until(lambda: slurm_says("sinfo", "-h", "-p", "main", "-o", "%t %D", env=env) == "idle 2", "Slurm", seconds=60)
        yield conf


def _start(daemons, home, *command):
    env = {**os.environ, "SLURM_CONF": str(home / "slurm.conf")}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    daemons.callback(_stop, subprocess.Popen(command, env=env, cwd=home, **quiet))


def _start_munge(start, home):
    (home / "munge.key").write_bytes(os.urandom(128))
    (home / "munge.key").chmod(0o600)
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "log-file": "log", "seed-file": "seed"}
    start("munged", "--foreground", "--force", *(f"--{flag}={home}/munge.{end}" for flag, end in files.items()))
    until((home / "munge.socket").exists, "munged", seconds=30)


def _stop(daemon):
    children = psutil.Process(daemon.pid).children(recursive=True)
    daemon.terminate()
    with suppress(subprocess.TimeoutExpired):
        daemon.wait(10)
    for process in (daemon, *children):
        with suppress(psutil.Error):
            process.kill()
    daemon.wait()


_DBD_CONF = """\
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoInAddrAny
DbdHost=localhost
DbdPort={ports[0]}
SlurmUser=root
PidFile={home}/slurmdbd.pid
LogFile={home}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={ports[1]}
StorageUser=root
"""


@contextmanager
def two_clusters():
    """Yields SLURM_CONF of `near` and of `far`. They know each other through slurmdbd, and are no federation."""
    with tempfile.TemporaryDirectory(prefix="slurmdbd-") as folder, ExitStack() as daemons:
        home, ports = Path(folder), free_ports(2)
        (home / "slurmdbd.conf").write_text(_DBD_CONF.format(home=home, ports=ports))
        (home / "slurmdbd.conf").chmod(0o600)
        start = partial(_start, daemons, home)
        _start_munge(start, home)
        database = ["--no-defaults", f"--datadir={home}/data", "--user=root"]
        subprocess.run(["mariadb-install-db", *database], capture_output=True, timeout=120, check=True)
        loopback = ["--bind-address=127.0.0.1", f"--port={ports[1]}", f"--socket={home}/db.socket"]
        start("mariadbd", *database, *loopback, "--skip-grant-tables")
        until(lambda: answers(("127.0.0.1", ports[1])), "the database", seconds=60)
        start("slurmdbd", "-D")
        until(lambda: answers(("127.0.0.1", ports[0])), "slurmdbd", seconds=60)
        accounting = {"Type": "accounting_storage/slurmdbd", "Host": "127.0.0.1", "Port": ports[0]}
        accounting["Pass"] = home / "munge.socket"
        settings = FRIENDLY + "".join(f"AccountingStorage{key}={value}\n" for key, value in accounting.items())
        yield [daemons.enter_context(private_cluster(settings, name, munge=home)) for name in ("near", "far")]
