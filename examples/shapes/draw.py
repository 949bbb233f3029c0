"""Draw coloured shapes into images/SPLIT/SHAPE/, and write chats about those to train on: `python draw.py`."""

import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

SHAPES, COLOURS = ("circle", "square", "triangle"), ("red", "green", "blue")
QUESTION = "What is this?"


def drawn(shape: str, colour: str) -> Image.Image:
    width, height, radius = random.randint(200, 256), random.randint(200, 256), random.randint(50, 80)
    x, y = random.randint(radius, width - radius), random.randint(radius, height - radius)
    image = Image.new("RGB", (width, height), "white")
    if shape == "circle":
        ImageDraw.Draw(image).circle((x, y), radius, fill=colour)
    else:
        ImageDraw.Draw(image).regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    return image


def chat(question: list[dict], answer: str) -> str:
    return json.dumps({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})


if __name__ == "__main__":
    random.seed(0)
    chats = [chat([{"type": "text", "text": "What can you name?"}], "Circles, squares and triangles.")]
    for split, copies in (("train", 5), ("validation", 1)):
        for number, colour, shape in itertools.product(range(copies), COLOURS, SHAPES):
            path = Path("images", split, shape, f"{colour}_{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            drawn(shape, colour).save(path)
            if split == "train":
                question = [{"type": "image", "path": path.as_posix()}, {"type": "text", "text": QUESTION}]
                chats.append(chat(question, f"Shape: {shape}. Colour: {colour}."))
    Path("chats.jsonl").write_text("\n".join(chats) + "\n")
