"""Each group's NCCL settings, and their checks, which hold on every backend."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from launcher.config.nccl_choices import algorithms_by_collective, choice_problems
from launcher.config.schema.nccl import MOST_BYTES, NcclSettings
from launcher.errors import Problem

BUFFER_SIZES = ("simple_buffsize", "ll_buffsize", "ll128_buffsize")

# The collectives that carry most of a group's bytes. Groups not listed mostly send and receive.
_GATHERING = ("allgather", "reducescatter")
BULK_COLLECTIVES = {
    **dict.fromkeys(("world", "dp", "dp_sep", "pp_mp", "cp_mp", "check"), ("allreduce",)),
    **dict.fromkeys(("sharding", "cp_sharding", "moe_sharding"), _GATHERING),
    "mp": ("allreduce", *_GATHERING),
}


def given(settings: NcclSettings | None) -> dict[str, Any]:
    """The settings that are not null."""
    return {name: value for name, value in vars(settings or NcclSettings()).items() if value is not None}


def settings_for(nccl: Mapping[str, NcclSettings], group: str) -> NcclSettings:
    """A group's own settings over the default ones, with `nchannels` as `max_ctas` and the buffers rounded up."""
    merged: dict[str, Any] = {}
    for layer in ("default", group):
        merged |= {name.replace("nchannels", "max_ctas"): value for name, value in given(nccl.get(layer)).items()}
    align = merged.pop("buffsize_align", 1)
    sizes = {name: -(-merged[name] // align) * align for name in BUFFER_SIZES if name in merged}
    return replace(NcclSettings(**merged), **sizes)


def key_of(nccl: Mapping[str, NcclSettings], group: str, setting: str) -> str:
    """The config key from which a group has one of the settings that `settings_for` returns."""
    spellings = (setting, "nchannels") if setting == "max_ctas" else (setting,)
    keys = (f"nccl.{at}.{name}" for at in (group, "default") for name in spellings if name in given(nccl.get(at)))
    return next(keys, f"nccl.{group}.{setting}")


def nccl_problems(nccl: Mapping[str, NcclSettings], group: str) -> Iterator[Problem]:
    def key(setting: str) -> str:
        return key_of(nccl, group, setting)

    own, settings = nccl[group], settings_for(nccl, group)
    if own.nchannels and own.max_ctas and own.nchannels != own.max_ctas:
        cause = f"is {own.nchannels}, and its other name max_ctas is {own.max_ctas}"
        yield Problem(f"nccl.{group}.nchannels", cause, "set only one of them")
    if settings.min_ctas and settings.max_ctas and settings.min_ctas > settings.max_ctas:
        cause = f"{settings.min_ctas} is above {key('max_ctas')}={settings.max_ctas}"
        yield Problem(key("min_ctas"), cause, f"use at most {settings.max_ctas}, or raise {key('max_ctas')}")
    for name in BUFFER_SIZES:
        if (getattr(settings, name) or 0) > MOST_BYTES:
            yield Problem(key(name), f"rounds up to {getattr(settings, name)} bytes", f"stay within {MOST_BYTES}")

    problems = choice_problems(settings.algo, key("algo"), settings.proto, key("proto"))
    yield from problems
    if own.algo and ":" not in own.algo and not problems and group in BULK_COLLECTIVES:
        covered, needed = algorithms_by_collective(own.algo), BULK_COLLECTIVES[group]
        if not covered.keys() & needed:
            cause = f"the {group} group runs {' and '.join(needed)}, which {own.algo} cannot"
            yield Problem(key("algo"), cause, f"use Ring, or name the collective: {next(iter(covered))}:{own.algo}")
