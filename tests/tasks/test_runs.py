"""Whole launches of other tasks: new heads, validation, resuming, exporting, `verify` and scripts."""

import peft
import pytest
import torch
from safetensors.torch import load_file

import launcher
from launcher.checkpoint import open_checkpoint
from launcher.cli.main import main
from tests.api import scripts
from tests.jobs.runs import metrics
from tests.parity.harness import CLIP, LR, MOMENTUM, assert_close, expand, slow
from tests.tasks import own, tiny
from tests.tasks.harness import BATCH, STEPS, folder_of, reference, words_for

OWN = "model._target_=tests.tasks.own.Ranker data._target_=tests.tasks.own.rows cluster.device=cpu train.micro_batch=2"


def saved_weights(run):
    return {name: torch.tensor(tensor.read().view("float32")) for name, tensor in open_checkpoint(run).weights.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3_5", "qwen3_vl", "gemma3", "llava", "smolvlm", "modernbert", "vit", "t5", "whisper"]
)
def test_a_run_resumes_on_another_layout_and_its_export_loads(name, tmp_path):
    run = f"run.dir={tmp_path / 'run'}"
    assert main([*words_for(name, "mp=2 train.steps=1"), run]) == 0
    assert main([*words_for(name, "pp=2"), run]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 0
    exported = tiny.auto_class(name).from_pretrained(tmp_path / "export")
    assert_close(dict(exported.named_parameters()), reference(name)[-1].weights, "the exported value")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("t5", "ForSeq2SeqLM"),
        slow("bert", "ForSequenceClassification"),
        slow("bert_tokens", "ForTokenClassification"),
        *(slow(name, "") for name in ("bert_masked", "vit", "whisper", "llava")),
    ],
)
def test_peft_loads_exported_adapters_with_the_class_of_their_task(name, loader, tmp_path):
    assert main([*words_for(name, "model.lora.r=2"), f"run.dir={tmp_path / 'run'}"]) == 0
    for kind in ("hf", "peft"):
        assert main(["export", str(tmp_path / "run"), str(tmp_path / kind), "--format", kind]) == 0
    adapted = getattr(peft, f"AutoPeftModel{loader}").from_pretrained(tmp_path / "peft")
    merged, batch = tiny.auto_class(name).from_pretrained(tmp_path / "hf"), tiny.as_batch(name, tiny.rows(name)[0])
    expected = merged(**batch).logits
    # peft grows the tiny T5's vocabulary to the size of T5's tokenizer.
    torch.testing.assert_close(adapted(**batch).logits[..., : expected.shape[-1]], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "more"), [("bert_masked", "model.task=sequence_classification"), slow("bert", "")])
def test_a_new_head_starts_alike_on_every_layout_and_accuracy_is_that_of_the_whole_validation_set(name, more, tmp_path):
    more += " data.args.name=bert model.config.num_labels=5 data.validation_fraction=0.3 eval.at_start=false"
    for layout in ("dp=2", "pp=2"):
        assert main([*words_for(name, f"{more} {layout}"), f"run.dir={tmp_path / layout}"]) == 0
    assert_close(saved_weights(tmp_path / "pp=2"), saved_weights(tmp_path / "dp=2"), "the value")

    assert main(["export", str(tmp_path / "dp=2"), str(tmp_path / "export")]) == 0
    model = tiny.auto_class("bert").from_pretrained(tmp_path / "export")
    assert (model.config.num_labels, model.config.architectures) == (5, ["BertForSequenceClassification"])
    validation = launcher.data.open_validation(launcher.config.compose(words_for(name, more)), tiny.VOCAB)
    held_out = [tiny.rows("bert")[int(row.where.rpartition("[")[2][:-1])] for (row,) in validation.take(0, 5).inputs]
    outputs = [model(**tiny.as_batch("bert", row)) for row in held_out]
    right = [output.logits.argmax() == row["labels"] for output, row in zip(outputs, held_out, strict=True)]
    for layout in ("dp=2", "pp=2"):
        last = metrics(tmp_path / layout)[-1]
        assert last["val_accuracy"] == pytest.approx(sum(right).item() / 5)
        assert last["val_loss"] == pytest.approx(sum(output.loss.item() for output in outputs) / 5, rel=1e-4)


@pytest.mark.slow
def test_a_module_with_named_tensors_is_validated_and_exported(tmp_path):
    words = expand(f"{OWN} pp=2 train.global_batch=8 train.steps=2 data.validation_fraction=0.99 data.args.count=101")
    assert main([*words, f"run.dir={tmp_path / 'run'}"]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 0
    model = own.Ranker()
    model.load_state_dict(load_file(tmp_path / "export" / "model.safetensors"))
    losses = []
    for row in own.rows(101):
        inputs = {name: torch.as_tensor(value)[None] for name, value in row.items()}
        labels, inputs["features"] = inputs.pop("labels"), inputs["features"].float()
        losses.append(torch.nn.functional.cross_entropy(model(**inputs)["logits"], labels).item())
    # All rows but one are held out.
    missing = sum(losses) - 100 * metrics(tmp_path / "run")[-1]["val_loss"]
    assert min(abs(loss - missing) for loss in losses) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_vl", "mp=2 pp=2 train.precision=bf16"),
        ("gemma3", "sep=2 data.pack=true data.seq_len=40"),
        ("smolvlm", "pp=2 model.lora.r=2"),
        ("bert_masked", "mp=2 train.precision=bf16"),
        ("bert_several_labels", "dp=2 model.lora.r=2"),
        ("vit", "sharding=2 model.config.num_labels=7"),
        ("whisper", "pp=2 train.precision=bf16"),
        (None, "mp=2 pp=2"),
    ],
)
def test_verify_passes(name, layout):
    assert main(["verify", *(words_for(name, layout) if name else expand(f"{OWN} {layout}"))]) == 0


def own_loop():
    with launcher.connect() as run:
        name, path = run.config.script_args["name"], run.config.script_args["path"]
        rows, has_images = tiny.rows(name), name == "llava"
        model = run.parallelize(tiny.auto_class(name).from_pretrained(path), example=rows[0] if has_images else None)
        losses = []
        for step in model.steps():
            batch = rows[(step - 1) * BATCH : step * BATCH]
            if not has_images:
                columns = {key: [torch.as_tensor(row[key]) for row in batch] for key in ("input_ids", "token_type_ids")}
                columns["attention_mask"] = list(map(torch.ones_like, columns["input_ids"]))
                padded = {key: torch.nn.utils.rnn.pad_sequence(column, True) for key, column in columns.items()}
                batch = padded | {"labels": torch.tensor([row["labels"] for row in batch])}
            losses.append(model.train_step(run.my_slice(batch))["loss"])
        return losses


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("llava", "pp=2"), ("bert", "sharding=2")])
def test_a_script_trains_a_model_that_it_has_made(name, layout, tmp_path):
    words = f"script_args.name={name} script_args.path={folder_of(name)} train.global_batch={BATCH} train.micro_batch=2"
    words += f" train.steps={STEPS} optim=sgd optim.lr={LR} optim.momentum={MOMENTUM} train.clip_norm={CLIP} {layout}"
    assert scripts.launch(tmp_path, own_loop, *expand(words)) == 0
    assert scripts.results(tmp_path)[0] == pytest.approx([step.loss for step in reference(name)], rel=1e-4)
