"""A loop of your own, with a model and batches that it makes itself. From this folder:

launch script=train.py parallel.mp=2 train.steps=10 train.global_batch=4 data.seq_len=16
launch -m script=train.py parallel.mp=2 train.steps=10 train.global_batch=4 data.seq_len=16 script_args.width=32,64
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import launcher

WORDS = 20


def counting(seed: int, config: launcher.Config) -> dict[str, torch.Tensor]:
    """Rows that count up from a random word. They depend on the seed alone, so a resumed run gets the same ones."""
    first = torch.randint(WORDS, (config.train.global_batch, 1), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": (first + torch.arange(config.data.seq_len)) % WORDS}


def make_model(width: int) -> LlamaForCausalLM:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, **sizes))


def main() -> None:
    with launcher.connect() as run:
        model = run.parallelize(make_model(run.config.script_args.get("width", 32)))
        for step in model.steps():
            batch = run.my_slice(counting(step, run.config))
            metrics = model.train_step(batch, lr=0.02 / step**0.5, clip_norm=0.5)
            metrics["zeros"] = run.reduce((batch["input_ids"] == 0).sum()).item()
        held_out = model.evaluate(run.my_slice(counting(0, run.config)))
        print(f"held-out loss {held_out['loss']:.4f}, saved in {model.save()}")


if __name__ == "__main__":
    main()
