"""The peer's whole fine-tuning script: `torchrun -m benchmarks.trl_run sft|dpo MODEL FILE SETTINGS`.

SETTINGS is JSON for trl's config. trl trains through accelerate, whose own launcher needs MPI for several CPU ranks.
"""

import json
import sys

import datasets
import trl

TRAINERS = {"sft": (trl.SFTTrainer, trl.SFTConfig), "dpo": (trl.DPOTrainer, trl.DPOConfig)}


def main(job: str, model: str, file: str, settings: str) -> None:
    trainer_class, config_class = TRAINERS[job]
    config = config_class(**json.loads(settings))
    rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=f"{config.output_dir}.cache")
    if job == "dpo":  # The sampler that evens out the ranks cannot measure a pair by itself.
        rows = rows.map(lambda row: {"length": _padded_length(row)})
    trainer = trainer_class(model, args=config, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        print("\n" + json.dumps({"learnt": sum(map(_learnt_tokens, trainer.train_dataset))}), flush=True)


def _padded_length(row: dict[str, list[dict[str, str]]]) -> int:
    """About the tokens of the pair's longer row, at four characters each."""
    prompt, *answers = (len(row[part][0]["content"]) for part in ("prompt", "chosen", "rejected"))
    return 40 + (prompt + max(answers)) // 4


def _learnt_tokens(row: dict[str, list[int]]) -> int:
    if "chosen_ids" in row:
        return len(row["chosen_ids"]) + len(row["rejected_ids"])
    return sum(label != -100 for label in row["labels"])


if __name__ == "__main__":
    main(*sys.argv[1:])
