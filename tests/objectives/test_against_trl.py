"""SmolLM2-135M-Instruct under trl's own trainers, step by step, at equal settings."""

import json

import datasets
import pytest
import torch
import transformers
import trl

from launcher.cli.main import main
from tests.jobs.runs import metrics

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
MODEL, STEPS, BATCH, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 2, 1e-5
TALKS = [
    ("When does the ferry leave?", "At nine, from the north quay.", "Ferries are boats."),
    ("How high is the tide?", "Three metres.", "I would rather not say, since the sea is large."),
    ("Can I bring a bicycle?", "Yes, for a small fee.", "No."),
    ("Is there a cafe?", "There is one on the upper deck.", "Bananas."),
    ("Where do I buy a ticket?", "On board.", "Tickets are made of paper, mostly."),
    ("Does it run in winter?", "Twice a day.", "Winter is cold."),
]


def turn(role, text):
    return [{"role": role, "content": text}]


def theirs(trainer, arguments, rows, tmp_path):
    settings = arguments(
        output_dir=tmp_path / "trl",
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        learning_rate=LR,
        lr_scheduler_type="constant",
        weight_decay=0.0,
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    more = {"ref_model": type(model).from_pretrained(MODEL, dtype=torch.float32)} if trainer is trl.DPOTrainer else {}
    made = trainer(model, args=settings, train_dataset=datasets.Dataset.from_list(rows), **more)
    made.train()
    return made.state.log_history[:STEPS]


def ours(rows, tmp_path, *more):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    request = (
        f"model=hf model.path={MODEL} data=chat data.path={tmp_path}/rows.jsonl data.shuffle=false data.seq_len=96"
    )
    request += f" train.steps={STEPS} train.global_batch={BATCH} optim.lr={LR} optim.weight_decay=0 parallel.dp=2"
    assert (
        main([*request.split(), *more, "cluster.device=cpu", "checkpoint.enabled=false", f"run.dir={tmp_path}/run"])
        == 0
    )
    return metrics(tmp_path / "run")


def assert_same(steps, logged, names):
    for step, line in zip(steps, logged, strict=True):
        assert [step[name] for name in names] == pytest.approx(
            [line[name] for name in names.values()], rel=2e-3, abs=1e-4
        )


def test_sft(tmp_path):
    """trl also learns the line break that this template puts after the stop token, so both are given its tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = []
    for ask, good, _ in TALKS:
        prompt = tokenizer.apply_chat_template(turn("user", ask), add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(turn("user", ask) + turn("assistant", good))["input_ids"]
        rows.append({"input_ids": whole, "completion_mask": [0] * len(prompt) + [1] * (len(whole) - len(prompt))})
    logged = theirs(trl.SFTTrainer, lambda **more: trl.SFTConfig(completion_only_loss=True, **more), rows, tmp_path)
    assert_same(ours(rows, tmp_path, "data=tokens"), logged, {"loss": "loss", "grad_norm": "grad_norm"})


def test_dpo(tmp_path):
    rows = [
        {"prompt": turn("user", ask), "chosen": turn("assistant", good), "rejected": turn("assistant", bad)}
        for ask, good, bad in TALKS
    ]
    names = {"loss": "loss", "grad_norm": "grad_norm", "margin": "rewards/margins"}
    assert_same(ours(rows, tmp_path, "objective=dpo"), theirs(trl.DPOTrainer, trl.DPOConfig, rows, tmp_path), names)
