"""The byte format stays as docs/codec-format.md describes it."""

import struct
from pathlib import Path

import pytest
import torch
from codec_cases import assert_same, using
from safetensors.torch import load_file

from comet_graph import codec
from comet_graph.codec import CODERS, Grid, Packed, Symbols, Window, cpu, reference
from comet_graph.codec.layout import layout_of
from comet_graph.codec.packed import Buffer

pytestmark = pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])


@pytest.mark.parametrize("coder", CODERS)
def test_version_1_still_decodes(backend, coder):
    """The fixture has exceptions, a far anchor, a flipped channel, a sparse chunk and a raw one with padding."""
    saved = load_file(Path(__file__).parents[1] / "data" / "codec_v1.safetensors")
    expected, grid = saved["decoded"], Grid(saved["step"], saved["origin"], Symbols.SPLIT, 2.0, seed=5)
    layout = layout_of(expected.shape, expected.stride(), True)
    with using(backend):
        assert_same(codec.decode(Packed(Buffer(saved[coder]), layout, expected.dtype, grid, coder, 1)), expected)


def test_a_small_chunk_spelled_out(backend):
    x = torch.tensor([5.0, 6.0, 7.0, 8.0] * 8)
    directory = 1
    header = 3 << 8 | 2 << 23 | 3 << 26 | 0 << 31  # centre 3; 2 planes of modes, 3 of anchors; nothing far
    modes = [0, 1]  # block 0 has width 2; the others are padding
    anchors = [0xFFFFFFFE, 0, 0xFFFFFFFF]  # zigzag(5 - 3) = 4 for block 0, zigzag(0 - 3) = 5 for the others
    residuals = [0xAAAAAAAA, 0xCCCCCCCC]  # 0, 1, 2, 3, 0, ...
    with using(backend):
        data = codec.compress(x, 0.5).buffer.data
    assert bytes(data.tolist()) == struct.pack("<9I32x", directory, header, *modes, *anchors, *residuals)


def test_masks_and_offsets_spelled_out(backend):
    window = Window((8,), (4,), (4,), (0,), (1,))
    with using(backend):
        assert codec.pack_mask(torch.tensor([1.0, 0.0, -1.0, 2.0])).words.tolist() == [0b1001]
        assert codec.pack_offsets(torch.tensor([[[1, 7], [2, 4]]]), window).words.tolist() == [0b0011, 0b0110]
