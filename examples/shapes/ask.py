"""Show an export the images that it was not trained on: `python ask.py MODEL`."""

import sys
from pathlib import Path

from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained(sys.argv[1])
processor = AutoProcessor.from_pretrained(sys.argv[1])

for path in sorted(Path("images/validation").glob("*/*.png")):
    question = [{"type": "image", "path": str(path)}, {"type": "text", "text": "What is this?"}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    answer = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    print(f"{path.parent.name}/{path.name} ->{processor.decode(answer)}")
