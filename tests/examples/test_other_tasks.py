"""The examples with images, labels, translations and speech, on the published weights."""

import csv
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import soxr
import torch
import transformers
from PIL import Image

from tests.examples.commands import EXAMPLES, commands_in
from tests.jobs.runs import metrics

SECONDS = 2400
STEPS, BATCH, RATE = 3, 2, 2e-5
pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * SECONDS)]


def run(program, *words):
    command = [Path(sys.executable).with_name(program), *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def typed(tmp_path, monkeypatch):
    """Copies an example to the current folder, and gives the commands in its first lines."""

    def commands(example):
        shutil.copytree((EXAMPLES / example).parent, tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        lines = (EXAMPLES / example).read_text().splitlines()
        return [shlex.split(line[1:]) for line in lines if line.startswith("#     ")]

    return commands


def as_typed(commands):
    """What the last command prints."""
    for program, *words in commands:
        printed = run(program, *words, *(["cluster.device=cpu"] if "--config-name" in words else []))
        assert words[0] != "export" or "Checked: from_pretrained loads it" in printed
    return printed


def test_smolvlm_learns_to_name_shapes_on_four_ranks_and_its_export_answers(typed):
    answers = dict(line.split(" -> ") for line in as_typed(typed("shapes/smolvlm.yaml")).splitlines() if " -> " in line)
    assert answers == {
        f"{shape}/{colour}_0.png": f"Shape: {shape}. Colour: {colour}.<end_of_utterance>"
        for shape in ("circle", "square", "triangle")
        for colour in ("red", "green", "blue")
    }


def test_distilbert_tells_reviews_apart(typed):
    as_typed(typed("reviews/distilbert.yaml"))
    answers = transformers.pipeline("text-classification", "classifier")(
        ["A lovely, clever film.", "A dull, bad film."]
    )
    assert [answer["label"] for answer in answers] == ["good", "bad"]


def test_vit_tells_shapes_apart(typed):
    as_typed(typed("shapes/vit.yaml"))
    files = sorted(Path("images/validation").glob("*/*.png"))
    answers = transformers.pipeline("image-classification", "classifier")(list(map(str, files)), top_k=1)
    right = [answer["label"] == file.parent.name for (answer,), file in zip(answers, files, strict=True)]
    assert metrics(Path("run"))[-1]["val_accuracy"] == pytest.approx(sum(right) / 9) and sum(right) >= 7


def test_t5_translates_without_being_told_to(typed):
    as_typed(typed("translation/t5.yaml"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("translator")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("translator")
    answer = model.generate(**tokenizer("Where is the harbour?", return_tensors="pt"))[0]
    assert tokenizer.decode(answer, skip_special_tokens=True) == "Wo ist der Hafen?"


def test_whisper_writes_down_beeps(typed):
    as_typed(typed("speech/whisper.yaml"))
    processor = transformers.AutoProcessor.from_pretrained("listener")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("listener")
    features = processor([heard("clips/low.flac"), heard("clips/high.flac")], sampling_rate=16000, return_tensors="pt")
    answers = processor.batch_decode(
        model.generate(**features, language="en", max_new_tokens=4), skip_special_tokens=True
    )
    assert [answer.split()[0] for answer in answers] == ["low", "high"]


def heard(file):
    return soxr.resample(*soundfile.read(file, dtype="float32"), 16000)


def table(file, **options):
    with Path(file).open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream, **options))


def reviews():
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    settings = {"id2label": {0: "bad", 1: "good"}, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **settings)
    rows = [dict(tokenizer(row["text"]), label=int(row["label"] == "good")) for row in table("reviews.csv")]
    return model, tokenizer, rows, transformers.DataCollatorWithPadding(tokenizer), ["data.validation_fraction=0"]


def shapes():
    name, classes = "google/vit-base-patch16-224", ["circle", "square", "triangle"]
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    settings = {"id2label": dict(enumerate(classes)), "ignore_mismatched_sizes": True}
    model = transformers.AutoModelForImageClassification.from_pretrained(name, **settings)
    rows = [
        {"pixel_values": processor(Image.open(file))["pixel_values"][0], "label": classes.index(file.parent.name)}
        for file in sorted(Path("images/validation").glob("*/*_0.png"))
    ]
    more = ["data.split=validation", "data.validation_path=null", "data.augment=[]"]
    return model, processor, rows, transformers.default_data_collator, more


def translations():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", dropout_rate=0.0)
    rows = [
        dict(tokenizer(row["english"], text_target=row["german"])) for row in table("sentences.tsv", delimiter="\t")
    ]
    return model, tokenizer, rows, transformers.DataCollatorForSeq2Seq(tokenizer, model), []


def beeps():
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny", language="en", task="transcribe")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")

    def collate(rows):
        """As in transformers' own example of training Whisper."""
        batch = processor(
            [heard(f"clips/{row['file_name']}") for row in rows], sampling_rate=16000, return_tensors="pt"
        )
        texts = processor.tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return dict(batch, labels=texts["input_ids"].masked_fill(texts["attention_mask"] == 0, -100)[:, 1:])

    return model, processor, table("clips/metadata.csv"), collate, []


@pytest.mark.parametrize(
    ("example", "prepare"),
    [
        ("reviews/distilbert.yaml", reviews),
        ("shapes/vit.yaml", shapes),
        ("translation/t5.yaml", translations),
        ("speech/whisper.yaml", beeps),
    ],
)
def test_the_examples_layout_takes_the_steps_of_the_transformers_trainer(typed, example, prepare):
    """Both start from one folder, so that they have the same new head, and no dropout."""
    for program, *words in typed(example):
        if program == "python":
            run(program, *words)
    transformers.set_seed(0)
    model, processor, rows, collate, more = prepare()
    model.save_pretrained("start")
    processor.save_pretrained("start")
    start = {name: weight.clone() for name, weight in model.state_dict().items()}

    recipe = [f"train.steps={STEPS}", f"train.global_batch={BATCH}", "train.micro_batch=1", "train.clip_norm=1"]
    recipe += [f"optim.lr={RATE}", "optim.betas=[0.9,0.999]", "optim.eps=1e-8", "optim.weight_decay=0"]
    recipe += ["lr_schedule=constant", "lr_schedule.warmup_steps=0", "data.shuffle=false", "cluster.device=cpu"]
    run("launch", *commands_in(example)[0], "model.path=start", *recipe, *more)
    run("launch", "export", "run", "ours", "--no-check")

    arguments = transformers.TrainingArguments(
        "theirs",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, collate, rows)
    trainer.train()

    for name in ("loss", "grad_norm"):
        ours, theirs = (
            [step[name] for step in steps[:STEPS]] for steps in (metrics(Path("run")), trainer.state.log_history)
        )
        print(name, ours, theirs)
        assert ours == pytest.approx(theirs, rel=1e-4)
    exported, expected = type(model).from_pretrained("ours").state_dict(), model.state_dict()
    moved, apart = (
        torch.stack([(other[name] - expected[name]).norm() for name in expected]).norm() for other in (start, exported)
    )
    print("apart / moved", apart / moved)
    # Adam moves a weight whose gradient is only rounding error, such as a key's bias, as far as any other.
    assert apart < 0.02 * moved
