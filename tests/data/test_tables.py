import datasets
import pytest

ROWS = [{"Text": "first row", "id": 1}, {"Text": None, "id": 2}, {"Text": "007", "id": 3}]


def test_parquet_gives_the_same_stream_as_json_lines(work):
    datasets.Dataset.from_list(ROWS).to_parquet("d.parquet")
    (work.folder / "d.parquet").rename("d [1].parquet")
    assert work.texts("d [1].parquet") == ["first row", "007"]
    assert work.open("d [1].parquet").fingerprint == work.open(work.write("d.jsonl", ROWS)).fingerprint


def test_a_saved_dataset_gives_its_training_split(work):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list([{"Text": "held out"}])}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert work.texts("saved") == work.texts("saved/train") == ["first row", "007"]


def test_a_bad_row_or_file_is_named(work):
    datasets.Dataset.from_dict({"input_ids": [[1, 2], [3, 999]]}).to_parquet("t.parquet")
    assert "t.parquet, row 2: token id 999" in work.refusal("t.parquet", kind="tokens")
    assert "junk.parquet: cannot be read as Parquet" in work.refusal(work.write("junk.parquet", "junk"))


@pytest.fixture
def hub(work, monkeypatch):
    """A hub that is a folder, with the one dataset lab/notes. Gives the names that were asked for."""
    work.write("hub/notes/train.jsonl", ROWS)
    work.write("hub/notes/test.jsonl", [{"Text": "held out", "id": 4}])
    load, asked = datasets.load_dataset, []

    def load_dataset(name, *args, **kwargs):
        asked.append(name)
        if name != "lab/notes":
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{name}' doesn't exist on the Hub")
        return load(str(work.folder / "hub/notes"), *args, **kwargs, cache_dir=str(work.folder / "hf"))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return asked


def test_a_hub_dataset_is_fetched_once(work, hub):
    assert work.texts("lab/notes") == work.texts("hf://datasets/lab/notes") == ["first row", "007"]
    assert hub == ["lab/notes"]
    assert work.texts("lab/notes", split="test") == ["held out"]


def test_a_wrong_hub_name_or_split_is_refused_and_a_file_name_is_never_sent(work, hub):
    assert "no file matches lab/gone, and the hub gave no such dataset" in work.refusal("lab/gone")
    assert "Available splits: ['train', 'test']" in work.refusal("lab/notes", split="dev")
    hub.clear()
    assert "no file matches" in work.refusal("lab/gone.jsonl")
    assert "no file matches" in work.refusal("hub/gone")
    assert not hub


def test_a_slice_of_a_hub_split_is_read(work, hub):
    assert work.texts("lab/notes", split="train[:1]") == ["first row"]
    assert work.texts("lab/notes", split="train[1:]") == ["007"]
    assert "does not say how many rows it has" in work.refusal("lab/notes", split="train[:50%]")


def test_a_share_of_a_hub_split_is_counted_from_its_size(work, monkeypatch):
    rows = datasets.Dataset.from_dict({"text": [f"row {number}" for number in range(10)]}).to_iterable_dataset()
    rows.info.splits = {"train": datasets.SplitInfo("train", num_examples=10)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
    assert work.texts("lab/notes", split="train[:20%]") == ["row 0", "row 1"]
    assert work.texts("lab/notes", split="train[-10%:]") == ["row 9"]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionError("Couldn't reach 'lab/notes' on the Hub"), "the hub cannot be reached"),
        (datasets.exceptions.DatasetNotFoundError("Dataset 'lab/notes' is a gated dataset on the Hub."), "is gated"),
        (OSError("429 Too Many Requests"), "too many requests"),
    ],
)
def test_the_hubs_refusals_are_told_apart(work, monkeypatch, error, expected):
    def load_dataset(*_, **__):
        raise error

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert expected in work.refusal("lab/notes")
