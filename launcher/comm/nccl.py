"""How a group's settings reach NCCL, and a report of those that cannot."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from launcher.config.nccl import BUFFER_SIZES, BULK_COLLECTIVES, given, key_of, settings_for
from launcher.config.nccl_choices import algo_variable, algorithms_by_collective
from launcher.config.schema.nccl import MOST_CHANNELS, NcclSettings

BUFFER_VARIABLES = dict(zip(BUFFER_SIZES, ("NCCL_BUFFSIZE", "NCCL_LL_BUFFSIZE", "NCCL_LL128_BUFFSIZE"), strict=True))

# The fields of `ncclConfig_t`, and the environment variables that NCCL lets win over each.
CONFIG_FIELDS = {
    "min_ctas": ("NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS"),
    "max_ctas": ("NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"),
    "cga_cluster_size": ("NCCL_CGA_CLUSTER_SIZE",),
    "net_name": ("NCCL_NET",),
    "traffic_class": ("NCCL_IB_SL", "NCCL_IB_TC"),
}

_PER_COLLECTIVE_SINCE = (2, 24, 0)
NO_CACHE_SINCE = (2, 29, 7)


class NcclTuning:
    """The run's settings, as far as the installed NCCL can apply them. Make it before any communicator."""

    def __init__(self, nccl: Mapping[str, NcclSettings]) -> None:
        self._nccl = nccl
        self._version = tuple(torch.cuda.nccl.version()[:3])
        if any(getattr(settings, name) for settings in nccl.values() for name in BUFFER_SIZES):
            # NCCL keeps the first size that it reads unless told not to, and reads this list only once.
            uncached = [*os.environ.get("NCCL_NO_CACHE", "").split(","), *BUFFER_VARIABLES.values()]
            os.environ["NCCL_NO_CACHE"] = (
                "ALL" if "ALL" in uncached else ",".join(dict.fromkeys(filter(None, uncached)))
            )

    @contextmanager
    def applied(self, group: str) -> Iterator[Any]:
        """The `pg_options` of a group, whose communicator must be made before the block ends."""
        settings = settings_for(self._nccl, group)
        options = _new_options()
        options.is_high_priority_stream = bool(settings.high_priority)
        if settings.min_ctas and not settings.max_ctas:
            settings.max_ctas = MOST_CHANNELS  # NCCL takes an unset maximum to be below any minimum.
        for name, value in given(settings).items():
            if name in CONFIG_FIELDS and _has_field(name):
                setattr(options.config, name, value)
        variables = self._variables(settings)
        if variables:
            options.config.blocking = 1  # Or NCCL might read the environment from a thread, after it is put back.
        with environment(variables):
            yield options

    def shortfalls(self, group: str) -> Iterator[str]:
        """A line for each setting of a group that will not do all that it says."""
        settings = given(settings_for(self._nccl, group))
        for name, value in settings.items():
            if why := self._shortfall(group, name, value):
                yield f"{key_of(self._nccl, group, name)} {why}"

    def _variables(self, settings: NcclSettings) -> dict[str, str]:
        sizes = settings if self._version >= NO_CACHE_SINCE else settings_for(self._nccl, "default")
        variables = {BUFFER_VARIABLES[name]: str(size) for name, size in given(sizes).items() if name in BUFFER_SIZES}
        if settings.algo and self._version >= _PER_COLLECTIVE_SINCE:
            variables["NCCL_ALGO"] = algo_variable(settings.algo)
        if settings.proto and self._version >= _PER_COLLECTIVE_SINCE:
            variables["NCCL_PROTO"] = settings.proto.replace(" ", "").rstrip(";")
        return variables

    def _shortfall(self, group: str, name: str, value: Any) -> str | None:
        installed = "NCCL " + ".".join(map(str, self._version))
        if name in CONFIG_FIELDS and not _has_field(name):
            return f"is not applied: this torch, built for {installed}, has no such field"
        if winners := [variable for variable in CONFIG_FIELDS.get(name, ()) if variable in os.environ]:
            return f"is overridden by {winners[0]}={os.environ[winners[0]]} in the environment"
        shared = given(settings_for(self._nccl, "default"))
        if name in BUFFER_SIZES and self._version < NO_CACHE_SINCE and value != shared.get(name):
            return f"is not applied: {installed} has one size for all groups; set nccl.default.{name}, or use 2.29.7"
        if name not in ("algo", "proto"):
            return None
        if self._version < _PER_COLLECTIVE_SINCE:
            return f"is not applied: it needs NCCL 2.24, and this is {installed}"
        if group not in BULK_COLLECTIVES:
            return f"does not govern sends and all-to-alls, which are most of the {group} group's traffic"
        if name == "algo" and ":" not in value:
            left = [target for target in BULK_COLLECTIVES[group] if target not in algorithms_by_collective(value)]
            return f"cannot run the {group} group's {' and '.join(left)}, where NCCL chooses" if left else None
        return None


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _new_options() -> Any:
    return dist.ProcessGroupNCCL.Options()


def _has_field(name: str) -> bool:
    # Asks the class: reading an unset `net_name` from an instance would follow a null pointer.
    return hasattr(type(_new_options().config), name)
