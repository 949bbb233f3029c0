"""peft's private names. Tried on peft 0.22."""

from typing import Any


def peft_refuses(model: Any, name: str) -> bool:
    """Whether peft gives this linear layer no adapter, since a fused Mamba kernel reads its weight."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return True
    return False
