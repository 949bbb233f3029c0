"""Sources -> tokens in a cache -> the samples at each place of the run."""

from launcher.data.dataset import IGNORED, Chat, Dataset, Samples
from launcher.data.opening import open_dataset, open_validation

__all__ = ["IGNORED", "Chat", "Dataset", "Samples", "open_dataset", "open_validation"]
