"""The models and samples that we and the peers train, and how a ratio is shown."""

import json
from pathlib import Path
from statistics import median

import torch
import transformers

from benchmarks.peers import LR

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMAS = {
    name: transformers.LlamaConfig(**dict(zip(_SIZES, sizes, strict=True)), num_key_value_heads=4)
    for name, sizes in {"40m": (16384, 512, 1408, 8, 8), "tiny": (256, 64, 176, 4, 8)}.items()
}


def model_path(model: str, folder: Path) -> str:
    if model not in LLAMAS:
        return "HuggingFaceTB/SmolLM2-135M"
    if not (folder / model).exists():
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(LLAMAS[model]).save_pretrained(folder / model)
    return str(folder / model)


def prepare(model: str, folder: Path, steps: int, rows: int, tokens: int) -> tuple[list[str], torch.Tensor]:
    """Our overrides for a model and random rows, and those rows as [steps, rows, tokens]."""
    vocab = LLAMAS.get(model, LLAMAS["40m"]).vocab_size
    batches = torch.randint(vocab, (steps, rows, tokens), generator=torch.Generator().manual_seed(0))
    data = folder / f"{model}_{steps}_{rows}_{tokens}.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in batches.flatten(0, 1).tolist()))
    overrides = (
        f"model=hf model.path={model_path(model, folder)} data=tokens data.path={data} data.cache_dir={folder} "
        f"data.shuffle=false data.seq_len={tokens} train.global_batch={rows} train.steps={steps} optim.lr={LR} "
        "checkpoint.enabled=false cluster.device=cpu"
    )
    return overrides.split(), batches


def spread(ours: list[float], theirs: list[float]) -> str:
    """The median and range of the ratios of each round."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
