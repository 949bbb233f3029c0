from dataclasses import dataclass, field
from typing import Any

from launcher.config.schema.fields import number, one_of
from launcher.config.tasks import TASKS

METRICS = ("auc", "accuracy", "mae", "rmse")


@dataclass
class PlanConfig:
    """What to do with the modules that name patterns match. All that it leaves open is inferred."""

    styles: dict[str, str] = field(default_factory=dict)
    """Pattern -> `column`, `row`, `fused`, `embedding`, `head`, `replicated`, `sequence_begin`, `sequence_end`,
    `table` or `spatial`."""
    layers: str | None = None
    """The repeated layers. Pipelines are cut between them, and by default sequence parallelism spans them."""
    units: list[str] = field(default_factory=list)
    """Modules that sharding gathers on their own, beside the layers."""
    head_counts: list[str] = field(default_factory=list)
    """Attributes of an attention module that count its heads, if their names are unusual."""
    head_widths: list[str] = field(default_factory=list)
    """Attributes of an attention module that hold the width of all its heads, if their names are unusual."""
    inputs: dict[str, str] = field(default_factory=dict)
    """Pattern -> the dotted name of a function that changes those modules' first tensor argument."""
    outputs: dict[str, str] = field(default_factory=dict)
    """Pattern -> the dotted name of a function that changes those modules' first result."""
    _target_: str | None = None
    """The dotted name of a function from the model to a dict with the keys above."""


@dataclass
class LoraConfig:
    """LoRA through peft. Only the adapters are trained."""

    r: int = number(0, least=0, limit=2**16)
    """The adapters' rank. 0: no LoRA, unless `path` is set."""
    alpha: float | None = number(None, above=0)
    """An adapter's output is multiplied by `alpha / r`. Default: `2 * r`."""
    rslora: bool = False
    """Rank-stabilised LoRA: multiply by `alpha / sqrt(r)` instead."""
    dropout: float = number(0.0, least=0, most=1)
    """Dropout on the input of a linear layer's adapter."""
    target_modules: list[str] = field(default_factory=list)
    """Patterns for what to adapt, such as `[q_proj,experts,embed_tokens]`. Default: the layers' linear layers."""
    path: str | None = None
    """A folder or a hub id with a peft adapter to start from. It sets `r`, `alpha`, `rslora` and what is adapted."""


@dataclass
class ModelConfig:
    """A Hugging Face model, from a preset or from `path`; or a module of your own."""

    name: str = "hf"
    """The preset's name."""
    type: str | None = None
    """The transformers `model_type`. If set, `config` is the whole architecture and nothing is fetched for it."""
    path: str | None = None
    """A hub id or a folder, with the weights and the tokenizer, and the architecture unless `type` is set."""
    revision: str | None = None
    """A commit, branch or tag of the hub id at `path`. A launch freezes it as a commit. Default: the main branch."""
    task: str | None = one_of(None, *TASKS)
    """Which of transformers' auto classes builds the model. Default: by the checkpoint's class and the data's rows."""
    pretrained: bool = True
    """Start from the weights at `path`. If false, start from random weights drawn from `train.seed`."""
    tokenizer: str | None = None
    """A hub id, a folder, or `bytes` for one token a UTF-8 byte. Default: the tokenizer at `path`."""
    config: dict[str, Any] = field(default_factory=dict)
    """Values of the model's own config, such as `model.config.num_hidden_layers=4`."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model or its tokenizer."""
    _target_: str | None = None
    """In place of `type` and `config`: the dotted name of a class or function that makes any `nn.Module`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `_target_`."""
    input_shape: list[int] = field(default_factory=list)
    """The shape of one sample's float input, for a `_target_` that does not read tokens."""
    plan: PlanConfig = field(default_factory=PlanConfig)
    """Where the model may be cut."""
    freeze: list[str] = field(default_factory=list)
    """Patterns for the modules or parameters that are not trained, such as `[embed_tokens,norm]`."""
    trainable: list[str] = field(default_factory=list)
    """Patterns for those that are trained in spite of `freeze` or LoRA."""
    lora: LoraConfig = field(default_factory=LoraConfig)
    """Train low-rank adapters in place of the weights."""


@dataclass
class LossConfig:
    """The loss. Default: cross-entropy."""

    _target_: str | None = None
    """The dotted name of a function or class that gives the sum of the loss from `(outputs, targets)`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `_target_`."""
    metrics: list[str] = field(default_factory=list)
    """Also log these, for a model with one label a row: `auc`, `accuracy`, `mae`, `rmse`."""
    output: str = one_of("logit", "value")
    """What `metrics` take the model's output for. A logit goes through a sigmoid; a value is used as it is."""
