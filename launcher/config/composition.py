"""Command line -> Hydra -> `Config`."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.config_loader import ConfigLoader
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.compat.hydra import get_args_parser
from launcher.conf import GROUPS
from launcher.config.checks import config_problems
from launcher.config.hydra_setup import CONFIG_NAME, UNSET, config_loader
from launcher.config.keys import choose_from
from launcher.config.length import length_problems
from launcher.config.limits import PastReason, interpolation_problems, model_size_problems
from launcher.config.overrides import parse, rewrite
from launcher.config.schema import Config
from launcher.config.values import build_config
from launcher.errors import Problem, RequestError, collect, first_line, refuse

_ENDLESS = Problem(
    "defaults", "a YAML file includes itself, directly or through others", "take its name out of the defaults list"
)


def compose(overrides: Sequence[str] = ()) -> Config:
    """The checked config for `overrides`, among which `--config-dir`, `--config-name` and `--config-path` may be."""
    problems: list[Problem] = []
    loader, flags = prepare_command(overrides, problems)
    if flags.multirun:
        raise RequestError(Problem("--multirun", "this command cannot be swept", "run it once for each value"))
    return _compose(loader, flags, problems)


def from_hydra(composed: DictConfig, problems: list[Problem] | None = None) -> Config:
    """The checked config for what Hydra composed.

    Given `problems`, it adds to them instead of raising, and a wrong key keeps its default for further checks.
    """
    found: list[Problem] = []
    refuse(interpolation_problems(OmegaConf.to_container(composed)))
    config = build_config(_resolved(composed, found), found)
    found += model_size_problems(config)
    found += config_problems(config)
    found += length_problems(config, _overrides_of(composed))
    if problems is None:
        refuse(found)
    elif any(isinstance(problem, PastReason) for problem in (*problems, *found)):
        refuse([*problems, *found])
    else:
        problems += found
    return config


def prepare(argv: Sequence[str], problems: list[Problem]) -> tuple[ConfigLoader, Namespace]:
    """A loader, and Hydra's flags with the `overrides` as it needs them. A wrong one adds to `problems` instead."""
    flags = _parse_flags(argv)
    loader = config_loader(flags.config_path, flags.config_dir)
    if flags.shell_completion:  # Its words are not overrides.
        return loader, flags
    flags.overrides = _rewrite_all(loader, flags, problems)
    if flags.config_dir and not flags.config_path:
        chosen = [f"{group}/{name}" for group, name in _choices(loader, flags, flags.overrides, problems).items()]
        problems += _hidden_files(Path(flags.config_dir), [flags.config_name or CONFIG_NAME, *chosen])
    return loader, flags


def prepare_command(argv: Sequence[str], problems: list[Problem]) -> tuple[ConfigLoader, Namespace]:
    """`prepare` for a command, which would otherwise run in spite of a flag that promises to run nothing."""
    loader, flags = prepare(argv, problems)
    for name in ("cfg", "info", "resolve", "package", "hydra_help", "shell_completion", "experimental_rerun"):
        if getattr(flags, name):
            fix = "leave it out, or give it to `launch` without a command"
            raise RequestError(Problem(f"--{name.replace('_', '-')}", "does nothing here", fix))
    return loader, flags


def hydra_argv(argv: Sequence[str]) -> list[str]:
    """`argv` as `hydra.main` needs it, with Hydra made ready. A wrong request is refused here, before Hydra writes."""
    problems: list[Problem] = []
    loader, flags = prepare(argv, problems)
    if not flags.shell_completion:
        _compose(loader, flags, problems)
    defaults = vars(get_args_parser().parse_args([])) | {"overrides": flags.overrides}
    given = {f"--{name.replace('_', '-')}": value for name, value in vars(flags).items() if value != defaults[name]}
    return [*(flag if value is True else f"{flag}={value}" for flag, value in given.items()), *flags.overrides]


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Turn what Hydra and OmegaConf raise into a `RequestError`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise RequestError(*_explain(error)) from None
    except RecursionError:
        raise RequestError(_ENDLESS) from None


def _overrides_of(composed: DictConfig) -> list[str]:
    """As they were typed. Empty for a config that Hydra has taken its own section out of."""
    task = OmegaConf.select(composed, "hydra.overrides.task")
    return [] if task is None else [str(word) for word in OmegaConf.to_container(task) or ()]


