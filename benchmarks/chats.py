"""Chats of very unequal length, cut from the text of Python's help topics."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics

# The words of a turn are log-normal: a median, the deviation of the logarithm, and a limit.
QUESTION, ANSWER = (25, 1.0, 200), (50, 1.0, 400)
# The model's own template, with the tags that make both trainers learn just the answer and its stop token.
TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn['role'] + '\n' }}"
    "{% if turn['role'] == 'assistant' %}{% generation %}{{ turn['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ turn['content'] + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_chats(path: Path, count: int, pairs: bool) -> None:
    words, draws = " ".join(topics[name] for name in sorted(topics)).split(), random.Random(0)

    def turn(role: str, median: int, deviation: float, most: int) -> list[dict[str, str]]:
        length = min(most, max(2, round(median * draws.lognormvariate(0, deviation))))
        start = draws.randrange(len(words) - length)
        return [{"role": role, "content": " ".join(words[start : start + length])}]

    with path.open("w") as file:
        for _ in range(count):
            prompt, chosen, rejected = turn("user", *QUESTION), turn("assistant", *ANSWER), turn("assistant", *ANSWER)
            row = {"prompt": prompt, "chosen": chosen, "rejected": rejected} if pairs else {"messages": prompt + chosen}
            file.write(json.dumps(row) + "\n")
