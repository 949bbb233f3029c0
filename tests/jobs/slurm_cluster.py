"""A private two-node cluster of real Slurm on loopback, with two pretend GPUs a node."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.jobs.runs import until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun")

_CONF = """\
ClusterName={name}
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=5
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


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def private_cluster(settings=FRIENDLY, name="test"):
    """Yields the path for SLURM_CONF."""
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, ExitStack() as daemons:
        home = Path(folder)
        home.chmod(0o755)
        conf = home / "slurm.conf"
        conf.write_text(_CONF.format(home=home, ports=free_ports(3), name=name) + settings)
        for index, device in enumerate(("/dev/null", "/dev/zero")):
            (home / f"gpu{index}").symlink_to(device)
        (home / "gres.conf").write_text(f"Name=gpu Type=h100 File={home}/gpu[0-1]\n")
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        env = {**os.environ, "SLURM_CONF": str(conf)}

        def start(*command):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            daemons.callback(_stop, subprocess.Popen(command, env=env, cwd=home, **quiet))

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "log-file": "log", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={home}/munge.{end}" for flag, end in files.items()))
        until((home / "munge.socket").exists, "munged", seconds=30)
        start("slurmctld", "-D", "-c")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        until(lambda: slurm_says("sinfo", "-h", "-p", "main", "-o", "%t %D", env=env) == "idle 2", "Slurm", seconds=60)
        yield conf


def _stop(daemon):
    children = psutil.Process(daemon.pid).children(recursive=True)
    daemon.terminate()
    with suppress(subprocess.TimeoutExpired):
        daemon.wait(10)
    for process in (daemon, *children):
        with suppress(psutil.Error):
            process.kill()
    daemon.wait()
