"""Chats with images, against the processors' own `apply_chat_template`."""

import base64
import json
from functools import partial

import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor

from launcher.compat.transformers_processors import without_videos
from launcher.data.task import task_of
from launcher.errors import RequestError, RunError
from tests.data.chats import assistant, stretches, user
from tests.data.processors import drawn, encoded, image, notes, picture, text

ENDINGS = {"idefics3": "<end_of_utterance>", "gemma3": "<end_of_turn>", "llava": "</s>", "qwen3_vl": "<|im_end|>"}


def asking(*parts):
    return {"messages": [user([*parts, text("What?")]), assistant([text("A.")])]}


CHATS = [
    [user([image("a.png"), text("What?")]), assistant([text("A.")])],
    [user([text("Only words")]), assistant([text("B.")])],
    [user([text("This"), image("b.png"), text("or"), image("a.png")]), assistant([text("C.")])],
    [user([image("a.png")]), assistant([text("D.")]), user([image("b.png")]), assistant([text("E.")])],
    # The sizes of the first, so that the processor is not asked before launch.
    [user([text("And now\n"), image("c.png")]), assistant([text("F.")])],
]


@pytest.fixture
def chats(work, processed):
    for seed, (name, size) in enumerate({"a.png": (32, 32), "b.png": (48, 16), "c.png": (32, 32)}.items()):
        work.write(name, encoded(picture(*size, seed)))

    def run(rows, family="idefics3", **data):
        path = rows if isinstance(rows, str) else work.write("chats.jsonl", rows)
        return processed("image_text_to_text", family, path, kind="chat", **data)

    return run


def own_processor(folder):
    with without_videos() as options:
        return AutoProcessor.from_pretrained(folder, **options)


def learnt(rows, index):
    return stretches(drawn(rows)[index]["labels"].tolist(), rows.sources[0].encoder.processor.loaded.decode)


def assert_same(item, expected):
    assert item.keys() == expected.keys()
    for name in item:
        np.testing.assert_array_equal(item[name], expected[name], err_msg=name)


@pytest.mark.parametrize("family", ENDINGS)
def test_a_sample_is_what_the_processor_gives_with_labels_on_the_replies(chats, processor_of, family):
    rows, processor = chats([{"messages": turns} for turns in CHATS], family), own_processor(processor_of(family))
    assert notes(rows) == []
    for index, (turns, item) in enumerate(zip(CHATS, drawn(rows), strict=True)):
        theirs = processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
        labels = item.pop("labels")
        assert theirs.pop("attention_mask").all()
        is_per_token = {name: name.endswith("ids") for name in theirs}
        assert_same(item, {name: value[0] if is_per_token[name] else value for name, value in theirs.items()})
        assert ("pixel_values" in item) == (index != 1)
        assert (labels == item["input_ids"])[labels != -100].all()
        replies = [turn["content"][0]["text"] + ENDINGS[family] for turn in turns[1::2]]
        assert [stretch.lstrip() for stretch in learnt(rows, index)] == replies
    assert rows.chat.stop_token_ids == [processor.tokenizer.convert_tokens_to_ids(ENDINGS[family])]


@pytest.mark.parametrize("family", ENDINGS)
def test_an_images_tokens_are_not_learnt_with_the_prompts(chats, family):
    said = "".join(learnt(chats([{"messages": CHATS[2]}], family, learn="all"), 0))
    assert "This" in said and "or" in said and "C." in said
    assert not any(mark in said for mark in ("<image", "<|image_pad|>", "<row_", "<start_of_image>"))


def test_a_processor_that_does_not_say_where_its_images_are(chats, processor_of, monkeypatch):
    kind, expected = type(own_processor(processor_of("llava"))), drawn(chats([asking(image("a.png"))], "llava"))[0]
    own = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *args, return_text_replacement_offsets=0, **more: own(*args, **more))
    assert_same(drawn(chats([asking(image("a.png"))], "llava", seq_len=399))[0], expected)
    with pytest.raises(RequestError, match=r"line 1: some of what is learnt comes before an image"):
        chats([{"messages": CHATS[3]}], "llava")
    assert learnt(chats([{"messages": CHATS[3]}], "llava", learn="last"), 0) == ["E.</s>"]


