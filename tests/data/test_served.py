"""From files through `launch data`, a run and its export, to transformers' own way of serving it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from launcher.cli.main import main
from tests.data.chats import assistant, user
from tests.data.processors import encoded, image, picture, text
from tests.jobs.runs import metrics

CHATS = [
    [user([image("set/owl/0.png"), text("Who?")]), assistant([text("Owl.")])],
    [user([text("Hi")]), assistant([text("Yes?")])],
]


@pytest.fixture
def overrides(work, processor_of):
    for number, name in enumerate(["owl", "bee", "owl", "bee"]):
        work.write(f"set/{name}/{number}.png", encoded(picture(24, 32, number)))
    work.write("chats.jsonl", [{"messages": turns} for turns in CHATS])
    work.write("texts.csv", "text,label\nthe owl,no\nbees make honey,yes\n")
    work.write("words.jsonl", [{"tokens": ["Ayr", "hunts"], "ner_tags": ["LOC", "O"]}])

    def of(family, path, *more):
        return ["model=hf", f"model.path={processor_of(family)}", f"data.path={path}", "data.shuffle=false", *more]

    return of


def trained(*overrides):
    assert main([*overrides, "run.dir=run", "cluster.device=cpu", "train.steps=2", "train.global_batch=2"]) == 0
    assert main(["export", "run", "out"]) == 0
    return metrics(Path("run"))


@pytest.mark.parametrize(
    ("request_", "shown", "learnt"),
    [
        (("bert", "texts.csv", "model.task=sequence_classification"), "[CLS] the owl [SEP]", ["no"]),
        (("bert", "words.jsonl", "model.task=token_classification"), "[CLS] ayr hunts [SEP]", ["ayr: LOC", "hunt: O"]),
        (("bert", "texts.csv", "data.mask_probability=1"), None, ["the owl"]),
        (("vit", "set"), "", ["bee"]),
    ],
)
def test_launch_data_shows_what_is_learnt(overrides, capsys, request_, shown, learnt):
    request = overrides(*request_)
    capsys.readouterr()  # Saving the tiny model prints.
    assert main(["data", "--json", *request]) == 0
    first = json.loads(capsys.readouterr().out)["samples"][0]
    assert first["learnt"] == learnt and shown in (None, first["text"])
    assert first["inputs"][0]["row"].startswith(request_[1])


def test_launch_data_shows_a_chats_images(overrides, capsys):
    assert (
        main(["data", *overrides("idefics3", "chats.jsonl", "data=chat", "data.processor.do_image_splitting=false")])
        == 0
    )
    shown = capsys.readouterr().out
    assert "<global-img><image>(x4)<fake_token_around_image>Who?<end_of_utterance>\nAssistant:[[ Owl." in shown
    assert "pixel_values [1, 1, 3, 16, 16]" in shown and "chats.jsonl: 2 rows, 1 image, 2 samples an epoch" in shown


def test_a_missing_image_ends_the_launch_with_its_row(overrides, work, capsys):
    (work.folder / "set/owl/0.png").unlink()
    assert main([*overrides("idefics3", "chats.jsonl", "data=chat"), "run.dir=run", "cluster.device=cpu"]) == 2
    assert "chats.jsonl, line 1: there is no file" in capsys.readouterr().err
    assert not (work.folder / "run").exists()


def test_one_row_beyond_the_models_positions_ends_the_launch(overrides, work, capsys):
    rows = [{"text": "owl " * (600 if number == 101 else 3), "label": number % 2} for number in range(1000)]
    request = overrides("bert", work.write("long.jsonl", rows), "model.task=sequence_classification")
    assert main([*request, "data.seq_len=1024", "run.dir=run", "cluster.device=cpu"]) == 2
    assert "long.jsonl, line 102: " in capsys.readouterr().err


def test_an_export_has_the_processor_as_it_was_set(overrides, processor_of):
    """The loss of the first step is the starting model's own, on what the exported processor makes of the rows."""
    steps = trained(*overrides("idefics3", "chats.jsonl", "data=chat", "data.processor.do_image_splitting=false"))
    processor = transformers.AutoProcessor.from_pretrained("out")
    model = transformers.AutoModelForImageTextToText.from_pretrained(processor_of("idefics3"))
    sums = []
    for turns in CHATS:
        inputs = processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
        # A space, four characters and the stop, before the last line end.
        labels = torch.full_like(inputs["input_ids"], -100)
        labels[:, -7:-1] = inputs["input_ids"][:, -7:-1]
        sums.append(model(**inputs, labels=labels).loss.item())
    assert processor.image_processor.do_image_splitting is False
    assert steps[0]["loss"] == pytest.approx(np.mean(sums), rel=1e-5)
    stops = transformers.GenerationConfig.from_pretrained("out").eos_token_id
    assert stops[0] == processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")


@pytest.mark.slow
def test_a_classifiers_export_names_the_folders_classes(overrides, capsys):
    steps = trained(*overrides("vit", "set", "data.validation_fraction=0.5", "data.augment=[crop]", "parallel.dp=2"))
    assert "val_accuracy" in steps[-1] and "tokenizer" not in capsys.readouterr().err
    answers = transformers.pipeline("image-classification", "out", device="cpu")("set/owl/0.png")
    assert {answer["label"] for answer in answers} == {"bee", "owl"}


@pytest.mark.slow
def test_classes_survive_a_resume_on_another_layout(overrides, work):
    """Among them are names that YAML would read as other things than text."""
    work.write("texts.csv", "text,label\nthe owl,no\nbees make honey,null\na bee,1:30\nayr,true\n")
    request = [*overrides("bert", "texts.csv", "model.task=sequence_classification"), "cluster.device=cpu"]
    request += ["train.global_batch=2", "lr_schedule=constant"]
    assert main([*request, "run.dir=whole", "train.steps=4"]) == 0
    assert main([*request, "run.dir=run", "train.steps=2", "parallel.dp=2"]) == 0
    assert main(["--config-path", str(work.folder / "run"), "train.steps=4", "parallel.dp=1"]) == 0
    assert [step["loss"] for step in metrics(Path("run"))] == pytest.approx(
        [step["loss"] for step in metrics(Path("whole"))], rel=1e-4
    )
    assert main(["export", "run", "out"]) == 0
    assert list(transformers.AutoConfig.from_pretrained("out").id2label.values()) == ["1:30", "no", "null", "true"]
    assert main(["verify", *request, "parallel.mp=2"]) == 0
    assert main(["plan", *request]) == 0
