"""Save, load, reshard, import and export. Only the modules that ranks or foreign formats need import torch."""

from launcher.checkpoint.folders import newest_checkpoint, open_checkpoint
from launcher.checkpoint.manifest import About, Checkpoint, Key

__all__ = ["About", "Checkpoint", "Key", "newest_checkpoint", "open_checkpoint"]
