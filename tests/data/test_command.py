import json

from launcher.cli.main import main
from tests.data.chats import PLAIN, assistant, user

ROW = {"messages": [user("When?"), assistant("At nine.")]}


def test_a_clean_file_is_shown_with_no_notes(work, marked_tokenizer, capfd):
    folder, tokenizer = marked_tokenizer
    keys = [f"model.tokenizer={folder}", "model.config.vocab_size=300", "data=chat"]
    keys += [f"data.path={work.write('c.jsonl', [ROW] * 4)}", f"data.chat_template={work.write('t.jinja', PLAIN)}"]
    assert main(["data", *keys, "--json", "--samples", "2"]) == 0
    document = json.loads(capfd.readouterr().out)
    shown = [(sample["text"], sample["learnt"]) for sample in document["samples"]]
    assert shown == [("<turn>user:When?<stop><turn>assistant:At nine.<stop>", ["At nine.<stop>"])] * 2
    assert document["notes"] == []
    assert document["stop_token_ids"] == [tokenizer.convert_tokens_to_ids("<stop>")]
    lengths = dict.fromkeys(["shortest", "median", "p95", "longest"], 32)
    assert document["sources"] == [
        {"name": "c.jsonl", "samples": 4, "rows": 4, "tokens": 128, "lengths": lengths, "learnt_tokens": 36}
    ]


def test_the_page_marks_what_is_learnt_and_lists_the_notes(work, capfd):
    work.write("c.jsonl", [{"id": 1, "messages": [user("\x1b[2JWhen?"), assistant("At nine.")]}])
    assert main(["data", "data=chat", "data.path=c.jsonl", "data.validation_path=c.jsonl"]) == 0
    out = capfd.readouterr().out
    assert "user: \\x1b[2JWhen?\nassistant: [[At nine.\n]]" in out
    assert "note: c.jsonl: the column 'id' is not used (1 row, first at c.jsonl, line 1)" in out
    assert "note: validation: c.jsonl: 1 of 1 validation row also in the training data" in out


def test_a_wrong_request_prints_nothing_on_standard_output(work, capfd):
    for argv in (["data.path=gone.jsonl"], ["--samples", "-1"]):
        assert main(["data", "--json", *argv]) == 2
        out, err = capfd.readouterr()
        assert (out, "fix:" in err) == ("", True)