def test_each_way_of_naming_an_image_gives_the_same_sample(chats, work):
    data = (work.folder / "a.png").read_bytes()
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    work.write("in/a.png", data)
    rows = chats(
        [
            asking(image("a.png")),
            asking({"type": "image", "image": str(work.folder / "a.png")}),
            asking({"type": "image", "url": (work.folder / "a.png").as_uri()}),
            asking(image("in\\a.png")),
            asking({"type": "image_url", "image_url": {"url": url}}),
            asking({"type": "image", "base64": url.partition(",")[2]}),
            asking({"type": "image"}) | {"images": ["a.png"]},
            {"messages": [user("What?"), assistant("A.")], "images": ["a.png"]},
            {
                "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A."}],
                "image": "a.png",
            },
            {"question": "What?", "answer": "A.", "image": "a.png"},
        ]
    )
    assert (len(rows), notes(rows)) == (10, [])
    for index in range(1, 10):
        assert_same(drawn(rows)[index], drawn(rows)[0])
    assert_same(drawn(chats(work.write("t.csv", "image,question,answer\na.png,What?,A.\n")))[0], drawn(rows)[0])


def test_images_in_parquet_as_datasets_writes_them(chats, work):
    import datasets

    rows = [asking({"type": "image"}) | {"images": [picture()]}, asking() | {"images": []}]
    datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
    found, expected = chats("rows.parquet"), chats([asking(image("a.png")), asking()])
    assert found.fingerprint == expected.fingerprint
    for index in range(2):
        assert_same(drawn(found)[index], drawn(expected)[index])


def test_paths_start_at_the_file_or_at_media_dir_and_a_folders_other_images_are_named(chats, work):
    work.write("set/train.jsonl", [asking(image("a.png"))])
    with pytest.raises(RequestError, match=r"there is no file .*/set/a.png\n.*data.media_dir"):
        chats("set")
    elsewhere = chats("set", media_dir=".")
    for name in ("a.png", "b.png"):
        work.write(f"set/{name}", (work.folder / name).read_bytes())
    assert chats("set").fingerprint == elsewhere.fingerprint
    assert notes(chats("set")) == ["1 file not read (of no known format; a glob reads any): b.png"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asking(image("gone.png")), "there is no file .*gone.png"),
        (asking(image("cut.png")), "cut.png cannot be decoded: .*truncated"),
        (asking(image("chats.jsonl")), "is not an image in one of JPEG"),
        (asking(image("deep.png")), "more than 8 bits"),
        (asking({"type": "image", "url": "https://example.org/a.png"}), "is a URL"),
        (asking({"type": "image"}), "1 place for an image of 'images', which has 0"),
        (asking(image("a.png")) | {"images": ["b.png"]}, "0 places for an image of 'images', which has 1"),
        (asking() | {"images": [None]}, "null names no file"),
        (asking(text("<image>")), "it has 0 images, and <image> stands in its text 1 time"),
        ({"messages": [user("Draw"), assistant([image("a.png")])]}, "an assistant's turn has an image"),
        (asking({"type": "video", "path": "a.mp4"}), "not text"),
    ],
)
def test_a_bad_row_is_refused_before_launch(chats, work, row, message):
    work.write("cut.png", encoded(picture())[:500])
    work.write("deep.png", encoded(Image.new("I;16", (8, 8), 4000)))
    with pytest.raises(RequestError, match=f"^chats.jsonl, line 2(, turn 1)?: .*{message}"):
        chats([asking(image("a.png")), row])


def test_several_bad_files_are_named_together_but_not_all(chats):
    with pytest.raises(RequestError) as caught:
        chats([asking(image(f"{number}.png")) for number in range(50)])
    assert [problem.key for problem in caught.value.problems] == [f"chats.jsonl, line {n}" for n in range(1, 11)]


