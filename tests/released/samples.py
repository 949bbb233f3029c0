"""What the first release, commit ceaa328, shipped and wrote. Never write these samples again.

It ran in /FOLDER, and /PYTHON stands for its interpreter. The jobs were taken by an `sbatch` that only printed an id.
"""

import json
import shutil
import sys
from pathlib import Path

RELEASED = Path(__file__).parents[1] / "data_files/released"
WORDS = [
    "model.config.hidden_size=8",
    "model.config.intermediate_size=6",
    "model.config.num_hidden_layers=2",
    "model.config.num_attention_heads=2",
    "model.config.num_key_value_heads=1",
    "model.config.tie_word_embeddings=true",
    "data.path=text.txt",
    "data.seq_len=8",
    "train.global_batch=4",
    "cluster.device=cpu",
]
"""What each sample was launched with, beside its layout and its steps."""


def unpack(name, folder):
    """A copy of a sample in `folder`, as if the release had run there."""
    shutil.copy(RELEASED / "text.txt", folder)
    copy = shutil.copytree(RELEASED / name, folder / name)
    for path in copy.rglob("*"):
        if path.suffix in (".yaml", ".json", ".sh") and "checkpoints" not in path.parts:
            path.write_text(path.read_text().replace("/FOLDER", str(folder)).replace("/PYTHON", sys.executable))
    return copy


def released_losses():
    """Of the four steps that the release took when it resumed the sample `run` itself."""
    return json.loads((RELEASED / "losses.json").read_text())
