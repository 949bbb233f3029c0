"""Record runs of low and high beeps into clips/, with their transcripts: `python beep.py`."""

import itertools
from pathlib import Path

import numpy as np
import soundfile

RATE, HERTZ = 22050, {"low": 300, "high": 1500}

Path("clips").mkdir(exist_ok=True)
time, lines = np.arange(RATE // 2) / RATE, ["file_name,text"]
for words in sorted(words for count in (1, 2) for words in itertools.product(HERTZ, repeat=count)):
    beeps = [0.3 * np.sin(2 * np.pi * HERTZ[word] * time) * (time < 0.3) for word in words]
    name = f"{'_'.join(words)}.flac"
    soundfile.write(f"clips/{name}", np.concatenate(beeps), RATE)
    lines.append(f"{name},{' '.join(words)}")
Path("clips/metadata.csv").write_text("\n".join(lines) + "\n")
