import csv
import json

import datasets
import pytest

from launcher.errors import RequestError
from tests.data.chats import CALLS, PLAIN, TOOLS, assistant, call, call_and_answer, user

SYSTEM, ASKED, SAID = "<turn>system:Be brief.<stop>", "<turn>user:When?<stop>", "<turn>assistant:At nine.<stop>"
EARLIER = "<turn>user:Where?<stop><turn>assistant:Brill.<stop>"
WITH_CONTEXT = "<turn>user:When?\n\nIt says nine.<stop>" + SAID
SHAREGPT = [{"from": "human", "value": "When?"}, {"from": "gpt", "value": "At nine."}]
TURNS = [user("When?"), assistant("At nine.")]
FOUR_TURNS = [user("Where?"), assistant("Brill."), *TURNS]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"system": "Be brief.", "instruction": "When?", "output": "At nine."}, SYSTEM + ASKED + SAID),
        ({"system": "Be brief.", "conversations": SHAREGPT}, SYSTEM + ASKED + SAID),
        ({"system_prompt": "Be brief.", "question": "When?", "response": "At nine."}, SYSTEM + ASKED + SAID),
        ({"system": "", "messages": TURNS, "tools": None}, ASKED + SAID),
        ({"prompt": "When?", "response": "At nine."}, ASKED + SAID),
        ({"input": "When?", "output": "At nine."}, ASKED + SAID),
        ({"history": [["Where?", "Brill."]], "instruction": "When?", "output": "At nine."}, EARLIER + ASKED + SAID),
        ({"history": FOUR_TURNS[:2], "query": "When?", "answer": "At nine."}, EARLIER + ASKED + SAID),
        ({"instruction": "When?", "context": "It says nine.", "response": "At nine."}, WITH_CONTEXT),
        ({"prompt": "When?\n\nIt says nine.", "input": "It says nine.", "completion": "At nine."}, WITH_CONTEXT),
        ({"prompt": "When?", "completion": "At nine.", "label": True}, ASKED + SAID),
        ({"prompt": "When?", "reasoning": "Hm.", "completion": "At nine."}, ASKED + SAID.replace(":", ":(Hm.)")),
        ({"messages": [user("When?"), assistant("At nine.", thinking="Hm.")]}, ASKED + SAID.replace(":", ":(Hm.)")),
    ],
)
def test_every_column_that_bears_on_a_sample_reaches_it(read, row, expected):
    found = read(row, CALLS)
    assert (found.text, found.warnings) == (expected, [])


def test_other_names_can_be_mapped(read):
    row = {"rules": "Be brief.", "q": "When?", "a": "At nine.", "context": "Stale."}
    found = read(row, columns={"system": "rules", "prompt": "q", "completion": "a", "context": None})
    assert found.text == SYSTEM + ASKED + SAID
    assert found.warnings == ["the column 'context' is not used (1 row, first at c.jsonl, line 1)"]
    talk = [{"who": "user", "says": "When?"}, {"who": "assistant", "says": "At nine."}]
    assert read({"talk": talk}, column="talk", columns={"role": "who", "content": "says"}).text == ASKED + SAID


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"messages": TURNS}, {"columns": {"system": "rulez"}}, "data.columns.system: no row has a column 'rulez'"),
        ({"messages": TURNS}, {"columns": {"promt": "q"}}, "did you mean prompt?"),
        ({"q": "When?", "a": "Nine."}, {}, "data.columns.prompt"),
        ({"prompt": "When?", "a": "Nine."}, {}, "data.columns.completion=NAME"),
        ({"prompt": "When?", "chosen": "Nine.", "rejected": "No."}, {}, "preference pair"),
        ({"messages": TURNS, "chosen": TURNS, "rejected": TURNS}, {}, "data.column=chosen"),
        ({"messages": [user("When?"), assistant("Nine.", weight=0.5)]}, {}, "turn 2: 'weight' is 0.5"),
        ({"history": ["Where?"], "prompt": "When?", "completion": "Nine."}, {}, "'history' holds 'Where"),
        ({"prompt": "When?", "completion": "No.", "label": False}, {}, "whose 'label' is false are left out"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(read, row, settings, expected):
    with pytest.raises(RequestError) as caught:
        read(row, **settings)
    assert expected in str(caught.value)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "When?", "chosen": "At nine.", "rejected": "No."},
        {"prompt": TURNS[:1], "chosen": TURNS[1:], "rejected": [assistant("No.")]},
        {"chosen": TURNS, "rejected": [user("When?"), assistant("No.")]},
    ],
)
def test_the_preferred_answers_are_learnt_when_they_are_named(read, row):
    found = read(row, column="chosen")
    assert (found.text, found.learnt) == (ASKED + SAID, ["At nine.<stop>"])
    assert found.warnings == ["the column 'rejected' is not used (1 row, first at c.jsonl, line 1)"]


