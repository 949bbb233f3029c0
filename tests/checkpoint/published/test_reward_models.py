"""A reward model from a language model's folder: trained, verified and exported."""

import json
import re
import shutil

import datasets
import peft
import pytest
import torch
import trl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from launcher.checkpoint import export_hf
from tests.checkpoint.helpers import launch
from tests.checkpoint.published.folders import config_in, rewrite, tensors_in
from tests.data.conftest import small_tokenizer as small_tokenizer
from tests.jobs.runs import metrics
from tests.parity.harness import expand, model_folder, slow

PAIRS = [
    {"prompt": "the quick", "chosen": " brown fox", "rejected": " dog"},
    {"prompt": "the lazy", "chosen": " dog", "rejected": " fox jumps over"},
    {"prompt": "over", "chosen": " the dog", "rejected": " a fox"},
    {"prompt": "a dog", "chosen": " jumps", "rejected": " is quick and brown"},
]


def request(folder, model, more=""):
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    return expand(
        f"{model} objective=reward data.path={folder}/pairs.jsonl data.seq_len=32 data.shuffle=false optim.lr=0.01 "
        f"train.global_batch=2 cluster.device=cpu cluster.timeout=120 {more}"
    )


def base_model(family, folder, small_tokenizer):
    """With a tokenizer that pads with EOS, as many do. Its rows would be scored one token early."""
    shutil.copytree(model_folder(family), folder)
    tensors = tensors_in(folder)
    rows = config_in(folder)["vocab_size"]
    grown = {name: torch.cat([one, -one]) if len(one) == rows else one for name, one in tensors.items()}
    rewrite(folder, grown, vocab_size=2 * rows, bos_token_id=0, eos_token_id=1, pad_token_id=1)
    AutoTokenizer.from_pretrained(small_tokenizer, pad_token="</s>").save_pretrained(folder)
    return f"model=hf model.path={folder}"


def loss_of(folder):
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return padded_loss(model, folder)


def padded_loss(model, folder):
    """Of all pairs in one padded batch, as a user of the export would score them."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [pair["prompt"] + pair[side] + (tokenizer.eos_token or "") for pair in PAIRS for side in list(pair)[1:]]
    scores = model(**tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)).logits[:, 0]
    return -torch.nn.functional.logsigmoid(scores[0::2] - scores[1::2]).mean().item()


@pytest.mark.parametrize(
    ("family", "more"),
    [("qwen3", "mp=2"), slow("gpt2", "model.lora.r=2"), slow("llama", "sharding=2"), slow("mixtral", ""), slow("", "")],
)
def test_the_export_scores_padded_rows_as_training_did(family, more, tmp_path, small_tokenizer, capsys):
    model = base_model(family, tmp_path / "base", small_tokenizer) if family else "model=tiny"
    more += f" train.steps=2 data.validation_path={tmp_path}/pairs.jsonl run.dir={tmp_path}/run"
    assert launch(*request(tmp_path, model, more)) == 0
    assert launch("export", tmp_path / "run", tmp_path / "out") == 0
    assert "its scores differ from the checkpoint's by" in capsys.readouterr().out
    assert config_in(tmp_path / "out")["architectures"][0].endswith("ForSequenceClassification")
    assert loss_of(tmp_path / "out") == pytest.approx(metrics(tmp_path / "run")[-1]["val_loss"], rel=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters_loaded_as_the_export_says_score_as_training_did(tmp_path, small_tokenizer, capsys):
    model = base_model("qwen3", tmp_path / "base", small_tokenizer)
    more = f"model.lora.r=2 train.steps=2 data.validation_path={tmp_path}/pairs.jsonl run.dir={tmp_path}/run"
    assert launch(*request(tmp_path, model, more)) == 0
    assert launch("export", tmp_path / "run", tmp_path / "out", "--format", "peft") == 0
    pad = int(re.search(r"pass pad_token_id=(\d+)", capsys.readouterr().err)[1])
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        tmp_path / "out", num_labels=1, pad_token_id=pad
    )
    trained = metrics(tmp_path / "run")[-1]["val_loss"]
    assert padded_loss(loaded, tmp_path / "out") == pytest.approx(trained, rel=1e-4)


@pytest.mark.slow
def test_an_export_with_other_scores_fails_its_check(tmp_path, monkeypatch, capsys):
    def with_another_norm(metadata, tokenizer, folder, warn):
        rewrite(folder, pad_token_id=255, rms_norm_eps=0.1)
        return []

    assert launch(*request(tmp_path, "model=tiny", f"train.steps=1 run.dir={tmp_path}/run")) == 0
    monkeypatch.setattr(export_hf, "save_padding", with_another_norm)
    assert launch("export", tmp_path / "run", tmp_path / "out") == 1
    assert "its scores differ from the checkpoint's by up to" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["mp=2 sequence_parallel=true", "pp=2 sharding=2 sharding_stage=3 model.lora.r=2"])
def test_a_new_head_starts_as_in_one_process(layout, tmp_path, small_tokenizer):
    assert launch("verify", *request(tmp_path, base_model("llama", tmp_path / "base", small_tokenizer), layout)) == 0


@pytest.mark.slow
def test_training_follows_the_reward_trainer_of_trl(tmp_path, small_tokenizer):
    model = base_model("qwen3", tmp_path / "base", small_tokenizer)
    assert launch(*request(tmp_path, model, f"train.steps=1 run.dir={tmp_path}/first")) == 0
    start = tmp_path / "start"
    assert launch("export", tmp_path / "first", start) == 0
    more = f"train.steps=2 optim=sgd dp=2 run.dir={tmp_path}/run"
    assert launch(*request(tmp_path, f"model=hf model.path={start}", more)) == 0

    settings = {"per_device_train_batch_size": 2, "max_steps": 2, "train_sampling_strategy": "sequential"}
    settings |= {"optim": "sgd", "learning_rate": 0.01, "lr_scheduler_type": "constant", "logging_steps": 1}
    settings |= {"bf16": False, "use_cpu": True, "save_strategy": "no", "report_to": []}
    rows = datasets.Dataset.from_list(PAIRS)
    trainer = trl.RewardTrainer(str(start), args=trl.RewardConfig(tmp_path / "trl", **settings), train_dataset=rows)
    trainer.train()
    for ours, theirs in zip(metrics(tmp_path / "run"), trainer.state.log_history[:2], strict=True):
        names = ("loss", "grad_norm", "margin")
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=1e-4)
