import pyarrow
import pytest

from launcher.data import open_validation

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: a/first-*}
  - {split: test, path: [a/second-*]}
- config_name: socratic
  data_files: b/*
---
# A dataset
"""


def fill(work, *names):
    for name in names:
        work.write(f"c/{name}", [{"text": name}])


def warnings(work, path="c", **settings):
    return list(work.open(path, **settings).reports[0].warnings)


def test_all_that_is_not_read_is_counted_and_named(work):
    fill(work, "a.jsonl", "b.jsonlines", "part3", "tool.py", ".git/x.json", "README.md", "CHANGELOG.md", "../x/y.jsonl")
    (work.folder / "c/more").symlink_to("../x")
    (work.folder / "c/broken.jsonl").symlink_to("gone")
    assert work.texts("c") == ["a.jsonl", "b.jsonlines"]
    assert sorted(warnings(work)) == [
        "1 file not read (a broken link, a pipe or a device): broken.jsonl",
        "1 folder not read (a link to a folder; a glob follows it): more",
        "1 folder not read (hidden): .git",
        "2 files not read (about the data; a glob reads those too): CHANGELOG.md, README.md",
        "2 files not read (of no known format; a glob reads any): part3, tool.py",
    ]
    assert warnings(work, "c/[am]*") == ["1 folder not read (matched, but no plain file; ** enters folders): more"]
    assert warnings(work, "c/a.jsonl") == []


def test_a_document_is_not_taken_for_a_saved_datasets_state(work):
    for name in ("city", "license", "state"):
        work.write(f"c/{name}.txt", name)
    assert work.texts("c") == ["city\n", "state\n"]
    assert warnings(work) == ["1 file not read (about the data; a glob reads those too): license.txt"]


def test_the_last_word_of_a_name_says_its_split(work):
    fill(work, *(f"training_data_{split}.jsonl" for split in ("train", "val", "test")))
    assert work.texts("c") == ["training_data_train.jsonl"]
    assert warnings(work) == [
        "2 files not read (not of the split 'train'): training_data_test.jsonl, training_data_val.jsonl"
    ]


@pytest.mark.parametrize(
    ("path", "name"),
    [("c", "held_out.jsonl"), ("c/*", "dev.jsonl"), ("c/test.jsonl", "test.jsonl"), ("c/eval", "eval/a.jsonl")],
)
def test_a_file_that_looks_held_out_is_not_trained_on_without_a_word(work, path, name):
    fill(work, "latest.jsonl", name)
    assert warnings(work, path) == [f"1 file trained on though named as if held out: {name}"]
    assert open_validation(work.config(validation_path=path), 256).warnings == []


def test_splits_go_by_their_exact_names(work):
    names = [f"data/{split}-00000-of-00001.jsonl" for split in ("train_sft", "train_gen", "test_sft")]
    fill(work, *names)
    assert work.texts("c", split="train_sft") == names[:1]
    assert "no files of the split 'train', only of test_sft, train_gen, train_sft" in work.refusal("c")
    fill(work, "data/train-00000-of-00001.jsonl")
    assert work.texts("c") == ["data/train-00000-of-00001.jsonl"]


def test_a_subset_is_a_folder(work):
    names = [f"{subset}/train-00000-of-00001.jsonl" for subset in ("main", "socratic")]
    fill(work, *names)
    assert work.texts("c", subset="main") == names[:1]
    assert "several subsets are read together: c/main, c/socratic" in warnings(work)[0]
    assert "no subset 'mian', only main, socratic" in work.refusal("c", subset="mian")
    assert warnings(work, f"c/{names[0]}", subset="main")[0].startswith("data.subset is not used")


def test_a_dataset_card_says_which_files_belong_where(work):
    fill(work, "a/first-0.jsonl", "a/second-0.jsonl", "b/train.jsonl", "b/test.jsonl")
    work.write("c/README.md", CARD)
    assert work.texts("c", subset="main") == ["a/first-0.jsonl"]
    assert work.texts("c", subset="main", split="test") == ["a/second-0.jsonl"]
    assert work.texts("c", subset="socratic") == ["b/train.jsonl"]
    assert "several subsets: main, socratic" in work.refusal("c")
    work.write("c/README.md", CARD.replace("socratic", "default"))
    assert work.texts("c") == ["b/train.jsonl"]


def test_zstandard_is_read_in_all_its_frames(work):
    frames = [pyarrow.compress(f'{{"text": "{text}"}}\n'.encode(), "zstd", asbytes=True) for text in ("one", "two")]
    work.write("c/a.jsonl.zst", b"".join(frames))
    assert work.texts("c") == ["one", "two"]
    assert "a.jsonl.zst: cannot be read" in work.refusal(work.write("c/a.jsonl.zst", b"".join(frames)[:-5]))


@pytest.mark.parametrize("name", ["d.txt", "d.parquet", "d.npy"])
def test_a_git_lfs_pointer_is_named(work, name):
    work.write(name, "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n")
    assert f"{name} is a Git LFS pointer" in work.refusal(name)


def test_a_megatron_folder_that_was_trained_on_gives_its_tokens(work, request):
    for suffix in ("bin", "idx"):
        work.write(f"c/d.{suffix}", (request.path.parents[1] / f"data_files/megatron/documents.{suffix}").read_bytes())
    settings = {"kind": "tokens", "vocab_size": 1 << 17}
    expected = work.open("c", **settings).fingerprint
    for ending in ("document_index.npy", "sample_index.npy", "shuffle_index.npy", "description.txt"):
        work.write(f"c/d/cache/GPTDataset_indices/0f-GPTDataset-train-{ending}", "indices")
    assert work.open("c", **settings).fingerprint == expected
    assert warnings(work, **settings)[0].startswith("4 files not read")


def test_validation_rows_that_are_trained_on_are_counted(work):
    work.write("a.jsonl", [{"text": text} for text in ("one", "two", "three")])
    work.write("b.jsonl", [{"text": "four"}])
    work.write("v.jsonl", [{"text": text} for text in ("six", "two", "four", "two")])
    settings = {"mixture": [{"path": "a.jsonl"}, {"path": "b.jsonl"}], "validation_path": "v.jsonl"}
    validation = open_validation(work.config(**settings), 256, work.open(**settings))
    assert validation.warnings == ["v.jsonl: 3 of 4 validation rows also in the training data; the first is row 2"]
    work.write("v.jsonl", [{"text": "six"}])
    assert open_validation(work.config(**settings), 256, work.open(**settings)).warnings == []


def test_shards_with_names_of_their_own_are_no_splits(work):
    names = [f"train/{corpus}-00000-of-00001.jsonl" for corpus in ("books", "web")]
    fill(work, *names)
    assert work.texts("c") == names


def test_a_key_that_chooses_nothing_is_named(work):
    work.write("c/a.txt", "words")
    assert warnings(work, split="extra", revision="main", column="body", validation_split="test") == [
        "data.split is not used, since no file's name marks a split",
        "data.revision is not used, since it is for a hub dataset",
        "data.column is not used, since these files have no columns",
        "data.validation_split is not used, since there is no data.validation_path",
    ]


@pytest.mark.parametrize("name", ["TestData.jsonl", "evals.jsonl", "devtest.jsonl"])
def test_a_held_out_name_in_one_word_is_noticed(work, name):
    fill(work, "train.jsonl", name)
    assert warnings(work, "c") == [f"1 file trained on though named as if held out: {name}"]