def test_rows_marked_as_bad_are_left_out(read, work):
    found = read(work.write("c.csv", "prompt,completion,label\nWhen?,No.,False\nWhen?,At nine.,True\nWho?,No.,false\n"))
    assert (len(found.dataset), found.text) == (1, ASKED + SAID)
    assert found.warnings == ["rows whose 'label' is false are left out (2 rows, first at c.csv, line 2)"]
    rows = [{"prompt": "When?", "completion": text, "label": label} for text, label in [("No.", 0), ("At nine.", 1)]]
    assert "data.columns.label=label" in read(rows).warnings[0]
    assert read(rows, columns={"label": "label"}).text == ASKED + SAID


def test_unused_columns_and_keys_are_counted(read):
    named = {"messages": [user("When?", name="Ada"), assistant("At nine.")], "id": 7, "source": "log"}
    assert read([{"messages": TURNS}, named, named]).warnings == [
        "the columns 'id', 'source' are not used (2 rows, first at c.jsonl, line 2)",
        "the key 'name' of a turn is not used (2 rows, first at c.jsonl, line 2)",
    ]
    assert read({"messages": named["messages"]}, PLAIN.replace(":{{", "{{ m.name }}:{{")).warnings == []


def test_an_empty_question_or_answer_is_named(read, work):
    found = read(work.write("c.csv", "prompt,completion\nHi,Hello\nWhat is 2+2?,\n,Orphan answer\n"))
    assert [warning.partition(";")[0] for warning in found.warnings] == [
        "an answer is empty, which teaches the model to say nothing (1 row, first at c.csv, line 3)",
        "a question is empty (1 row, first at c.csv, line 4)",
    ]


TAGGED = PLAIN.replace(
    "{{ m.content }}<stop>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<stop>{% endgeneration %}"
    "{% else %}{{ m.content }}<stop>{% endif %}",
)


@pytest.mark.parametrize("template", [PLAIN, TAGGED], ids=["plain", "tagged"])
def test_only_the_wanted_turns_are_learnt(read, template):
    barred = {"messages": [user("Where?"), assistant("Brill.", weight=0), user("When?"), assistant("At nine.")]}
    in_prompt = {"prompt": FOUR_TURNS[:3], "completion": FOUR_TURNS[3:]}
    assert read({"messages": FOUR_TURNS}, template).learnt == ["Brill.<stop>", "At nine.<stop>"]
    assert read({"messages": FOUR_TURNS}, template, learn="last").learnt == ["At nine.<stop>"]
    assert read(barred, template).learnt == read(in_prompt, template).learnt == ["At nine.<stop>"]
    assert read(in_prompt, template, learn="all").learnt == [EARLIER + ASKED + SAID]
    assert read(barred, template, learn="all").learnt == ["<turn>user:Where?<stop><turn>assistant:", ASKED + SAID]
    twice = {"messages": [user("When?"), assistant("No.", weight=0), assistant("At nine.")]}
    assert read(twice, template).learnt == ["At nine.<stop>"]


def test_older_forms_of_a_tool_call_become_the_usual_one(read):
    function = {"name": "tide", "arguments": {"port": "Brill"}}
    sharegpt = [
        {"from": "human", "value": "How high?"},
        {"from": "function_call", "value": json.dumps(function)},
        {"from": "observation", "value": "3 m"},
        {"from": "gpt", "value": "Three metres."},
    ]
    result = {"role": "function", "name": "tide", "content": "3 m"}
    openai = [user("How high?"), assistant(None, function_call=function), result, assistant("Three metres.")]
    flat = call_and_answer({})
    flat["messages"][1]["tool_calls"] = [function]
    functions = [tool["function"] for tool in TOOLS]
    expected = read(call_and_answer({"port": "Brill"}), CALLS)
    assert expected.learnt == ['tide{"port": "Brill"}<stop>', "Three metres.<stop>"]
    for row in (
        {"conversations": sharegpt, "tools": json.dumps(functions)},
        {"messages": openai, "functions": functions},
    ):
        assert read(row, CALLS)[:3] == expected[:3]
    assert read(flat, CALLS)[:3] == expected[:3]


