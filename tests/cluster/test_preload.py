import subprocess
import sys

import pytest

PRETEND_GPU = """
import os, traceback, torch

def touched(*_):
    print("".join(traceback.format_stack(limit=6)))

def available():
    if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        touched()
    return True

torch.cuda.is_available, torch.cuda.device_count, torch.cuda._lazy_init = available, lambda: 1, touched
import sys, launcher.cluster.preload as preload
print("not imported:", [name for name in preload._MODULES if name not in sys.modules])
"""


@pytest.mark.slow
def test_the_forkserver_imports_everything_and_would_leave_a_gpu_alone():
    done = subprocess.run([sys.executable, "-c", PRETEND_GPU], capture_output=True, text=True, timeout=200)
    assert done.stdout == "not imported: []\n", done.stdout + done.stderr
