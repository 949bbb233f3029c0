import pytest

from launcher.config import compose
from launcher.data import open_dataset, open_validation
from launcher.errors import RequestError


def _config(folder, names):
    for name in names:
        (folder / name).write_text(f'{{"text": "the rows of {name}"}}\n')
    return compose([f"data.path={folder}", f"data.validation_path={folder}"])


def test_validation_on_the_training_files_is_refused(tmp_path):
    with pytest.raises(RequestError, match="no split 'validation' apart from the training files"):
        open_validation(_config(tmp_path, ["train.jsonl", "more.jsonl"]), 256)


@pytest.mark.parametrize(
    ("names", "samples", "named"),
    [(["data.jsonl", "test.jsonl"], 2, "test.jsonl"), (["train.jsonl", "test.jsonl", "extra.jsonl"], 1, "extra.jsonl")],
)
def test_a_folder_whose_splits_are_unclear_says_what_was_read(tmp_path, names, samples, named):
    dataset = open_dataset(_config(tmp_path, names), 256)
    assert len(dataset) == samples
    assert named in dataset.warnings[0]
