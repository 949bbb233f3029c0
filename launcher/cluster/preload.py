"""What the forkserver imports once, so that no rank has to. Nothing here may touch CUDA."""

import gc
import os
from contextlib import suppress
from importlib import import_module

_MODULES = (
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.pipelining",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "launcher.cluster.rank",
    "launcher.start.rank",
    "launcher.training.warm",
)

# Libraries call `torch.cuda.is_available()` as they are imported. By default that starts the CUDA driver, which a
# forked process then cannot use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

for _module in _MODULES:
    # A rank that needs a broken module imports it again, and then has a way to report the error.
    with suppress(Exception):
        import_module(_module)

# The collector would otherwise write to every object, and each rank would copy all these pages.
gc.freeze()
