import pytest

from launcher.testing import assert_parity


@pytest.mark.parametrize("layout", ["parallel.dp=1", "parallel.mp=2 parallel.pp=2", "parallel.sharding=2"])
def test_matches_one_process(layout):
    assert_parity("plugins.tiled_mlp.tiles=3", *layout.split(), plugin="tiled_mlp")
