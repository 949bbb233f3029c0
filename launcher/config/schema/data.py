from dataclasses import dataclass, field
from typing import Any

from launcher.config.schema.fields import number, one_of

AUGMENTATIONS = ("crop", "flip")


@dataclass
class SourceConfig:
    """Where rows come from, and how they are read. Each part of a mixture has its own."""

    kind: str = one_of("text", "chat", "tokens", "slots")
    """Set by `data=text|chat|tokens|slots`."""
    path: str | None = None
    """A file, a folder, a glob or a hub dataset. With `data=text` and none: Python's own help topics."""
    column: str | None = None
    """The column to train on. Default: `text`, `messages`, `input_ids` or `label`, by the kind of data."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Your columns for the parts of a row, as in `{prompt: question, completion: reply}`. Null leaves a part out."""
    encoding: str | None = None
    """The encoding of files that are in neither UTF-8 nor UTF-16, such as `cp1252`."""
    csv_quotes: bool = True
    """Whether `"` opens a quoted cell in a CSV or TSV file. If not, it is plain text, and each line is a row."""
    split: str = "train"
    """The split of a hub dataset, or of a folder with files such as `train.jsonl` and `test.jsonl`."""
    subset: str | None = None
    """The configuration of a hub dataset that has several, also of a downloaded one."""
    revision: str | None = None
    """The commit, branch or tag of a hub dataset. The cache keeps what it first read under each."""
    chat_template: str | None = None
    """A Jinja file to use in place of the tokenizer's chat template."""
    chat_date: str = "2025-01-01"
    """The day that a chat template takes for today, so that the tokens are the same on every day."""
    learn: str = one_of("assistant", "last", "all")
    """What is learnt of a chat: the assistant's turns, only the last of them, or the prompts too."""
    media_dir: str | None = None
    """The folder from which the paths of images and recordings start. Default: that of the file which names them."""


@dataclass
class SlotsConfig:
    """How `data=slots` reads a row. Each column but the label is an argument of the model, by default a list of ids."""

    dense: list[str] = field(default_factory=list)
    """The columns that hold quantities, and not ids."""
    padding: int = number(0, least=0, limit=2**63 - 1)
    """The id that fills the shorter lists of a slot."""
    buckets: int | None = number(None, least=2, limit=2**63)
    """An id that is a text is hashed to a number below this. Default: to 64 bits."""
    criteo_numbers: int = number(13, least=0)
    """How many numbers follow the label in a tab-separated line. The other cells are ids."""


@dataclass
class DataConfig(SourceConfig):
    """The samples."""

    seq_len: int = number(128, least=2, limit=2**24)
    """Tokens in a sample."""
    long_rows: str = one_of("truncate", "drop")
    """What becomes of a chat or a row of tokens that is longer than `seq_len`."""
    shuffle: bool = True
    """Take each epoch's samples in an order drawn from `train.seed`."""
    pack: bool = False
    """Put several rows in one sample, with no attention across them."""
    packing: str = one_of("in_order", "best_fit")
    """How `pack` fills a sample with chats or rows of tokens: in file order, or with those that fit best."""
    processor: dict[str, Any] = field(default_factory=dict)
    """Settings of the model's own processor, such as `{do_image_splitting: false}`. An export gets them too."""
    augment: list[str] = field(default_factory=list)
    """What is done at random to an image classifier's training images: `crop`, `flip`, or both."""
    mask_probability: float = number(0.15, above=0, most=1)
    """The share of its tokens that a masked language model predicts."""
    workers: int = number(4, least=1)
    """The threads of each rank that decode images and recordings ahead of the step."""
    mixture: list[dict[str, Any]] = field(default_factory=list)
    """In place of `path`: `[{path: a.txt, weight: 3}, {path: b.jsonl, kind: chat}]`. Weights are shares of samples."""
    _target_: str | None = None
    """In place of `path`: the dotted name of a class or function that gives rows by index, as a torch Dataset does."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `_target_`."""
    slots: SlotsConfig = field(default_factory=SlotsConfig)
    """For `data=slots`."""
    validation_path: str | None = None
    """Held-out data, named and read as `path` is."""
    validation_split: str = "validation"
    """The split of `validation_path`, if that has several."""
    validation_fraction: float = number(0.0, least=0, most=1)
    """In place of `validation_path`: hold out this share of the samples, rounded up."""
    cache_dir: str | None = None
    """Where tokens are kept; every node must see it. Default: `$LAUNCHER_DATA_CACHE`, or else under `~/.cache`."""
