"""What the first release documented is still there, and a `model.py` that it wrote still trains."""

import json
import runpy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from interface import REQUIRED, describe
from region_cases import distance, loss_of

import comet_graph

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = {
    name: arguments
    for name, arguments in json.loads((FIXTURES / "interface_v1.json").read_text()).items()
    if not name.startswith(("rt.", "op.", "kernel "))  # internal
}


def breaks(released, now):
    """Names, optional arguments and choices may be added, and a required argument may get a default."""
    for name, arguments in released.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        for key, entry in now[name].items():
            if key not in arguments and entry["default"] == REQUIRED:
                yield f"{name} now requires {key}"
        for key, old in arguments.items():
            if (new := now[name].get(key)) is None:
                yield f"{name} has lost {key}"
            elif (old["position"], old["kind"]) != (new["position"], new["kind"]):
                yield f"{name} takes {key} in another way"
            elif old["default"] not in (REQUIRED, new["default"]):
                yield f"{name} has another default for {key}"
            elif new["choices"] and not (old["choices"] and set(old["choices"]) <= set(new["choices"])):
                yield f"{name} has fewer choices for {key}"


def test_names_signatures_and_flags_only_grow():
    assert list(breaks(RELEASED, describe())) == []


@pytest.mark.parametrize("change", [{"position": 0}, {"default": "'none'"}, {"default": REQUIRED}, {"choices": ["x"]}])
def test_a_break_is_noticed(change):
    name = "comet_graph.rewrite"
    changed = RELEASED[name] | {"out": RELEASED[name]["out"] | change}
    assert len(list(breaks(RELEASED, RELEASED | {name: changed}))) == 1


def test_a_released_model_with_every_kernel_gives_its_recorded_answers():
    source = FIXTURES / "kernels_v1" / "model.py"
    net, answers = (
        runpy.run_path(str(source))["Model"](),
        safetensors.torch.load_file(source.with_name("answers.safetensors")),
    )
    wanted = {name: answers[f"gradient {name}"] for name, _ in net.named_parameters()}

    def gradients():
        net.zero_grad()
        torch.manual_seed(0)
        outputs = dict(zip(net.output_names, net(answers["x"]), strict=True))
        torch.testing.assert_close(outputs, {name: answers[f"output {name}"] for name in outputs}, rtol=1e-4, atol=1e-4)
        loss_of(tuple(outputs.values())).backward()
        return {name: weight.grad for name, weight in net.named_parameters()}

    with comet_graph.exact(net):
        torch.testing.assert_close(gradients(), wanted, rtol=1e-3, atol=1e-3)
    assert distance(gradients(), wanted) < 0.2
