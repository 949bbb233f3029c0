"""Rewrite an override as users type it into what Hydra needs."""

import re
from collections.abc import Collection
from itertools import accumulate
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from launcher.config.keys import canonical, choose_from, schema_keys
from launcher.config.limits import MOST_DEPTH, PastReason
from launcher.errors import Problem, RequestError, first_line, refuse

# Slurm's options whose own values have commas. A sweep takes these whole, and varies them with `choice(...)`.
_TAKE_LISTS = ("mail-type", "exclude", "nodelist", "export", "dependency", "licenses", "clusters", "container-mounts")


def rewrite(override: str, loader: ConfigLoader, chosen: Collection[str], *, sweeping: bool, bare: bool) -> str:
    """`override` with the `+` that Hydra wants and its text quoted.

    `chosen` holds the groups in the defaults list. With `bare`, the config may lack the schema's keys.
    """
    target, equals, value = override.partition("=")
    name = canonical(target.lstrip("+"))
    if target.startswith("~") or name.startswith(("hydra.", "hydra/")) or "@" in name:
        parse(override)
        return override
    if not equals or not name:
        fix = "write KEY=VALUE with no spaces around the =; `launch --help` lists the commands"
        raise RequestError(Problem(override, "is neither a command nor an override", fix))
    key = schema_keys().get(name)
    if key and key.is_text:
        value = _as_text(name, value, sweeping)
    elif option := re.fullmatch(r"cluster\.(?:sbatch|srun)\.([^.]+)", name):
        is_one_value = "[" in value or option[1].replace("_", "-") in _TAKE_LISTS
        value = _as_text(name, value, sweeping and (not is_one_value or value.startswith("choice(")))
    parsed = parse(f"{name}={value}")
    if parsed.is_sweep_override() and not sweeping:
        fix = f"sweep with `launch -m`, or write a list as {name}=[{value}]"
        raise RequestError(Problem(name, f"{value} is several values", fix))
    presets = loader.get_group_options(name)
    if presets and not isinstance(parsed.value(), dict):
        _check_presets(parsed, presets, loader)
        return f"{name}={value}" if name in chosen else f"+{name}={value}"
    # An unknown key is added too, so that `build_config` reports it along with the other problems.
    present = key and not bare and not key.is_free and not name.startswith("nccl.")
    return f"{name}={value}" if present else f"++{name}={value}"


def parse(override: str) -> Override:
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "", override)
    name = unquoted.partition("=")[0]
    nesting = accumulate(1 if bracket in "[{(" else -1 for bracket in re.findall(r"[\[\]{}()]", unquoted))
    if name.count(".") + max(nesting, default=0) > MOST_DEPTH:
        raise RequestError(PastReason(name[:80], f"is nested deeper than the limit of {MOST_DEPTH}", "flatten it"))
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        name, _, value = override.partition("=")
        fix = f"close each bracket, or quote the text: \"{name}='{value}'\""
        raise RequestError(Problem(name, f"cannot read {override!r}: {first_line(error)}", fix)) from None


def _check_presets(parsed: Override, presets: list[str], loader: ConfigLoader) -> None:
    group, value = parsed.key_or_group, parsed.value()
    if parsed.is_choice_sweep():
        names = parsed.sweep_string_iterator()
    elif parsed.is_sweep_override():
        return
    else:
        names = iter(value if isinstance(value, list) else [value])
    problems = []
    for name in (str(name).strip("'\"").removesuffix(".yaml") for name in names):
        if name not in presets:
            fix = choose_from(name, presets)
            if "/" in name or "." in name:
                fix = {"model": f"use model=hf model.path={name}", "data": f"use data.path={name}"}.get(group, fix)
            if any(Path(source.path, group, f"{name}.yml").is_file() for source in loader.get_sources()):
                fix = f"rename {name}.yml to {name}.yaml, the only ending that Hydra reads"
            if group == "parallel" and name.isdigit():
                fix = f"name the axis, as in parallel.dp={name} or parallel.mp={name}; parallel=auto chooses for you"
                raise RequestError(Problem(group, f"{name} does not say how to split the work", fix))
            problems.append(Problem(group, f"no preset is named {name!r}", fix))
    refuse(problems)


def _as_text(name: str, value: str, sweeping: bool) -> str:
    """Quote what Hydra would misread (`1e3`, `true`) or reject (`notes (1).txt`, `lr=3`, `café`)."""
    if value.lower() == "null" or value.startswith(("'", '"')) or "${" in value:
        return value
    if sweeping and re.fullmatch(r"(choice|range|sort|shuffle)\(.*\)", value):
        return value
    if sweeping and "," in value:
        return ",".join(_as_text(name, choice, sweeping) for choice in value.split(","))
    if re.fullmatch(r"[A-Za-z0-9_./:-]+", value) and parse(f"{name}={value}").value() == value:
        return value
    return QuotedString(value, Quote.single).with_quotes()
