"""Made-up conversations, and a tokenizer that spells everything but its marks in bytes."""

from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

PROMPT = "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<stop>{% endfor %}" + PROMPT
CALLS = (
    "{% if tools %}<turn>tools:{{ tools | tojson }}<stop>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<stop>{% endfor %}" + PROMPT
)
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": PARAMETERS}}]


def byte_tokenizer(marks, eos="<eos>"):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", "<bos>", *marks])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, bos_token="<bos>")


def user(text, **others):
    return {"role": "user", "content": text, **others}


def assistant(text, **others):
    return {"role": "assistant", "content": text, **others}


def call(arguments, name="tide"):
    return {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}


def call_and_answer(arguments):
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "3 m"}
    turns = [user("How high?"), assistant(None, tool_calls=[call(arguments)]), result, assistant("Three metres.")]
    return {"messages": turns, "tools": TOOLS}


def stretches(labels, decode):
    """The runs of labelled tokens, as text."""
    return [decode(list(run)) for labelled, run in groupby(labels, lambda label: label != -100) if labelled]
