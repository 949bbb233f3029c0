"""Ask a model the questions of chats.jsonl: `python examples/tutorial/ask.py MODEL`."""

import json
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
for line in Path(__file__).with_name("chats.jsonl").read_text().splitlines():
    question = json.loads(line)["messages"][0]
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    print(question["content"], "->", tokenizer.decode(answer, skip_special_tokens=True))
