import os

import pytest

collect_ignore = ["data_files"] if "LAUNCHER_TEST_DEVICE" in os.environ else ["data_files", "gpu"]


def pytest_sessionstart():
    if os.environ.get("LAUNCHER_TEST_DEVICE") == "cuda":
        import torch

        if not torch.cuda.device_count():
            why = "none is visible" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
            pytest.exit(f"these tests need a GPU, and {why}. `make test` runs on CPUs.", returncode=1)


@pytest.fixture(scope="session", autouse=True)
def _apart_from_this_machine(tmp_path_factory):
    """Tests leave the user's token cache alone, and do not join the Slurm or torchrun job they were started in."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAUNCHER_DATA_CACHE", str(tmp_path_factory.mktemp("token_cache")))
        for name in list(os.environ):
            if name.startswith("SLURM_") or name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
                patch.delenv(name)
        # With no config, Slurm's commands would look for a controller on the network.
        (no_cluster := tmp_path_factory.mktemp("slurm") / "slurm.conf").touch()
        patch.setenv("SLURM_CONF", str(no_cluster))
        yield
