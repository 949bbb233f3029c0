"""The typed schema, its composition by Hydra, and the checks that need no model."""

from launcher.config.composition import compose, from_hydra, hydra_argv, hydra_errors
from launcher.config.schema import Config
from launcher.config.yaml_files import freeze, thaw

__all__ = ["Config", "compose", "freeze", "from_hydra", "hydra_argv", "hydra_errors", "thaw"]
