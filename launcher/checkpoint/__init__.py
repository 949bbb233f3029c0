"""Save, load, reshard, import and export. Only the modules that ranks or foreign formats need import torch."""

from launcher.checkpoint.folders import newest_checkpoint, open_checkpoint
from launcher.checkpoint.manifest import Checkpoint, Key, Metadata

__all__ = ["Checkpoint", "Key", "Metadata", "newest_checkpoint", "open_checkpoint"]
