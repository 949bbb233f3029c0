"""The rows of classifiers, masked language models, encoder-decoders and speech models, against their processors."""

import io
import json
import shutil
import threading
from functools import partial

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer
from transformers.image_utils import load_image

from launcher.data.processed import classifiers
from launcher.errors import RequestError
from tests.data.processors import drawn, encoded, notes, picture, recording

ENGLISH = {"language": "en", "task": "transcribe"}


def epoch(rows, number=0):
    return [{name: values.tolist() for name, values in row.items()} for row in drawn(rows, number)]


def classes(rows):
    return rows.sources[0].encoder.names, [item["labels"] for item in epoch(rows)]


def naming(*names):
    return {"id2label": dict(enumerate(names))}


@pytest.fixture
def labelled(work, processed, processor_of):
    def run(labels, own=(), **settings):
        """`own` are the classes of a head that the model comes with."""
        if not isinstance(labels, str):
            labels = work.write("rows.jsonl", [{"text": "the owl", "label": label} for label in labels])
        saved = {"architectures": ["BertForSequenceClassification"], **naming(*own)} if own else {}
        folder = shutil.copytree(processor_of("bert"), work.folder / "model", dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | saved))
        return processed("sequence_classification", folder, labels, **settings)

    return run


def test_texts_and_pairs_are_tokenised_and_truncated_as_the_tokenizer_does(work, processed, processor_of):
    tokenizer, long = AutoTokenizer.from_pretrained(processor_of("bert")), "the owl hunts at night"
    path = work.write("t.csv", f"id,Premise,hypothesis,label\n1,the bee,,yes\n2,{long},a bee,no\n")
    rows = processed("sequence_classification", "bert", path, seq_len=8)
    cut = tokenizer(long, "a bee", truncation=True, max_length=8)
    assert epoch(rows) == [dict(tokenizer("the bee"), labels=1), dict(cut, labels=0)]
    assert notes(rows) == [
        "the column 'id' is not used (2 rows, first at t.csv, line 2)",
        "rows longer than data.seq_len=8 are truncated (1 row, first at t.csv, line 3)",
    ]
    assert len(processed("sequence_classification", "bert", path, seq_len=8, long_rows="drop")) == 1


@pytest.mark.parametrize(
    ("labels", "own", "names", "numbers"),
    [
        (["owl", "bee", " owl"], [], ["bee", "owl"], [1, 0, 1]),
        (["c10", "c9"], [], ["c9", "c10"], [1, 0]),
        ([2, "0", 1.0], [], ["0", "1", "2"], [2, 0, 1]),
        (["caf\u00e9", "cafe\u0301", "bar"], [], ["bar", "caf\u00e9"], [1, 1, 0]),
        ([-1, 1], [], ["-1", "1"], [0, 1]),
        ([True, "FALSE"], [], ["false", "true"], [1, 0]),
        (["good", "bad"], ["GOOD", "BAD"], ["GOOD", "BAD"], [0, 1]),
        ([1, 0], ["GOOD", "BAD"], ["GOOD", "BAD"], [1, 0]),
        ([1, 3], ["1", "2", "3"], ["1", "2", "3"], [0, 2]),
        (["good", "dull"], ["GOOD", "BAD"], ["dull", "good"], [1, 0]),
    ],
)
def test_the_classes_are_the_models_if_they_fit_and_else_the_datas(labelled, labels, own, names, numbers):
    assert classes(labelled(labels, own=own)) == (names, numbers)