def test_an_image_that_the_template_leaves_out_is_refused(chats):
    turns = [{"role": "system", "content": [text("Look"), image("a.png")]}, *CHATS[0]]
    with pytest.raises(RequestError, match="the chat template writes 1 of its 2 images"):
        chats([{"messages": turns}], "gemma3")


def test_truncation_may_cut_text_but_never_an_image(chats):
    load = partial(chats, [asking(), asking(image("a.png"))], "gemma3")
    whole = drawn(load())[1]
    # After the image's own tokens come the one that closes it, and the line ends.
    end = int(np.flatnonzero(whole["token_type_ids"])[-1]) + 3
    cut = load(seq_len=end)
    assert_same(
        drawn(cut)[1], {name: value if name == "pixel_values" else value[:end] for name, value in whole.items()}
    )
    assert [note.split(" (")[0] for note in notes(cut)] == [
        f"rows longer than data.seq_len={end} are truncated",
        "rows have nothing to learn from",
    ]
    with pytest.raises(RequestError, match=f"line 2: its images end at token {end}.*\n.*={len(whole['labels'])} or"):
        load(seq_len=end - 1)
    assert len(load(seq_len=len(whole["labels"]) - 1, long_rows="drop")) == 1


def test_a_changed_image_ends_a_run_and_is_other_data_to_the_next(chats, work):
    before = chats([asking(image("a.png"))])
    work.write("a.png", encoded(picture(seed=5)) + b" ")
    with pytest.raises(RunError, match=r"line 1: .*a.png was changed while it was in use"):
        drawn(before)[0]
    after = chats("chats.jsonl")
    assert after.fingerprint != before.fingerprint and "pixel_values" in drawn(after)[0]
    (work.folder / "a.png").unlink()
    with pytest.raises(RequestError, match="line 1: there is no file"):
        chats("chats.jsonl")


def test_the_processors_settings_are_used_or_refused(chats):
    rows = [asking(image("a.png"))]
    split, whole = chats(rows), chats(rows, processor={"do_image_splitting": False})
    assert [drawn(each)[0]["pixel_values"].shape[1] for each in (split, whole)] == [5, 1]
    with pytest.raises(RequestError, match=r"data.processor.do_image_spliting: .*\n.*do_image_splitting"):
        chats(rows, processor={"do_image_spliting": False})
    with pytest.raises(RequestError, match="uses False, whatever its files say"):
        chats(rows, "gemma3", processor={"do_pan_and_scan": True})


def test_one_image_anywhere_makes_a_file_one_of_images(work, processor_of):
    def holds(rows, **data):
        config = work.config(work.write("c.jsonl", rows), kind="chat", **data)
        config.model.path = str(processor_of("idefics3"))
        return task_of(config) == "image_text_to_text"

    plain, beside = [asking()] * 300, asking() | {"image": "a.png"}
    assert not holds([*plain, asking() | {"images": []}])
    assert holds([*plain, asking(image("a.png"))])
    assert holds([*plain, {"messages": json.dumps(CHATS[0])}])
    assert holds([*plain, beside]) and not holds([*plain, beside], columns={"images": None})


def test_packed_rows_are_the_unpacked_ones_in_their_order(chats):
    rows = [{"messages": turns} for turns in CHATS]
    alone, packed = chats(rows), chats(rows, pack=True, seq_len=150)
    assert 1 < len(packed) < len(alone)
    for row, expected in zip(drawn(packed), drawn(alone), strict=True):
        assert_same(row, expected)


def test_a_mixture_of_chats_with_images_and_plain_text(chats, work, processed):
    expected = drawn(chats([asking(image("a.png"))]))[0]
    mixture = [{"path": work.write("t.txt", "Owls")}, {"path": "chats.jsonl", "kind": "chat"}]
    plain, with_image = drawn(processed(None, "idefics3", None, mixture=mixture))
    assert_same(with_image, expected)
    assert (plain.tokens, plain.has_images) == (len("Owls\n") + 1, False)
