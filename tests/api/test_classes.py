"""The numbers that a script's classifier gives to the labels of the config's data."""

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSequenceClassification

import launcher
from launcher.api.classes import name_classes, with_own_classes
from launcher.api.model import _config_for, _with_task
from launcher.cli.main import main
from launcher.config import compose
from launcher.data import open_dataset
from launcher.errors import RequestError
from tests.api.scripts import launch, results
from tests.data.processors import drawn, save_bert, save_idefics3

MOODS = {0: "sad", 1: "happy"}
NAMED = "model.config.id2label={0:sad,1:happy}"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    save_bert(folder := tmp_path_factory.mktemp("bert"))
    return str(folder)


@pytest.fixture
def words(tmp_path):
    (tmp_path / "moods.csv").write_text("text,label\nthe owl,happy\na bee,sad\n")
    return f"data.path={tmp_path}/moods.csv data.cache_dir={tmp_path}/cache data.shuffle=false data.seq_len=8".split()


def configured(words, model):
    request, made = compose(words), None if isinstance(model, str) else model
    config = with_own_classes(_config_for(request, model), request.model.config, made)
    config = _with_task(config, made, has_example=False)
    name_classes(made, config)
    return config


def labels_of(config):
    return [row["labels"].item() for row in drawn(open_dataset(config, 100))]


@pytest.mark.parametrize(
    ("own", "more", "names", "labels"),
    [
        ({"id2label": MOODS}, [], MOODS, [1, 0]),
        ({}, [], {0: "happy", 1: "sad"}, [0, 1]),
        ({}, [NAMED], MOODS, [1, 0]),
        ({"id2label": {0: "negative", 1: "positive"}}, [NAMED], MOODS, [1, 0]),
    ],
)
def test_the_model_and_the_data_agree_on_the_classes(bert, words, own, more, names, labels):
    made = AutoModelForSequenceClassification.from_pretrained(bert, **own)
    assert labels_of(configured([*words, *more], made)) == labels
    assert made.config.id2label == names


def test_a_model_named_by_its_path_has_the_requests_classes(bert, words):
    words.append("model.task=sequence_classification")
    assert labels_of(configured([*words, NAMED], bert)) == [1, 0]
    assert configured([*words, "model.config.num_labels=1"], bert).model.config == {"num_labels": 1}


@pytest.mark.parametrize(
    ("own", "more", "message"),
    [
        ({"num_labels": 3}, [], "is 3, and the data has 2 classes.*a script's model with num_labels=2"),
        ({"num_labels": 3}, [NAMED], "id2label: it is for 2 classes, and the script's model has 3"),
        ({"id2label": {0: "no", 1: "yes"}}, [], "its label 'happy' is not among the model's 2 classes: no, yes"),
    ],
)
def test_classes_that_do_not_fit_the_model_are_refused(bert, words, own, more, message):
    with pytest.raises(RequestError, match=f"(?s){message}"):
        labels_of(configured([*words, *more], AutoModelForSequenceClassification.from_pretrained(bert, **own)))


def test_a_scripts_model_that_can_see_does_not_lose_images(tmp_path):
    save_idefics3(tmp_path / "model")
    (tmp_path / "rows.csv").write_text("image,text\na.png,An owl\n")
    words = [f"data.path={tmp_path}/rows.csv", f"data.cache_dir={tmp_path}/cache"]
    config = configured(words, AutoModelForImageTextToText.from_pretrained(tmp_path / "model"))
    with pytest.raises(RequestError, match="line 2: it has an image in 'image'"):
        open_dataset(config, 320)


def first_labels():
    with launcher.connect() as run:
        path = run.config.script_args["path"]
        model = run.parallelize(AutoModelForSequenceClassification.from_pretrained(path, id2label=MOODS))
        for _ in model.steps():
            model.train_step(batch := model.next_batch())
        return batch["labels"].tolist()


@pytest.mark.slow
def test_a_script_trains_and_exports_its_own_classes(bert, words, tmp_path):
    more = [f"script_args.path={bert}", "train.steps=1", "train.global_batch=2"]
    assert launch(tmp_path, first_labels, *words, *more) == 0
    assert results(tmp_path) == [[1, 0]]
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 0
    assert AutoConfig.from_pretrained(tmp_path / "export").id2label == MOODS


def test_a_model_that_a_script_names_keeps_the_settings_that_were_given_for_it():
    assert _config_for(compose(["model.revision=v2"]), "org/a").model.revision == "v2"
    request = compose(["model=hf", "model.path=org/a", "model.revision=v2", "model.config.num_hidden_layers=4"])
    same, other = (_config_for(request, name).model for name in ("org/a", "org/b"))
    assert (same.revision, same.config) == ("v2", {"num_hidden_layers": 4})
    assert (other.revision, other.config) == (None, {})
