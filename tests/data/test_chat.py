from itertools import groupby

import pytest
from transformers import AutoTokenizer

from launcher.data import Chat
from launcher.data.conversations import MOST_TURNS


def turns(*contents):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]


def taught(dataset, decode):
    """The runs of labelled tokens in the first sample, as text."""
    runs = groupby(dataset.take(0, 1).labels[0].tolist(), lambda label: label != -100)
    return [decode(list(run)) for labelled, run in runs if labelled]


@pytest.fixture
def taught_by(work, small_tokenizer):
    tokenizer = AutoTokenizer.from_pretrained(small_tokenizer)

    def run(template, messages):
        work.write("c.jsonl", [{"messages": messages}])
        dataset = work.open("c.jsonl", kind="chat", tokenizer=small_tokenizer, chat_template=work.write("t", template))
        return taught(dataset, tokenizer.decode)

    return run


def test_smollm2_learns_its_own_turns_and_to_end_them(work):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    messages = turns("Say: assistant 😀", "assistant 😀", "Say: assistant 😀", "No.")
    dataset = work.open(work.write("c.jsonl", [{"messages": messages}]), kind="chat", tokenizer=name, vocab_size=49152)
    assert taught(dataset, tokenizer.decode) == ["assistant 😀<|im_end|>", "No.<|im_end|>"]
    assert dataset.chat == Chat(tokenizer.chat_template, [tokenizer.convert_tokens_to_ids("<|im_end|>")])

    samples = dataset.take(0, 1)
    input_ids = samples.input_ids[0, : samples.lengths[0]].tolist()
    assert input_ids == tokenizer.apply_chat_template(messages)["input_ids"]
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert input_ids[: (samples.labels[0] != -100).argmax()] == prompt


PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
TEMPLATES = {
    "plain": ("{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>\n{% endfor %}" + PROMPT, None),
    "trims": ("{% for m in messages %}[{{ m.role }}]{{ m.content | trim | lower }}<|end|>{% endfor %}" + PROMPT, None),
    "closes the conversation": (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% else %}</s>{% endif %}",
        None,
    ),
    "has no generation prompt": ("{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}", None),
    "moves text to the last question": (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'user' and loop.revindex <= 2 %}RULES{% endif %}"
        "{{ m.content }}<|end|>{% endfor %}" + PROMPT,
        None,
    ),
    "thinks in the last turn only": (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}"
        "{{ m.content }}<|end|>{% endfor %}" + PROMPT,
        ["b<|end|>", "<think></think>d<|end|>"],
    ),
    "ends turns with a line end": (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}",
        ["b\n", "d\n"],
    ),
    "has generation tags": (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}{{ m.content }}!"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}",
        ["b!", "d!"],
    ),
}


@pytest.mark.parametrize("habit", TEMPLATES)
def test_assistant_turns_are_found_in_a_template_that(taught_by, habit):
    template, expected = TEMPLATES[habit]
    assert taught_by(template, turns("b", "b", "d", "d")) == (expected or ["b<|end|>", "d<|end|>"])


def test_tool_calls_are_taught_or_else_refused(work, taught_by, small_tokenizer):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look"}}]}
    messages = [*turns("a"), call, {"role": "tool", "content": "rain"}, {"role": "assistant", "content": "wet"}]
    calls = "{% for call in m.tool_calls %}<{{ call.function.name }}>{% endfor %}"
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + calls + "<|end|>{% endfor %}"
    assert taught_by(template, messages) == ["<look><|end|>", "wet<|end|>"]
    work.write("t", template.replace(calls, ""))
    message = work.refusal("c.jsonl", kind="chat", tokenizer=small_tokenizer, chat_template="t")
    assert "c.jsonl, line 1: the chat template leaves out 'tool_calls'" in message


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.jsonl", [{"messages": turns("hi", "yo")}]),
        ("c.jsonl", [turns("hi", "yo")]),
        ("c.jsonl", [{"Messages": [{"Role": "User", "Content": "hi"}, {"ROLE": "Assistant ", "content": "yo"}]}]),
        ("c.jsonl", [{"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]}]),
        ("c.jsonl", [{"messages": turns([{"type": "text", "text": "hi"}], "yo")}]),
        ("c.jsonl", [{"instruction": "hi", "input": "", "output": "yo"}]),
        ("c.csv", "Prompt;Completion\nhi;yo\n"),
    ],
)
def test_the_usual_forms_of_a_conversation_agree(work, name, content):
    assert work.texts(work.write(name, content), kind="chat") == ["user: hi\nassistant: yo\n"]
    assert taught(work.open(name, kind="chat"), bytes) == [b"yo\n"]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([*turns("hi"), {"role": "asistant", "content": "yo"}], "line 2, turn 2: 'asistant' is not a role"),
        (turns("hi", None), "line 2, turn 2: 'content' is null"),
        (turns([{"type": "image"}], "yo"), "line 2: a turn has an image, and this run reads text alone"),
        (["hi", "yo"], "line 2, turn 1: 'hi' has no role"),
        ({"role": "user"}, "line 2: the conversation is {'role': 'user'}, not a list"),
        (turns(*"a" * (MOST_TURNS + 1)), "line 2: 1,001 turns are more than the limit"),
    ],
)
def test_a_bad_conversation_is_named(work, messages, expected):
    work.write("c.jsonl", [{"messages": turns("hi", "yo")}, {"messages": messages}])
    assert expected in work.refusal("c.jsonl", kind="chat")


def test_a_conversation_without_an_answer_is_counted(work):
    work.write("c.jsonl", [{"messages": turns("hi", "yo")}, {"messages": turns("hi")}])
    assert "c.jsonl: 1 of 2 rows with nothing to learn from" in work.open("c.jsonl", kind="chat").notes


def test_a_missing_or_failing_template_is_refused(work, small_tokenizer):
    settings = {"path": work.write("c.jsonl", [turns("hi", "yo")]), "kind": "chat", "tokenizer": small_tokenizer}
    assert "has no chat template" in work.refusal(**settings)
    assert "gone.jinja: cannot be read" in work.refusal(**settings, chat_template="gone.jinja")
    work.write("t", "{{ raise_exception('a system turn must come first') }}")
    assert "line 1: the chat template fails on this conversation: a system" in work.refusal(
        **settings, chat_template="t"
    )
