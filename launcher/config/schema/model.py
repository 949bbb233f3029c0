from dataclasses import dataclass, field
from typing import Any


@dataclass
class ModelConfig:
    """A Hugging Face causal language model: a preset's architecture, or whatever `path` holds."""

    name: str = "hf"
    """The preset's name."""
    type: str | None = None
    """The transformers `model_type`. If set, `config` is the whole architecture and nothing is fetched for it."""
    path: str | None = None
    """A hub id or a folder, with the weights and the tokenizer, and the architecture unless `type` is set."""
    pretrained: bool = True
    """Start from the weights at `path`. If false, start from random weights drawn from `train.seed`."""
    tokenizer: str | None = None
    """A hub id, a folder, or `bytes` for one token a UTF-8 byte. Default: the tokenizer at `path`."""
    config: dict[str, Any] = field(default_factory=dict)
    """Values of the model's own config, such as `model.config.num_hidden_layers=4`."""
