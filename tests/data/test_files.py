from launcher.data import open_validation


def test_a_folder_and_a_glob_give_their_files_in_order_of_name(work):
    for name in ("c/b.txt", "c/a.md", "c/sub/c.txt", "c/README.md", "c/.hidden.txt", "c/tool.py", "c/[1].txt"):
        work.write(name, name)
    assert work.texts("c") == ["c/[1].txt\n", "c/a.md\n", "c/b.txt\n", "c/sub/c.txt\n"]
    assert work.open("c").notes[0].startswith("c: 4 files, 4 documents")
    assert work.texts("c/**/?.txt") == ["c/b.txt\n", "c/sub/c.txt\n"]
    assert work.texts("c/*.py") == ["c/tool.py\n"]
    assert work.texts("c/[1].txt") == ["c/[1].txt\n"]


def test_held_out_files_in_a_folder_are_not_trained_on(work):
    for name in ("train-0", "train-1", "val", "test"):
        work.write(f"c/{name}.jsonl", [{"text": name}])
    assert work.texts("c") == ["train-0", "train-1"]
    assert work.texts("c", split="test") == ["test"]
    assert (
        bytes(open_validation(work.config(validation_path="c", seq_len=3), 256).take(0, 1).labels[0].tolist()) == b"val"
    )
    assert "only of test, train, validation" in work.refusal("c", split="other")


def test_a_path_with_no_data_is_refused(work):
    work.write("c/notes.txt", "hello")
    work.write("code/tool.py", "pass")
    assert work.refusal("c/ntoes.txt") == "data.path: no file matches c/ntoes.txt\n  fix: did you mean c/notes.txt?"
    assert "no file matches c/*.csv" in work.refusal("c/*.csv")
    assert "no file matches" in work.refusal("x" * 5000)
    assert "code holds no data files" in work.refusal("code")
    assert "data=tokens needs a path" in work.refusal(kind="tokens")


def test_a_missing_file_and_a_missing_tokenizer_are_reported_together(work):
    message = work.refusal("gone.txt", tokenizer=None)
    assert "no file matches gone.txt" in message
    assert "model.tokenizer: the model hf has no tokenizer" in message
