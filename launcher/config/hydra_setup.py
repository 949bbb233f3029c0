"""Everything that touches Hydra's private names. Tried on Hydra 1.3.8."""

from argparse import ArgumentParser
from dataclasses import asdict
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource as HydraFileSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from hydra.version import setbase
from omegaconf import OmegaConf

from launcher.config.schema import Config
from launcher.config.yaml_files import parse_yaml, read_text
from launcher.errors import Problem, RequestError

CONFIG_PATH = "pkg://launcher.conf"
CONFIG_NAME = "config"
VERSION_BASE = "1.3"


# Hydra registers its own class again at times, and lets ours stand only if it has the same name.
class FileConfigSource(HydraFileSource):
    """Hydra's source for users' folders, reading through `yaml_files`."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.exists():
            raise ConfigLoadError(f"Config not found : {path}")
        text = read_text(path)
        tree = OmegaConf.create(parse_yaml(text, path))
        return ConfigResult(self.provider, self.full_path(), tree, self._get_header_dict(text))


def register() -> None:
    """Give Hydra the schema's defaults and our YAML reader."""
    setbase(VERSION_BASE)
    setup_globals()
    # Untyped, because OmegaConf would stop at the first wrong value. `build_config` applies the types.
    ConfigStore.instance().store("schema", asdict(Config()))
    SourcesRegistry.instance().types["file"] = FileConfigSource


def flag_parser() -> ArgumentParser:
    """The parser of Hydra's own flags."""
    return get_args_parser()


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
