"""A decoder in bfloat16, for which a GPU has its own paths through the head, the masks, the norms and the rotation."""

import copy

import pytest
import torch
from wrap_cases import gradients, tokens

import comet_graph


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_padded_decoder_with_a_window_is_as_near_to_float32_as_the_plain_one(device):
    transformers = pytest.importorskip("transformers")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.MistralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, sliding_window=9)
    module = transformers.MistralForCausalLM(config).train().to(device, torch.bfloat16)
    inputs = tokens(2, 40, 300) | {"attention_mask": torch.arange(40) < torch.tensor([[40], [35]])}
    inputs = {name: x.to(device) for name, x in inputs.items()} | {"use_cache": False}
    exact, plain = gradients(copy.deepcopy(module).float(), inputs), gradients(module, inputs)
    found = gradients(comet_graph.wrap(module, outputs=["loss"], policy="lossless"), inputs)
    for name, want in exact.items():
        assert (found[name] - want).norm() < 2 * (plain[name] - want).norm(), name