def _explain(error: BaseException) -> Sequence[Problem]:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, RequestError):
            return cause.problems
        cause = cause.__cause__
    said = first_line(error)
    if isinstance(error, MissingConfigException):
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        fix = choose_from(name, error.options) if error.options else "check the name, and --config-dir"
        return [Problem(group or name, said.partition(". Check")[0], fix)]
    if error.__cause__:
        said += f": {first_line(error.__cause__)}"
    key = getattr(error, "full_key", None) or "config"
    return [Problem(key, said, "correct the override or the YAML file; `launch --cfg job` prints the config")]


def _parse_flags(argv: Sequence[str]) -> Namespace:
    def reject(message: str) -> NoReturn:
        fix = "write config keys as KEY=VALUE, with no dashes; `launch --help` lists the flags"
        raise RequestError(Problem("command line", message, fix))

    parser = get_args_parser()
    parser.error = reject  # type: ignore[method-assign]
    flags = parser.parse_intermixed_args(list(argv))
    for name in ("config_path", "config_dir"):
        if folder := getattr(flags, name):  # Hydra would look for a relative --config-path inside our package.
            setattr(flags, name, str(Path(folder).expanduser().resolve()))
    return flags


def _rewrite_all(loader: ConfigLoader, flags: Namespace, problems: list[Problem]) -> list[str]:
    sweeping = flags.multirun or "hydra.mode=MULTIRUN" in flags.overrides
    bare = bool(flags.config_name or flags.config_path)
    chosen = _choices(loader, flags, [], problems) if bare else GROUPS
    rewritten = []
    for override in flags.overrides:
        with collect(problems):
            rewritten.append(rewrite(override, loader, chosen, sweeping=sweeping, bare=bare))
    return rewritten


def _first_point(override: str) -> str:
    parsed = parse(override)
    if not (parsed.is_choice_sweep() or parsed.is_range_sweep()):
        return override
    return f"{parsed.get_key_element()}={next(iter(parsed.sweep_string_iterator()))}"


@contextmanager
def _loading(problems: list[Problem]) -> Iterator[None]:
    """Files that cannot be loaded end the checks, so raise what has been found so far along with that."""
    try:
        yield
    except (RequestError, HydraException, OmegaConfBaseException, ValueError) as error:  # The last: a bad `defaults`.
        raise RequestError(*problems, *_explain(error)) from None
    except RecursionError:
        raise RequestError(*problems, _ENDLESS) from None


def _choices(loader: ConfigLoader, flags: Namespace, overrides: list[str], problems: list[Problem]) -> dict[str, Any]:
    """The preset of each group in the defaults list."""
    with _loading(problems):
        points = [_first_point(override) for override in overrides]
        defaults = loader.compute_defaults_list(flags.config_name or CONFIG_NAME, points, RunMode.MULTIRUN)
    return defaults.overrides.known_choices


def _compose(loader: ConfigLoader, flags: Namespace, problems: list[Problem]) -> Config:
    with _loading(problems):
        points = [_first_point(override) for override in flags.overrides]
        composed = loader.load_configuration(flags.config_name or CONFIG_NAME, points, RunMode.MULTIRUN)
    config = from_hydra(composed, problems)
    refuse(problems)
    return config


def _hidden_files(folder: Path, names: list[str]) -> Iterator[Problem]:
    """Hydra looks in our package before `--config-dir`, and would pass over the user's file without a word."""
    for name in (name.removesuffix(".yaml") for name in names):
        theirs, ours = folder / f"{name}.yaml", files("launcher.conf") / f"{name}.yaml"
        if theirs.is_file() and ours.is_file() and theirs.read_bytes() != ours.read_bytes():
            fix = "rename the file"
            if name == CONFIG_NAME:
                fix += f", or start from it with --config-path {folder}"
            yield Problem(str(theirs), f"would be ignored, because {name} is also built in", fix)


def _resolved(node: DictConfig, problems: list[Problem], prefix: str = "") -> dict[Any, Any]:
    """Plain values, resolved key by key so that one broken interpolation does not hide another."""
    tree = {}
    for key in node:
        name = prefix + str(key)
        if name == "hydra":
            continue
        try:
            value = node[key]
            if isinstance(value, DictConfig):
                value = _resolved(value, problems, f"{name}.")
            elif OmegaConf.is_list(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            if value == UNSET:
                problems.append(Problem(name, "is ??? in a preset", f"add {name}=VALUE"))
            else:
                tree[key] = value
        except OmegaConfBaseException as error:
            if "HydraConfig was not set" not in str(error):  # `${hydra:job.num}` has a value only inside a job.
                problems.extend(_explain(error))
    return tree
