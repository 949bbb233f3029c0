"""What on this machine would stop or slow a run, each with its fix. Nothing here opens a connection."""

import os
import platform
import resource
import shutil
import socket
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from launcher.cluster.open_files import most_open_files
from launcher.cluster.sites import find_site, schedulers
from launcher.cluster.sites.base import Scheduler
from launcher.comm.nccl import BUFFER_VARIABLES, CONFIG_FIELDS, NO_CACHE_SINCE
from launcher.config import Config
from launcher.errors import RequestError
from launcher.hardware import count_cores, host_memory, list_gpus
from launcher.plugin import Plugin, installed_plugins
from launcher.tables import format_size
from launcher.topology import Degrees

_PACKAGE = "parallel-launcher"
_LEAST_SHARED_MEMORY, _LEAST_FILES = 2**30, 4096
_VIRTUAL = ("lo", "docker", "veth", "br-", "virbr", "cni", "flannel")
# Each variable, and the setting of a group that it wins over, or stands in for where that is unset.
_NCCL_VARIABLES = {name: setting for setting, names in CONFIG_FIELDS.items() for name in names}
_NCCL_VARIABLES |= dict.fromkeys(CONFIG_FIELDS["max_ctas"], "nchannels and max_ctas")
_NCCL_DEFAULTS = {"NCCL_ALGO": "algo", "NCCL_PROTO": "proto"} | {name: key for key, name in BUFFER_VARIABLES.items()}
_SLOWING = {
    "NCCL_P2P_DISABLE": "keeps NCCL off NVLink",
    "NCCL_IB_DISABLE": "keeps NCCL off InfiniBand and RoCE",
    "NCCL_SHM_DISABLE": "keeps NCCL out of shared memory",
    "CUDA_LAUNCH_BLOCKING": "makes the host wait for every kernel",
    "TORCH_NCCL_BLOCKING_WAIT": "makes the host wait for every collective",
}


@dataclass(frozen=True)
class Diagnosis:
    """`status` is `ok`, `warning`, or `error` for what would stop the run that the config describes."""

    status: str
    text: str
    fix: str | None = None


_ok, _warning, _error = (partial(Diagnosis, status) for status in ("ok", "warning", "error"))


def examine(config: Config) -> Iterator[tuple[str, Diagnosis]]:
    """Each finding, with its topic."""
    topics: dict[str, Callable[[Config], Iterator[Diagnosis]]] = {
        "versions": _versions,
        "devices": _devices,
        "nccl": _nccl,
        "interfaces": _interfaces,
        "shared memory": _shared_memory,
        "limits": _limits,
        **{scheduler.name: partial(_of_scheduler, scheduler) for scheduler in schedulers()},
        **{name: partial(_of_plugin, plugin) for name, plugin in _plugins().items()},
        "environment": lambda _: environment_findings(os.environ),
    }
    for topic, check in topics.items():
        yield from ((topic, finding) for finding in check(config))


def _versions(config: Config) -> Iterator[Diagnosis]:
    names = (_PACKAGE, "torch", "transformers", "hydra-core")
    yield _ok(", ".join([f"Python {platform.python_version()}", *(f"{n} {_version(n)}" for n in names)]))
    for needed in map(Requirement, _requirements()):
        found = _version(needed.name)
        optional = needed.marker is not None
        if (not found and not optional) or (found and not needed.specifier.contains(found, prereleases=True)):
            text = f"{needed.name} is {found or 'missing'}, and {needed.specifier or 'it'} is needed"
            yield Diagnosis("warning" if optional else "error", text, f"pip install '{needed.name}{needed.specifier}'")
    try:
        if not installed_plugins():
            fix = f"pip install --force-reinstall --no-deps {_PACKAGE}"
            yield _error("no plugin is registered, so no layout but plain replicas works", fix)
    except RequestError as error:
        yield from _errors(error)


