import pytest

from launcher.config import compose
from launcher.data import Chat, open_dataset
from launcher.errors import RequestError
from tests.data.chats import CALLS, PLAIN, PROMPT, TOOLS, assistant, byte_tokenizer, call, call_and_answer, user

ONE = {"messages": [user("When?"), assistant("At nine.")]}
TWO = {"messages": [user("Where?"), assistant("Brill."), *ONE["messages"]]}
CALLED = ['tide{"port": "Brill"}<stop>', "Three metres.<stop>"]


def test_a_reply_is_learnt_through_the_second_of_two_marks(read, work):
    byte_tokenizer(["<turn>", "<stop>", "<done>"], eos="<stop>").save_pretrained("own")
    template = PLAIN.replace("<stop>", "{{ '<done>' if m.role == 'assistant' }}<stop>")
    found = read(ONE, template, tokenizer="own")
    assert found.learnt == ["At nine.<done><stop>"]
    assert found.dataset.chat == Chat(template, [259])


def test_a_reply_that_only_the_next_turn_ends_gets_that_token(read):
    template = "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}{% endfor %}"
    found = read(TWO, template + "{{ '<bot>' if add_generation_prompt }}")
    assert found.learnt == ["Brill.<user>", "At nine.<user>"]
    assert "<user> is added after the last (1 row" in found.warnings[0]


@pytest.mark.parametrize(
    ("template", "learnt"),
    [
        (PLAIN.replace("<stop>", "[END]\n").replace("<turn>", ""), "At nine.[END]"),
        (PLAIN.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"), "At nine."),
    ],
)
def test_a_reply_with_no_stop_token_is_named(read, template, learnt):
    found = read(ONE, template)
    assert (found.learnt[-1], found.dataset.chat.stop_token_ids) == (learnt, [])
    assert found.warnings[0].startswith("a reply is learnt with no special token to stop it (1 row")


@pytest.mark.parametrize("arguments", [{"port": "Brill"}, '{"port": "Brill"}', '"{\\"port\\": \\"Brill\\"}"'])
def test_arguments_reach_a_template_that_needs_a_mapping(read, arguments):
    assert read(call_and_answer(arguments), CALLS).learnt == CALLED


@pytest.mark.parametrize("written", ["c.function.arguments", "'' + c.function.arguments"])
def test_arguments_reach_a_template_that_needs_text(read, written):
    template = CALLS.replace("c.function.arguments | tojson", written)
    assert read(call_and_answer({"port": "Brill"}), template).learnt == CALLED


def test_arguments_that_are_no_json_are_refused(read):
    with pytest.raises(RequestError, match="line 1: the arguments 'port=Brill' are not a JSON object"):
        read(call_and_answer("port=Brill"), CALLS)


def test_a_stop_token_inside_the_arguments_does_not_end_the_call(read):
    assert read(call_and_answer({"port": "<stop>!"}), CALLS).learnt[0] == 'tide{"port": "<stop>!"}<stop>'


@pytest.mark.parametrize(
    "rule",
    [
        "m.role == 'tool' and not loop.previtem.tool_calls",
        "m.tool_calls and m.tool_calls[0].function.name not in tools | map(attribute='function.name')",
        "loop.last and m.content != 'Three metres.' and messages[0].content == 'How high?'",
        "m.role == 'user' and not m.content.endswith(('?', '4'))",
    ],
)
def test_a_sound_conversation_passes_a_template_that_rejects_altered_copies(read, rule):
    check = "{% if " + rule + " %}{{ raise_exception('no') }}{% endif %}"
    found = read(call_and_answer({"port": "Brill"}), CALLS.replace("in messages %}", "in messages %}" + check))
    assert (found.learnt, found.warnings) == (CALLED, [])


def test_text_that_looks_like_a_marker_or_is_escaped_keeps_its_place(read):
    odd = "\U00100000\U00100003 assistant"
    found = read({"messages": [user(odd), assistant(odd), user("b"), assistant("b")]})
    assert (found.learnt, found.warnings) == ([odd + "<stop>", "b<stop>"], [])
    escaping = PLAIN.replace("m.content", "m.content | tojson(ensure_ascii=true)")
    found = read({"messages": [user("é\nb"), assistant("é\nc")]}, escaping)
    assert (found.learnt, found.warnings) == (['\\u00e9\\nc"<stop>'], [])


def leaving_out(written):
    return PLAIN.replace("m.content", written)


@pytest.mark.parametrize(
    ("template", "row", "what"),
    [
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            ONE | {"system": "Be brief."},
            "the text of a system turn",
        ),
        (
            leaving_out("m.content.rpartition('</think>')[2]"),
            {"messages": [user("When?"), assistant("<think>Hm.</think>At nine.")]},
            "the reasoning of a turn",
        ),
        (PLAIN, {"messages": [user("When?"), assistant("Nine.", reasoning="Hm.")]}, "the reasoning of a turn"),
        (
            leaving_out("m.content[:12]"),
            {"messages": [user("When does the ferry leave?"), assistant("Nine.")]},
            "some words of the text of a user turn",
        ),
        (PLAIN, ONE | {"tools": TOOLS}, "'tools'"),
        (CALLS.replace("in messages", "in messages if m.role != 'tool'"), call_and_answer({}), "a tool's result"),
        (CALLS.replace("c.function.arguments | tojson", "''"), call_and_answer({}), "the arguments of tool calls"),
        (
            CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            {"messages": [user("Both?"), assistant("", tool_calls=[call({}), call({})])]},
            "a tool call",
        ),
        (PLAIN, ONE | {"chat_template_kwargs": {"mood": "calm"}}, "'mood' of 'chat_template_kwargs'"),
    ],
)
def test_what_a_template_leaves_out_is_counted_with_its_first_place(read, template, row, what):
    (warning,) = read([ONE, row, row], template).warnings
    assert warning.startswith(f"the chat template leaves out {what} (2 rows, first at c.jsonl, line 2)")


