"""Talk to an export with nothing but what its folder holds: `python ask.py MODEL`."""

import json
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
rows = [json.loads(line) for line in Path(__file__).with_name("chats.jsonl").read_text().splitlines()]
tools = next(row["tools"] for row in rows if "tools" in row)


def reply(messages: list[dict], tools: list[dict] | None = None) -> str:
    prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    print(messages[-1]["content"], "->", tokenizer.decode(answer))
    return tokenizer.decode(answer, skip_special_tokens=True)


reply([{"role": "user", "content": "Who are you?"}])

# Neither this town nor this time is in the training data.
messages = [{"role": "user", "content": "When is the next ferry to Calais?"}]
call = json.loads(reply(messages, tools).removeprefix("<tool_call>").removesuffix("</tool_call>"))
messages += [{"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}]
reply([*messages, {"role": "tool", "content": "8:20"}], tools)
