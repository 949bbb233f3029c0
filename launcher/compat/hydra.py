"""Hydra's private names. Tried on Hydra 1.3.8.

`hydra.main` is the only public way to them. It makes the output folder before a request can be checked, and prints a
traceback for every error.
"""

from hydra._internal.callbacks import Callbacks as Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl as ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource as HydraFileSource
from hydra._internal.sources_registry import SourcesRegistry as SourcesRegistry
from hydra._internal.utils import create_config_search_path as create_config_search_path
from hydra._internal.utils import get_args_parser as get_args_parser

with_yaml_suffix = HydraFileSource._normalize_file_name