def _requirements() -> list[str]:
    """A checkout that was never installed has them only in its pyproject.toml."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.requires(_PACKAGE) or []
    project = Path(__file__).parents[2] / "pyproject.toml"
    return tomllib.loads(project.read_text(encoding="utf-8"))["project"]["dependencies"] if project.exists() else []


def _errors(error: RequestError) -> Iterator[Diagnosis]:
    return (_error(f"{problem.key}: {problem.cause}", problem.fix) for problem in error.problems)


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _devices(config: Config) -> Iterator[Diagnosis]:
    yield _ok(f"{count_cores()} CPU cores, {format_size(host_memory())} of memory")
    gpus, visible = list_gpus(), torch.cuda.device_count()
    needed = config.cluster.name == "local" and (config.cluster.device == "cuda" or config.cluster.backend == "nccl")
    status = "error" if needed else "warning"
    if visible:
        kinds = sorted({f"{name} ({format_size(size)})" for name, size in gpus})
        yield _ok(f"{visible} GPUs visible, CUDA {torch.version.cuda}: {', '.join(kinds)}")
        if len(kinds) > 1:
            yield _warning("the GPUs differ, and the slowest sets the pace", "choose some with CUDA_VISIBLE_DEVICES")
        try:
            if not (site := find_site(config)).is_one_of_many:
                site.ranks_per_node(config)
        except RequestError as error:
            yield from _errors(error)
    elif gpus and not torch.version.cuda:
        text = f"there are {len(gpus)} GPUs, and torch {torch.__version__} is built without CUDA"
        yield Diagnosis(status, text, "install a CUDA build of torch")
    elif gpus:
        text = f"nvidia-smi shows {len(gpus)} GPUs, and torch sees none"
        fix = f"check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}"
        yield Diagnosis(status, text, fix)
    elif needed:
        yield _error("the config asks for GPUs, and there is none", "use cluster.device=cpu, or cluster=slurm")
    else:
        yield _ok("no GPU here, so local runs use CPUs and gloo")


def _nccl(config: Config) -> Iterator[Diagnosis]:
    if not dist.is_nccl_available():
        if torch.cuda.device_count() and config.cluster.device != "cpu" and config.cluster.backend != "gloo":
            yield _error("this torch has no NCCL", "install a CUDA build for Linux, or use cluster.backend=gloo")
        else:
            yield _ok("not in this build of torch; nccl.* settings have no effect on gloo")
        return
    version = tuple(torch.cuda.nccl.version()[:3])
    said = "NCCL " + ".".join(map(str, version))
    if version < NO_CACHE_SINCE and config.nccl:
        yield _warning(f"{said} cannot apply every setting to each group", "use NCCL 2.29.7 or later")
    else:
        yield _ok(said)


def _interfaces(config: Config) -> Iterator[Diagnosis]:
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    addresses = psutil.net_if_addrs()
    usable = [
        name
        for name in up
        if not name.startswith(_VIRTUAL)
        and any(a.family in (socket.AF_INET, socket.AF_INET6) for a in addresses.get(name, ()))
    ]
    cards = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
    yield _ok(f"up: {', '.join(up) or 'none'}; RDMA cards: {', '.join(cards) or 'none'}")
    if config.cluster.nodes > 1 and config.cluster.name == "local" and not usable:
        yield _error("no interface could reach another node", "bring one up, or use cluster.nodes=1")
    if config.cluster.nodes > 1 and torch.cuda.device_count() and not cards:
        yield _warning(
            "NCCL will cross nodes over TCP, which is slow", "load the RDMA drivers, or pass /dev/infiniband in"
        )
    choose = f"unset it, or choose from {', '.join(usable or up)}"
    # The ranks of one node talk over loopback, whatever these variables say.
    status = "error" if config.cluster.nodes > 1 or find_site(config).is_one_of_many else "warning"
    if missing := [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name and name not in up]:
        yield Diagnosis(status, f"GLOO_SOCKET_IFNAME names {', '.join(missing)}, which is not up here", choose)
    if (wanted := os.environ.get("NCCL_SOCKET_IFNAME")) and not any(_nccl_would_use(wanted, name) for name in up):
        yield Diagnosis(status, f"NCCL_SOCKET_IFNAME={wanted} matches no interface that is up", choose)


def _nccl_would_use(wanted: str, interface: str) -> bool:
    """The variable lists prefixes. A leading ^ excludes them, and = makes them whole names."""
    names = wanted.removeprefix("^")
    listed = any(
        interface == n if names.startswith("=") else interface.startswith(n) for n in names.lstrip("=").split(",")
    )
    return listed != wanted.startswith("^")


def _shared_memory(config: Config) -> Iterator[Diagnosis]:
    if not Path("/dev/shm").is_dir():
        yield _ok("this system has no /dev/shm")
    elif (free := shutil.disk_usage("/dev/shm").free) < _LEAST_SHARED_MEMORY:
        text = f"/dev/shm has {format_size(free)} free, and ranks of one node talk through it"
        yield _warning(text, "start the container with --shm-size=8g or --ipc=host, or clear /dev/shm")
    else:
        yield _ok(f"/dev/shm has {format_size(free)} free")


def _limits(config: Config) -> Iterator[Diagnosis]:
    if (files := most_open_files()) < _LEAST_FILES:  # A launch raises the soft limit itself.
        text = f"only {files} open files, and a rank keeps a socket to each peer of each group"
        yield _warning(text, "raise the hard limit nofile in /etc/security/limits.conf")
    else:
        yield _ok(f"{files:,} open files")
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if locked != resource.RLIM_INFINITY and any(Path("/sys/class/infiniband").glob("*")):
        text = f"only {format_size(locked)} can be locked, and RDMA locks its buffers"
        yield _warning(text, "run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1")


def _of_scheduler(scheduler: type[Scheduler], config: Config) -> Iterator[Diagnosis]:
    for status, text, fix in scheduler.diagnose(config):
        yield Diagnosis(status, text, fix or None)


def _plugins() -> dict[str, type[Plugin]]:
    """`_versions` reports a plugin that does not load."""
    with suppress(RequestError):
        return installed_plugins()
    return {}


def _of_plugin(plugin: type[Plugin], config: Config) -> Iterator[Diagnosis]:
    for status, text, fix in plugin(config, Degrees()).diagnose():
        yield Diagnosis(status, text, fix or None)


def environment_findings(environ: Mapping[str, str]) -> Iterator[Diagnosis]:
    findings = []
    for name, value in sorted(environ.items()):
        if setting := _NCCL_VARIABLES.get(name):
            findings.append((name, f"overrides {setting} of every group", "and use nccl.default or nccl.GROUP"))
        elif setting := _NCCL_DEFAULTS.get(name):
            findings.append((name, f"applies to every group that sets no {setting}", f"and use nccl.GROUP.{setting}"))
        elif name in _SLOWING and value not in ("", "0"):
            findings.append((name, _SLOWING[name], "unless you are debugging"))
        elif name == "OMP_NUM_THREADS":
            findings.append((name, "overrides each rank's share of the cores", "to let the ranks share them"))
        elif name == "RANK" and all(environ.get(other) for other in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
            effect = "makes a launch one rank of torchrun's, whatever cluster.* says"
            findings.append((name, effect, "outside torchrun"))
    yield from (_warning(f"{n}={environ[n]} {effect}", f"`unset {n}` {then}") for n, effect, then in findings)
    if not findings:
        yield _ok("no variable overrides the config")