def test_classes_keep_the_names_and_numbers_of_a_parquet_file(labelled):
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["owl", "bee"], "label": [0, 2]})
    rows.cast_column("label", datasets.ClassLabel(names=["z", "y", "x"])).to_parquet("rows.parquet")
    found = labelled("rows.parquet")
    assert classes(found) == (["z", "y", "x"], [0, 2])
    assert notes(found) == [
        "1 of the model's 3 classes have no row: y; 'model.config.id2label={0:A,1:B}' names the classes"
    ]
    # A head with the same classes in another order keeps its own numbers.
    assert classes(labelled("rows.parquet", own=["x", "z"]))[1] == [1, 0]


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ([0, None], {}, "line 2: its label is empty"),
        ([0, 0.5], {}, "line 2: its label is 0.5, which is no class"),
        ([0, [0, 1]], {}, r"line 2: its label is \[0, 1\], not one class"),
        ([0, 1, "n/a"], {}, r"numbers and names, such as 0 \(rows.jsonl, line 1\) and 'n/a' \(rows.jsonl, line 3\)"),
        (["a", "a"], {}, "all rows have the label 'a'"),
        (["a", "c"], {"model": naming("a", "b")}, "line 2: its label 'c' is not among the model's 2 classes: a, b"),
        ([0, 2], {"model": naming("a", "b")}, "line 2: its label 2 is not among"),
        ([0, 1], {"columns": {"label": "stars"}}, r"line 1: no column 'stars'.*\n.*data.columns.label=NAME"),
        (["a", "b"], {"model": {"num_labels": 3}}, "num_labels: is 3, and the data has 2 classes: a, b"),
        ([0.5, "a"], {"model": {"num_labels": 1}}, "line 2: its label is 'a', and a model with one output"),
        ([0, 1], {"kind": "chat"}, "does not read data=chat"),
    ],
)
def test_a_bad_label_is_refused(labelled, labels, settings, message):
    with pytest.raises(RequestError, match=message):
        labelled(labels, **settings)


def test_a_missing_label_is_not_taken_from_another_column(labelled, work):
    table = "text,label,category\nthe owl,good,birds\na bee,bad,bugs\n"
    assert classes(labelled(work.write("t.csv", table))) == (["bad", "good"], [1, 0])
    for model in ({}, naming("bad", "good", "food")):
        with pytest.raises(RequestError, match="line 4: its label is empty"):
            labelled(work.write("t.csv", table + "honey,,food\n"), model=model)
    rows = [{"text": "the owl", "label": "good", "category": "birds"}, {"text": "honey", "category": "food"}]
    for order in (rows, rows[::-1]):
        with pytest.raises(RequestError, match="line 2: 'category' would be the label of only those rows that lack"):
            labelled(work.write("t.jsonl", order))
    assert classes(labelled("t.jsonl", columns={"label": "category"})) == (["birds", "food"], [1, 0])


def test_classes_that_may_be_misspelt_are_named(labelled):
    found = notes(labelled(["good", "bad", "Good", "good."]))
    assert found == ["classes that are spelt almost alike are kept apart: Good, good, good."]


def test_a_model_with_one_output_learns_a_score(labelled):
    assert classes(labelled([0.5, "-2", 3], model={"num_labels": 1}))[1] == [0.5, -2, 3]


def test_keys_of_other_tasks_are_named_as_unused(labelled, work):
    found = notes(labelled([0, 1], augment=["flip"], learn="all")) + notes(work.open(mask_probability=0.5))
    assert [note.partition(" is not used")[0] for note in found] == [
        "data.augment",
        "data.learn",
        "data.mask_probability",
    ]


def test_validation_rows_that_are_trained_on_are_counted(labelled, work):
    path = work.write("v.jsonl", [{"text": "a bee", "label": 0}, {"text": "the owl", "label": 1}])
    held_out = labelled([0, 1], validation_path=path, held_out=True)
    assert notes(held_out) == ["1 of 2 validation rows also in the training data; the first is v.jsonl, line 2"]