def test_the_same_rows_give_the_same_tokens_in_every_format(read, work):
    other_tool = {"type": "function", "function": {"name": "wind", "parameters": {"properties": {"day": {"x": 1}}}}}
    rows = [
        call_and_answer({"port": "Brill"}),
        {"messages": [user("Wind?"), assistant("", tool_calls=[call({"day": 3}, "wind")])], "tools": [other_tool]},
        {"prompt": FOUR_TURNS[:3], "completion": FOUR_TURNS[3:], "system": "Be brief."},
    ]
    columns = ["messages", "tools", "prompt", "completion", "system"]
    datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in columns}).to_parquet("c.parquet")
    with (work.folder / "c.csv").open("w") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for row in rows:
            writer.writerow({name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in row.items()})
    found = [read(source, CALLS) for source in (rows, "c.parquet", "c.csv")]
    assert len({each.dataset.fingerprint for each in found}) == 1
    assert [each.warnings for each in found] == [[], [], []]


@pytest.mark.parametrize("text", ['[{"from": "Ayr", "to": "Brill"}]', '[{"value": 3}]', '[{"role": "user", "id": 7}]'])
def test_a_question_or_an_answer_that_is_a_json_list_is_text(read, text):
    found = read({"instruction": text, "output": text})
    assert found.text == f"<turn>user:{text}<stop><turn>assistant:{text}<stop>"
    assert (found.learnt, found.warnings) == ([f"{text}<stop>"], [])


def test_an_input_follows_a_question_that_happens_to_hold_its_words(read):
    found = read({"question": "Is this high or low?", "input": "low", "answer": "Low."})
    assert found.text.startswith("<turn>user:Is this high or low?\n\nlow<stop>")


def test_an_empty_list_is_a_tools_result(read):
    row = call_and_answer({"port": "Brill"})
    row["messages"][2]["content"] = []
    assert "<turn>tool:[]<stop>" in read(row, CALLS).text


def test_a_question_of_weight_0_is_not_learnt_with_the_other_prompts(read, work):
    row = {"messages": [user("Where?", weight=0), assistant("Brill."), user("When?"), assistant("At nine.")]}
    found = read(row, learn="all")
    rest = "<stop><turn>assistant:Brill.<stop><turn>user:When?<stop><turn>assistant:At nine.<stop>"
    assert (found.learnt, found.warnings) == (["<turn>user:", rest], [])
    labels = work.open("c.jsonl", kind="chat", learn="all", seq_len=99).take(0, 1).labels[0]
    assert bytes(labels[labels >= 0].tolist()) == b"user: assistant: Brill.\nuser: When?\nassistant: At nine.\n"


def test_a_null_argument_survives_in_a_tables_json_type(read):
    rows = [call_and_answer({"port": "Brill", "day": None}), call_and_answer({"day": 1.5, "port": "Ayr"})]
    features = datasets.Features(dict.fromkeys(["messages", "tools"], datasets.List(datasets.Json())))
    datasets.Dataset.from_list(rows, features).to_parquet("c.parquet")
    found = read("c.parquet", CALLS)
    assert found.learnt[0] == 'tide{"port": "Brill", "day": null}<stop>'
    assert found.dataset.fingerprint == read(rows, CALLS).dataset.fingerprint


def test_the_system_turn_comes_before_the_history(read):
    asked, history = [{"role": "system", "content": "Be brief."}, user("When?")], [["Where?", "Brill."]]
    for row in ({"messages": [*asked, assistant("At nine.")]}, {"prompt": asked, "completion": "At nine."}):
        found = read(row | {"history": history})
        assert found.text.startswith("<turn>system:Be brief.<stop><turn>user:Where?<stop>")
        assert found.learnt == ["Brill.<stop>", "At nine.<stop>"]


def test_null_as_json_text_is_an_absent_value(read):
    turns = [user("When?"), assistant("At nine.", tool_calls="null")]
    found = read({"messages": turns} | dict.fromkeys(["tools", "history", "chat_template_kwargs"], "null"), CALLS)
    assert (found.text, found.warnings) == ("<turn>user:When?<stop><turn>assistant:At nine.<stop>", [])


@pytest.mark.parametrize(("second", "whole"), [("Summer.", "Summer."), ("Sunday.", "Summer.\n\nSunday.")])
def test_reasoning_under_two_keys_is_learnt_whole_and_once(read, second, whole):
    row = {"messages": [user("When?"), assistant("At nine.", reasoning_content="Summer.", thinking=second)]}
    assert read(row, CALLS).learnt == [f"({whole})At nine.<stop>"]


def test_the_refusal_of_a_sharegpt_preference_names_keys_that_work(read):
    answers = {"chosen": {"from": "gpt", "value": "At nine."}, "rejected": {"from": "gpt", "value": "No."}}
    row = {"conversations": [{"from": "human", "value": "When?"}], **answers}
    with pytest.raises(RequestError, match=r"data\.columns\.prompt=conversations data\.columns\.completion=chosen"):
        read(row)
    found = read(row, columns={"prompt": "conversations", "completion": "chosen"})
    assert found.text == "<turn>user:When?<stop><turn>assistant:At nine.<stop>"
