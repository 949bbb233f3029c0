from dataclasses import dataclass

from launcher.config.schema.fields import number, one_of


@dataclass
class DataConfig:
    """The samples."""

    kind: str = one_of("text", "chat", "tokens")
    """Set by `data=text|chat|tokens`."""
    path: str | None = None
    """The data file. With `data=text` and no path: Python's own help topics, which need no download."""
    seq_len: int = number(128, least=2)
    """Tokens in a sample."""
    shuffle: bool = True
    """Take each epoch's samples in an order drawn from `train.seed`."""
    pack: bool = False
    """Put several rows in one sample, with no attention across them."""