def test_each_words_first_token_has_its_label(work, processed, processor_of):
    words, tags = ["Ayr", "hunts", "night.", "zebra"], ["B-LOC", "O", "B-TIME", "O"]
    rows = processed("token_classification", "bert", work.write("t.jsonl", [{"tokens": words, "ner_tags": tags}]))
    theirs = AutoTokenizer.from_pretrained(processor_of("bert"))(words, is_split_into_words=True)
    assert theirs.word_ids() == [None, 0, 1, 1, 2, 2, 3, None]
    assert epoch(rows) == [dict(theirs, labels=[-100, 0, 2, -100, 1, -100, 2, -100])]
    with pytest.raises(RequestError, match="line 1: it has 4 words and 3 labels"):
        processed("token_classification", "bert", work.write("t.jsonl", [{"tokens": words, "tags": tags[:3]}]))


def test_masks_follow_berts_shares_and_depend_on_the_seed_and_the_sample_alone(work, processed, processor_of):
    tokenizer, text = AutoTokenizer.from_pretrained(processor_of("bert")), "the owl hunts at night . " * 4000
    load = partial(processed, "masked_lm", "bert", work.write("t.txt", text), seq_len=102)
    rows = load()
    items = epoch(rows)
    input_ids, labels = (np.array([item[name] for item in items]) for name in ("input_ids", "labels"))
    restored = np.where(labels == -100, input_ids, labels)
    assert restored[:, 1:-1].ravel().tolist() == tokenizer(text, add_special_tokens=False)["input_ids"]
    assert (input_ids[:, [0, -1]] == [tokenizer.cls_token_id, tokenizer.sep_token_id]).all()
    assert ((labels != -100).sum(axis=1) == 15).all()
    shown = input_ids[labels != -100]
    assert (shown == tokenizer.mask_token_id).mean() == pytest.approx(0.8, abs=0.03)
    assert (shown == labels[labels != -100]).mean() == pytest.approx(0.1, abs=0.03)

    assert rows.take(7, 1).labels[0].tolist() == items[7]["labels"]
    assert epoch(rows, 1) != items != epoch(load(seed=1))
    for held_out in ({"validation_path": "t.txt"}, {"validation_fraction": 0.1}):
        assert epoch(load(held_out=True, **held_out)) == epoch(load(held_out=True, seed=1, **held_out))
    assert load(mask_probability=0.3).fingerprint != rows.fingerprint


def test_a_source_and_its_target(work, processed, processor_of):
    tokenizer = AutoTokenizer.from_pretrained(processor_of("t5"))
    path = work.write("t.jsonl", [{"de": "Eule", "en": "owl"}, {"de": "Biene", "en": "a honey bee"}])
    rows = processed("seq2seq_lm", "t5", path, seq_len=8, columns={"source": "de", "target": "en"})
    pairs = [("Eule", "owl"), ("Biene", "a honey bee")]
    assert epoch(rows) == [dict(tokenizer(de, text_target=en, truncation=True, max_length=8)) for de, en in pairs]
    assert epoch(rows)[1]["labels"][-1] == tokenizer.eos_token_id


@pytest.fixture
def pictures(work, processed):
    for seed, name in enumerate(["train/10/a.png", "train/9/b.JPG", "train/9/more/c.png", "val/9/d.png"]):
        work.write(f"set/{name}", encoded(picture(24 + seed, 20, seed), "JPEG" if name.endswith("JPG") else "PNG"))
    return partial(processed, "image_classification", "vit")


def test_a_folder_of_images_by_class(pictures, work, processor_of):
    work.write("set/train/9/Thumbs.db", "x")
    work.write("set/train/loose.png", encoded(picture()))
    rows, processor = pictures("set"), AutoImageProcessor.from_pretrained(processor_of("vit"))
    assert classes(rows) == (["9", "10"], [1, 0, 0])
    for item, name in zip(epoch(rows), ["10/a.png", "9/b.JPG", "9/more/c.png"], strict=True):
        assert item["pixel_values"] == processor(load_image(f"set/train/{name}"))["pixel_values"][0].tolist()
    assert notes(rows) == [
        "1 file not read (not of the split 'train'): val/9/d.png",
        "1 file not read (not named as an image): train/9/Thumbs.db",
        "1 file not read (in no class's folder): train/loose.png",
    ]
    held_out = pictures("set", validation_path="set", held_out=True, model=naming("10", "9"))
    with pytest.raises(RequestError, match="has no split 'validation' apart from the training files"):
        pictures("set/train", validation_path="set/train", held_out=True)
    assert classes(held_out)[1] == [1]
    with pytest.raises(RequestError, match="no folder of the split 'test', only train, val"):
        pictures("set", split="test")


