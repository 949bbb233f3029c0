"""Slurm's lists of nodes, and where those nodes are. This works in a container, and where a site hides its nodes."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.cluster.slurm.commands import output_of
from launcher.errors import Problem, RequestError, RunError

# The last is where slurmd keeps it on a site that has no config files.
_CONFIG_FILES = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
_MOST_INCLUDES = 4


def expand(node_list: str) -> list[str]:
    """`a[08-10],b` as `a08`, `a09`, `a10` and `b`."""
    return [name for item in re.findall(r"(?:[^,\[]|\[[^]]*])+", node_list) for name in _expand_item(item)]


def _expand_item(item: str) -> Iterator[str]:
    if not (match := re.fullmatch(r"(.*?)\[([\d,-]+)](.*)", item)):
        yield item
        return
    for span in match[2].split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{match[1]}{number:0{len(first)}}{rest}" for rest in _expand_item(match[3]))


def node_address(name: str) -> str:
    """Found as srun finds it. The controller is asked last, since every task of a step may want to know at once."""
    path = os.environ.get("SLURM_CONF") or next(filter(os.path.exists, _CONFIG_FILES), None)
    if path and (address := _configured_address(name, Path(path))):
        return address
    with suppress(OSError, UnicodeError):
        socket.getaddrinfo(name, None)
        return name
    with suppress(RunError):
        if found := re.search(r"\bNodeAddr=(\S+)", output_of("scontrol", "--oneliner", "show", "node", name)):
            return found[1]
    cause = f"the name of node {name} does not resolve, and neither slurm.conf nor scontrol gives its address"
    fix = "set SLURM_CONF to a slurm.conf that this process can read, or give cluster.rendezvous=ADDRESS:PORT"
    raise RequestError(Problem("cluster", cause, fix))


def _configured_address(name: str, path: Path) -> str | None:
    for line in _config_lines(path):
        keys = {key.lower(): value for key, value in re.findall(r'(\w+)\s*=\s*"?([^\s"]+)', line)}
        addresses = keys.get("nodeaddr") or keys.get("nodehostname")
        if addresses and "nodename" in keys:
            found = dict(zip(expand(keys["nodename"]), expand(addresses), strict=False))
            if name in found:
                return found[name]
    return None


def _config_lines(path: Path, depth: int = 0) -> Iterator[str]:
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return
    for line in re.sub(r"#.*", "", text).replace("\\\n", " ").splitlines():
        include = re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE)
        if include and depth < _MOST_INCLUDES:
            yield from _config_lines(path.parent / include[1], depth + 1)
        else:
            yield line
