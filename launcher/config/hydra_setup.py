"""Hydra's loader, with our schema, our presets and our YAML reader."""

import re
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from hydra.version import setbase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.compat.hydra import (
    ConfigLoaderImpl,
    HydraFileSource,
    SourcesRegistry,
    create_config_search_path,
    with_yaml_suffix,
)
from launcher.config.keys import schema_keys
from launcher.config.schema import Config
from launcher.config.yaml_files import parse_yaml, read_text
from launcher.errors import Problem, RequestError

CONFIG_PATH = "pkg://launcher.conf"
CONFIG_NAME = "config"
VERSION_BASE = "1.3"
# Stands for a file's `???`, which OmegaConf would quietly replace with the default below it.
UNSET = "<unset>"


# Hydra registers its own class again at times, and lets ours stand only if it has the same name.
class FileConfigSource(HydraFileSource):
    """Hydra's source for users' folders, reading through `yaml_files`."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, with_yaml_suffix(config_path))
        if not path.exists():
            raise ConfigLoadError(f"Config not found : {path}")
        text = read_text(path)
        try:
            tree = OmegaConf.create(_prepared(parse_yaml(text, path), path))
        except OmegaConfBaseException as error:
            cause = f"{error.full_key}: {str(error).splitlines()[0]}"
            raise RequestError(Problem(str(path), cause, "use plain values, and close each ${...}")) from None
        frozen = self.provider == "main" and path == Path(self.path, f"{CONFIG_NAME}.yaml") and "defaults" not in tree
        if frozen and "hydra" not in tree:  # Hydra's own output folders are shared by two launches in one second.
            tree.hydra = OmegaConf.create((files("launcher.conf") / path.name).read_text()).hydra
        # Hydra would miss the package line after a comment or a `---`.
        package = re.search(r"^#\s*@package\s+(\S+)", text, re.MULTILINE)
        return ConfigResult(self.provider, self.full_path(), tree, {"package": package[1] if package else None})


def _prepared(tree: dict[Any, Any], path: Path, prefix: str = "") -> dict[Any, Any]:
    """`tree` with `parallel.mp: 2` nested, so that overrides replace it, and with each `???` marked."""
    prepared: dict[Any, Any] = {}
    for name, value in tree.items():
        if name != "defaults" and isinstance(value, dict):
            value = _prepared(value, path, f"{prefix}{name}.")
        elif name != "defaults" and value == "???":
            value = UNSET
        is_ours = any(f".{key}".endswith(f".{name}") for key in schema_keys())
        for part in reversed(name.split(".") if is_ours else [name]):
            value = {part: value}
        _merge(prepared, value, path, prefix)
    return prepared


def _merge(tree: dict[Any, Any], more: dict[Any, Any], path: Path, prefix: str) -> None:
    for name, value in more.items():
        if isinstance(tree.get(name), dict) and isinstance(value, dict):
            _merge(tree[name], value, path, f"{prefix}{name}.")
        elif tree.get(name) is None and (name not in tree or isinstance(value, dict)):
            tree[name] = value
        elif value is not None or not isinstance(tree[name], dict):  # A bare `optim:` is an empty section.
            cause = f"{prefix}{name} is set twice, once by a key with dots in it"
            raise RequestError(Problem(str(path), cause, "keep one"))


def register() -> None:
    """Give Hydra the schema's defaults and our YAML reader."""
    setbase(VERSION_BASE)
    setup_globals()
    # Untyped, because OmegaConf would stop at the first wrong value. `build_config` applies the types.
    ConfigStore.instance().store("schema", asdict(Config()))
    SourcesRegistry.instance().types["file"] = FileConfigSource


def config_loader(config_path: str | None, config_dir: str | None) -> ConfigLoader:
    """A loader with the search path that `hydra.main` would have. It leaves Hydra's global state alone."""
    register()
    for flag, folder in (("--config-path", config_path), ("--config-dir", config_dir)):
        if folder is not None and not Path(folder).is_dir():
            raise RequestError(Problem(flag, f"{folder} is not a folder", "name the folder that holds the YAML files"))
    search_path = create_config_search_path(config_path or CONFIG_PATH)
    if config_dir:
        search_path.prepend("command-line", f"file://{config_dir}", SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)