@pytest.mark.parametrize(
    ("names", "fix"),
    [
        (["train/cat.0.png", "test/dog.1.png"], "move the images to train/CLASS/IMAGE"),
        (["train_images/cat/a.png", "test_images/dog/a.png"], "set data.path to the folder of one split"),
        (["TrainSet/a.png", "val2017/a.png", "testset/a.png"], "move the images"),
    ],
)
def test_folders_of_splits_are_not_taken_for_classes(pictures, work, names, fix):
    for name in names:
        work.write(f"other/{name}", encoded(picture()))
    with pytest.raises(RequestError, match=f"named as splits, and would be the classes.*\n.*{fix}"):
        pictures("other")


@pytest.mark.parametrize("names", [["bus", "train"], ["train/freight_train", "train/night_train"]])
def test_a_class_may_be_named_like_a_split(pictures, work, names):
    for name in names:
        work.write(f"other/{name}/a.png", encoded(picture()))
    assert classes(pictures("other")) == ([name.rpartition("/")[2] for name in names], [0, 1])


def test_images_listed_in_a_table_or_held_in_one(pictures, work):
    import datasets

    expected = epoch(pictures("set"))
    names, labels = ["10/a.png", "9/b.JPG", "9/more/c.png"], ["b", "a", "a"]
    work.write("set/train/metadata.jsonl", [{"file_name": n, "label": c} for n, c in zip(names, labels, strict=True)])
    assert epoch(pictures("set/train")) == expected and notes(pictures("set/train")) == []
    images = [{"bytes": (work.folder / "set/train" / name).read_bytes(), "path": name} for name in names]
    table = datasets.Dataset.from_dict({"image": images, "label": labels}).cast_column("image", datasets.Image())
    table.to_parquet("rows.parquet")
    assert epoch(pictures("rows.parquet")) == expected


def test_images_of_any_mode_are_upright_and_in_rgb_as_when_they_are_served(pictures, work, processor_of):
    turned = Image.Exif()
    turned[0x0112] = 6
    clear = picture().convert("RGBA")
    clear.putalpha(7)
    files = [encoded(picture(20, 30), "JPEG", exif=turned), encoded(picture().convert("CMYK"), "JPEG"), encoded(clear)]
    files += [encoded(picture().convert(mode)) for mode in ("L", "P", "1", "RGBA")]
    names = [work.write(f"modes/{number}/a.png", data) for number, data in enumerate(files)]
    rows, processor = pictures("modes"), AutoImageProcessor.from_pretrained(processor_of("vit"))
    for item, name in zip(epoch(rows), names, strict=True):
        assert item["pixel_values"] == processor(load_image(name))["pixel_values"][0].tolist()
    (note,) = notes(rows)
    assert note.startswith("an image's transparency is left out (1 row, first at modes/2/a.png)")


def test_augmentation_depends_on_the_seed_and_the_sample_alone(pictures, processor_of):
    plain, rows = epoch(pictures("set")), pictures("set", augment=["crop", "flip"])
    first = epoch(rows)
    assert first == epoch(pictures("set", augment=["crop", "flip"], workers=1))
    assert plain != first != epoch(rows, 1) and first != epoch(pictures("set", augment=["crop", "flip"], seed=1))
    assert epoch(pictures("set", augment=["crop"], validation_path="set/train", held_out=True)) == plain
    assert epoch(pictures("set", augment=["crop"], validation_fraction=0.3, held_out=True))[0] in plain
    flipping, processor = pictures("set", augment=["flip"]), AutoImageProcessor.from_pretrained(processor_of("vit"))
    mirrored = processor(ImageOps.mirror(load_image("set/train/10/a.png")))["pixel_values"][0].tolist()
    seen = {json.dumps(epoch(flipping, number)[0]["pixel_values"]) for number in range(12)}
    assert seen == {json.dumps(mirrored), json.dumps(plain[0]["pixel_values"])}


