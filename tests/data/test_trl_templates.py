"""The templates of published models, as the installed `trl` ships them. Its training ones mark what is learnt."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from launcher.config.schema.data import SourceConfig
from launcher.config.schema.model import ModelConfig
from launcher.data.chat import ChatEncoder
from launcher.data.rows import Row
from launcher.data.tokenizer import Tokenizer
from launcher.errors import RequestError
from tests.data.chats import assistant, byte_tokenizer, call_and_answer, stretches, user

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
QUICK = re.compile("(qwen3|llama3_2|gptoss|glm4moe|deepseekv3|gemma4_v5|idefics3|cohere2)(_training)?")
MARKS = re.compile(
    r"<[|\uff5c][^<>\s'\"{}]+>|<\w+\|>|</?(?:think|tool_call|s|assistant)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
)
TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
TURNS = [user("Where to?"), assistant("To Brill."), user("When?"), assistant("At nine.")]
# What trl's masks hold beyond ours: blanks and the conversation's EOS after the stop token, and the end of a thought
# that the generation prompt opened otherwise. The model writes none of these.
NOT_GENERATED = re.compile(r"\A(<think>)?</think>\s*|(?<=>)\s*(<eos>)?\Z")


def every(names):
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=[] if QUICK.fullmatch(name) else [pytest.mark.slow]) for name in names]
    )


@cache
def tokenizer_of(name, tags=True):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = byte_tokenizer(sorted(set(MARKS.findall(source))))
    plain = TAG.sub(lambda tag: f"{{%{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}%}}", source)
    tokenizer.chat_template = source if tags else plain
    return tokenizer


def encoded(loaded, row):
    """The text, the stretches that are learnt, the warnings and the stop tokens."""
    tokenizer = Tokenizer(ModelConfig(tokenizer="made up"))
    tokenizer.loaded = loaded
    encoder = ChatEncoder(tokenizer, SourceConfig(kind="chat"), len(loaded))
    (piece,) = encoder.encode([Row("row", row)])
    stops = tuple(loaded.convert_ids_to_tokens(encoder.chat().stop_token_ids))
    return (
        loaded.decode(piece.input_ids),
        stretches(piece.labels.tolist(), loaded.decode),
        encoder.findings.lines(),
        stops,
    )


def by_transformers(loaded, row):
    try:
        return loaded.apply_chat_template(row["messages"], tools=row.get("tools"), tokenize=False)
    except Exception:
        return ""


@every(NAMES)
def test_each_answer_is_learnt_through_its_stop_token_and_no_question_is(name):
    text, learnt, warnings, stops = encoded(tokenizer_of(name), {"messages": TURNS})
    assert all(turn["content"] in text for turn in TURNS)
    assert [re.findall("Where to|To Brill|When|At nine", each) for each in learnt] == [["To Brill"], ["At nine"]]
    assert any(stop in learnt[-1].partition("At nine.")[2] for stop in stops)
    assert [warning for warning in warnings if "is added after the last" not in warning] == []
    theirs = by_transformers(tokenizer_of(name), {"messages": TURNS})
    if "At nine" in theirs and "strftime_now" not in tokenizer_of(name).chat_template:
        assert text == theirs + (stops[0] if warnings else "")


@every(NAMES)
def test_a_turn_of_weight_0_is_not_learnt(name):
    _, both, _, _ = encoded(tokenizer_of(name), {"messages": TURNS})
    _, learnt, _, _ = encoded(tokenizer_of(name), {"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]]})
    assert learnt == both[1:]


@every(NAMES)
def test_a_call_is_learnt_alike_from_both_forms_or_the_template_cannot_write_it(name):
    loaded, arguments = tokenizer_of(name), {"port": "Brill"}
    rows = [call_and_answer(arguments), call_and_answer(json.dumps(arguments))]
    for row in rows:
        row["messages"][1]["content"] = ""
    if not any("Brill" in by_transformers(loaded, row) for row in rows):
        with pytest.raises(RequestError, match=r"leaves out 'tool_calls'|the chat template fails"):
            encoded(loaded, rows[0])
        return
    from_mapping, from_text = (encoded(loaded, row) for row in rows)
    assert from_mapping == from_text
    text, (called, answered), _, stops = from_mapping
    assert re.search(r"(?s)tide.*port.*Brill", called)
    assert not re.search(r"\\\"|\{'port", called)
    assert any(stop in called.partition("Brill")[2] for stop in stops)
    assert "Three metres." in answered
    assert "3 m" in text
    assert "3 m" not in called + answered


@every(NAMES)
def test_reasoning_is_learnt_or_named(name):
    turns = [user("When?"), assistant("At nine.", reasoning_content="Summer hours.")]
    _, learnt, warnings, _ = encoded(tokenizer_of(name), {"messages": turns})
    assert ("Summer hours." in "".join(learnt)) != any("reasoning" in warning for warning in warnings)


@every([name for name in NAMES if name.endswith("_training")])
def test_the_tags_are_followed_and_are_found_without_them(name):
    loaded, rows = tokenizer_of(name), [{"messages": TURNS}, call_and_answer({"port": "Brill"})]
    rows[1]["messages"][1]["content"] = ""
    for row in rows if "Brill" in by_transformers(loaded, rows[1]) else rows[:1]:
        _, learnt, _, _ = encoded(loaded, row)
        if "To Brill" in by_transformers(loaded, rows[0]):
            theirs = loaded.apply_chat_template(
                row["messages"], tools=row.get("tools"), return_assistant_tokens_mask=True
            )
            masked = zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
            assert learnt == stretches([token if mask else -100 for token, mask in masked], loaded.decode)
        _, found, _, _ = encoded(tokenizer_of(name, tags=False), row)
        assert list(map(generated, found)) == list(map(generated, learnt))


def generated(stretch):
    return NOT_GENERATED.sub("", stretch.strip())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nSummer.\n</think>\n\nAt nine.<|im_end|>"),
        ("qwen3_5_think", "Summer.\n</think>\n\nAt nine.<|im_end|>"),
        ("qwen3_5_nothink", "Summer.\n</think>\n\nAt nine.<|im_end|>"),
    ],
)
def test_reasoning_is_learnt_alike_from_the_content_and_from_its_own_key(name, expected):
    for answer in (assistant("<think>\nSummer.\n</think>\n\nAt nine."), assistant("At nine.", reasoning="Summer.")):
        assert encoded(tokenizer_of(name), {"messages": [user("When?"), answer]})[1:3] == ([expected], [])


def test_the_line_end_of_a_heading_is_not_taken_for_the_answers_own():
    _, learnt, _, _ = encoded(tokenizer_of("gemma4_v10"), {"messages": [user("When?"), assistant("\nAt nine.")]})
    assert learnt == ["At nine.<turn|>"]


def test_text_that_the_template_joins_to_the_next_answer_needs_no_stop():
    row = call_and_answer({"port": "Brill"})
    row["messages"][1]["content"] = "Looking."
    _, learnt, warnings, _ = encoded(tokenizer_of("gemma4_v5"), row)
    assert (learnt[-1], warnings) == ("Looking.Three metres.<turn|>", [])
