"""Machine code of our own for the CPU: a kit that writes LLVM IR for Numba to compile, and kernels that beat PyTorch's.

Numba loads slowly, so it is imported only once a kernel is called. The codec's CPU back end uses the same kit.
"""

from comet_graph.native.activations import Activation, activate, activation_gradient, suits_kernel
from comet_graph.native.depthwise import depthwise_gradient

__all__ = ["Activation", "activate", "activation_gradient", "depthwise_gradient", "suits_kernel"]
