"""Plans for samples that are too large to take whole: random U-Nets against plain PyTorch."""

import pytest
import torch
from region_cases import distance, gradients
from tile_cases import force_tiles, random_unet

import comet_graph
from comet_graph.runtime.steps import forward

pytestmark = pytest.mark.filterwarnings("ignore:.*folded")


@pytest.fixture
def tilings(monkeypatch):
    found, tiling_for = [], forward.tiling_for
    monkeypatch.setattr(forward, "tiling_for", lambda *given: found.append(tiling_for(*given)) or found[-1])
    return found


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("seed", range(12))
def test_tiled_networks_match_plain_pytorch(tmp_path, monkeypatch, tilings, seed, budget):
    force_tiles(monkeypatch, 6)
    twin, rows = random_unet(seed), 1 + seed % 2
    plain, x = twin.plain(), twin.batch(size=rows)
    wanted = gradients(plain, x)
    net = twin.rewrite(tmp_path, batch=rows, memory_budget=budget, error_bounds={"*": 1e-4})
    with comet_graph.exact(net):
        assert distance(gradients(net, x), wanted) < 1e-4
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)
    assert distance(gradients(net, x), wanted) < 3e-3
    for tiling in tilings:  # the enlarged and joined values are the largest, and never exist whole
        joined = [step.output for step in tiling.region.steps if step.kernel == "concat"]
        assert not set(joined) & set(tiling.region.outputs)
    assert max(tiling.tiles_per_sample for tiling in tilings) >= 3