def test_a_steps_images_are_decoded_side_by_side(pictures, monkeypatch):
    rows, all_there, decode = pictures("set", workers=3), threading.Barrier(3, timeout=60), classifiers.decode_image
    monkeypatch.setattr(classifiers, "decode_image", lambda *given: (all_there.wait(), decode(*given))[1])
    assert len(epoch(rows)) == 3


@pytest.fixture
def speech(work, processed):
    def run(*files, processor=ENGLISH, **data):
        rows = [{"audio": work.write(f"{number}.wav", file), "text": "hi"} for number, file in enumerate(files)]
        return processed("speech_seq2seq", "whisper", work.write("s.jsonl", rows), processor=processor, **data)

    return run


def test_a_recording_and_its_transcript(speech, processor_of):
    processor = AutoProcessor.from_pretrained(processor_of("whisper"), **ENGLISH)
    others = [recording(0.5, 44100, channels=2), recording(0.5, 8000, format_="FLAC"), recording(0.5, hertz=2000)]
    first, *same, other = epoch(speech(recording(0.5), *others))
    samples, rate = soundfile.read(io.BytesIO(recording(0.5)), dtype="float32")
    assert first["input_features"] == processor(samples, sampling_rate=rate)["input_features"][0].tolist()
    assert processor.decode(first["labels"]) == "<|en|><|transcribe|><|notimestamps|>hi<|endoftext|>"
    middle = [np.array(item["input_features"])[:, 10:40] for item in (first, *same, other)]
    assert [np.abs(each - middle[0]).max() < 0.01 for each in middle] == [True, True, True, False]


def test_recordings_in_parquet_as_datasets_writes_them(speech, processed):
    import pyarrow
    import pyarrow.parquet

    features = {"audio": {"sampling_rate": 16000, "_type": "Audio"}, "text": {"dtype": "string", "_type": "Value"}}
    table = pyarrow.Table.from_pylist([{"audio": {"bytes": recording(0.5), "path": "x.wav"}, "text": "hi"}])
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, "s.parquet")
    assert epoch(processed("speech_seq2seq", "whisper", "s.parquet", processor=ENGLISH)) == epoch(
        speech(recording(0.5))
    )


def test_a_dropped_row_comes_back_once_its_file_fits(work, processed):
    work.write("clips/a.wav", recording(0.5))
    work.write("clips/b.wav", recording(2))
    work.write("clips/metadata.csv", "file_name,text\na.wav,a\nb.wav,b\n")
    load = partial(processed, "speech_seq2seq", "whisper", "clips", processor=ENGLISH, long_rows="drop")
    before = load()
    (note,) = notes(before)
    assert len(before) == 1 and note.startswith("rows with more than the 1 s that the model hears are left out")
    work.write("clips/b.wav", recording(0.4))
    after = load()
    assert (len(after), notes(after)) == (2, [])


def test_a_bad_recording_is_refused_before_launch(speech):
    with pytest.raises(RequestError) as caught:
        speech(recording(1), recording(1.01), recording(0.5)[:5000], b"no sound", recording(0))
    causes = {problem.key[-1]: problem.cause.partition(".wav ")[2] for problem in caught.value.problems}
    assert causes == {
        "2": "lasts 1.01 s, and the model hears only the first 1 s",
        "3": "is shorter than its header says",
        "4": "cannot be decoded: Format not recognised.",
        "5": "holds no samples, or some that are not finite",
    }
    assert len(speech(recording(1), recording(1.01), long_rows="drop")) == 1
    with pytest.raises(RequestError, match=r"knows several languages.*\n.*data.processor.language=en"):
        speech(recording(1), processor={})
