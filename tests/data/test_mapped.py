import struct
from pathlib import Path

import numpy as np
import pytest

from launcher.data import arrays
from launcher.errors import RunError


def write_megatron(work, prefix, documents, dtype="<u2", code=8, starts=None):
    lengths = np.array([len(document) for document in documents], "<i4")
    pointers = ((np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize).astype("<i8")
    starts = np.array(range(len(documents) + 1) if starts is None else starts, "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(starts))
    work.write(f"{prefix}.idx", header + lengths.tobytes() + pointers.tobytes() + starts.tobytes())
    work.write(f"{prefix}.bin", np.concatenate(documents).astype(dtype).tobytes())


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i4", "<i8"])
def test_a_flat_array_is_cut_into_samples_and_a_table_is_rows(work, dtype):
    np.save("flat.npy", np.arange(10).astype(dtype))
    np.save("table.npy", np.arange(10).astype(dtype).reshape(2, 5))
    assert work.rows("flat.npy", kind="tokens", seq_len=4) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert work.rows("table.npy", kind="tokens", seq_len=4) == [[0, 1, 2, 3], [5, 6, 7, 8]]


def test_more_shards_than_may_be_open_form_one_stream(work):
    for number in range(80):
        np.save(f"{number:02}.npy", np.arange(3 * number, 3 * number + 3))
    assert work.rows("*.npy", kind="tokens", seq_len=8) == np.arange(240).reshape(-1, 8).tolist()


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
@pytest.mark.parametrize("path", ["m/web_text", "m/web_text.bin", "m/web_text.idx", "m", "m/*"])
def test_megatron_documents_are_joined_and_packing_parts_them(work, monkeypatch, path, dtype, code):
    monkeypatch.setattr(arrays, "BLOCK", 2)
    write_megatron(work, "m/web_text", [[1, 2, 3], [], [4, 5, 6, 7], [8]], dtype, code)
    assert work.rows(path, kind="tokens", seq_len=4) == [[1, 2, 3, 4], [5, 6, 7, 8]]
    samples = work.open(path, kind="tokens", seq_len=4, pack=True).take(0, 2)
    assert samples.positions.tolist() == [[0, 1, 2, 0], [0, 1, 2, 0]]
    assert samples.labels.tolist() == [[-100, 2, 3, -100], [-100, 6, 7, -100]]


def test_tokens_are_not_copied(work):
    np.save("t.npy", np.ones(1_000_000, "<u2"))
    work.open("t.npy", kind="tokens", seq_len=4096)
    assert sum(file.stat().st_size for file in (work.folder / ".cache").rglob("*") if file.is_file()) < 5000


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([1, 2, 300]), "token id 300 at index 2 is outside the vocabulary of 256"),
        (np.array([1, -2]), "token id -2 at index 1"),
        (np.ones(4), "holds float64 of shape [4]"),
        (np.ones((2, 2, 2), int), "of shape [2, 2, 2]"),
        (np.ones((2, 3), int, order="F"), "column by column"),
        (np.array([[1], [1, 2]], object), "not a whole .npy array"),
    ],
)
def test_a_bad_array_is_refused(work, array, expected):
    np.save("t.npy", array)
    assert expected in work.refusal("t.npy", kind="tokens")


def test_a_broken_pair_is_refused(work):
    write_megatron(work, "m", [[1, 2, 3], [4, 5]])
    assert "holds token ids, not text\n  fix: use data=tokens" in work.refusal("m")
    work.write("m.bin", bytes(8))
    assert "m.bin: has 8 bytes where m.idx describes 10" in work.refusal("m", kind="tokens")
    work.write("m.idx", "junk")
    assert "m.idx: not a version 1 Megatron index" in work.refusal("m", kind="tokens")
    assert "lone.idx is not beside it" in work.refusal(work.write("lone.bin", bytes(8)), kind="tokens")


def test_a_file_that_shrinks_during_the_run_stops_it(work):
    np.save("t.npy", np.arange(200))
    dataset = work.open("t.npy", kind="tokens")
    np.save("t.npy", np.arange(20))
    with pytest.raises(RunError, match="became shorter"):
        dataset.take(0, 1)


@pytest.mark.parametrize("name", ["documents", "sentences"])
def test_files_that_megatron_wrote_are_parted_by_document_and_not_by_sentence(work, monkeypatch, name):
    """By megatron-core 0.16.1's IndexedDatasetBuilder: 1 2 3, an empty document, 4 5 6 7, and 8."""
    monkeypatch.setattr(arrays, "BLOCK", 2)
    path = str(Path(__file__).parents[1] / "data_files" / "megatron" / name)
    assert work.rows(path, kind="tokens", seq_len=8) == [[1, 2, 3, 4, 5, 6, 7, 8]]
    assert work.open(path, kind="tokens", seq_len=8, pack=True).take(0, 1).positions.tolist() == [
        [0, 1, 2, 0, 1, 2, 3, 0]
    ]


@pytest.mark.parametrize("starts", [[], [1, 2], [0, 1], [0, 2, 1, 2], [0, 5, 2]])
def test_an_index_whose_documents_do_not_cover_its_sequences_is_refused(work, starts):
    write_megatron(work, "m", [[1, 2, 3], [4, 5]], starts=starts)
    assert "m.idx: its documents do not cover its sequences in order" in work.refusal("m", kind="tokens")