def test_a_role_that_a_template_passes_over_gets_its_common_name(read):
    template = PLAIN.replace("in messages", "in messages if m.role != 'developer'")
    found = read({"messages": [{"role": "developer", "content": "Be brief."}, *ONE["messages"]]}, template)
    assert found.text.startswith("<turn>system:Be brief.<stop>")
    assert found.warnings == []


def test_a_row_may_set_the_templates_variables(read):
    assert read(ONE | {"chat_template_kwargs": {"mood": "calm"}}, "{{ mood }}" + PLAIN).text.startswith("calm<turn>")


def test_what_the_generation_prompt_opens_is_not_learnt(read):
    template = PLAIN.replace(PROMPT, PROMPT.replace(":", ":<think>"))
    row = {"messages": [user("When?"), assistant("<think>Hm.</think>At nine.")]}
    assert read(row, template).learnt == ["Hm.</think>At nine.<stop>"]
    assert read(row, PLAIN).learnt == ["<think>Hm.</think>At nine.<stop>"]


def test_a_template_sees_the_same_day_on_every_day(read):
    template = "  {% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %A, 100%%') }}{% endif %}" + PLAIN
    assert read(ONE, template).text.startswith("01 Jan 2025, Wednesday, 100%<turn>")
    assert read(ONE, template, chat_date="2026-03-09").text.startswith("09 Mar 2026, Monday, 100%<turn>")
    with pytest.raises(RequestError, match=r"data\.chat_date: cannot be 'soon'"):
        read(ONE, template, chat_date="soon")


def test_the_turns_rendered_grow_in_step_with_the_conversation(read, monkeypatch):
    from launcher.data.template import Template

    render, turns_rendered = Template.render, []

    def counting(self, turns, *args, **options):
        turns_rendered.append(len(turns))
        return render(self, turns, *args, **options)

    monkeypatch.setattr(Template, "render", counting)
    assert len(read({"messages": ONE["messages"] * 200}, seq_len=9000).learnt) == 200
    assert sum(turns_rendered) < 3 * 400


def test_a_mixture_is_served_with_the_template_of_its_largest_share(work, marked_tokenizer):
    folder, tokenizer = marked_tokenizer
    other = PLAIN.replace("<stop>", "<done>")
    for name, content in [("c.jsonl", [ONE]), ("a.jinja", PLAIN), ("b.jinja", other), ("d.txt", "words")]:
        work.write(name, content)
    chats = "{path:c.jsonl,kind:chat},{path:c.jsonl,kind:chat,chat_template:b.jinja,weight:2,columns:{system:null}}"
    keys = [
        f"model.tokenizer={folder}",
        "data.chat_template=a.jinja",
        f"data.mixture=[{{path:d.txt,weight:9}},{chats}]",
    ]
    dataset = open_dataset(compose(keys), 300)
    assert dataset.chat == Chat(other, [tokenizer.convert_tokens_to_ids("<done>")])
    assert [len(report.warnings) for report in dataset.reports] == [0, 1, 0]
    assert work.open("d.txt").chat is None
