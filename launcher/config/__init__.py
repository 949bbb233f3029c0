"""The typed schema, its composition by Hydra, and the checks that need no model."""

from launcher.config.schema import Config

__all__ = ["Config"]
