"""Captures the inputs of convolutions and linear layers in a plain training step, with what tells their noise."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from comet_graph.errors import CometError
from comet_graph.measure.plain import Plain
from comet_graph.measure.plain_program import Instruction
from comet_graph.measure.workload import Workload, gradients, squared_norm, variances

BATCHES = 3  # for the gradients' variance; the last one is captured
_WEIGHTED = ("conv", "conv_transpose", "linear")


@dataclass
class Use:
    """A layer that reads an activation."""

    instruction: Instruction
    weight: Tensor
    grad: Tensor | None = None  # of the layer's output
    variance: float | None = None  # of the weight's gradient; None for a weight that is frozen or computed

    def noise_share(self, error: Tensor) -> float | None:
        """The weight's gradient is linear in the input, so the input's error alone gives the gradient's."""
        if self.grad is None or self.variance is None:
            return None
        weight = self.weight.detach().float().requires_grad_()
        (output,) = self.instruction.run([error, weight], training=True)
        return squared_norm(torch.autograd.grad(output, weight, self.grad.float())[0]) / self.variance


@dataclass
class Activation:
    name: str
    value: Tensor  # contiguous float32
    uses: list[Use] = field(default_factory=list)

    def noise_share(self, error: Tensor) -> float | None:
        """The largest among the weights that read this value."""
        return max((share for use in self.uses if (share := use.noise_share(error)) is not None), default=None)


def capture(net: nn.Module, work: Workload, batch: int) -> list[Activation]:
    """Leaves out the model's own inputs, which the caller holds anyway."""
    plain = Plain(net).train()
    found: dict[str, Activation] = {}

    def observe(instruction: Instruction, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        name = str(instruction.inputs[0]) if instruction.inputs else ""
        if instruction.operator not in _WEIGHTED or name in plain.input_names or not outputs[0].requires_grad:
            return
        use = Use(instruction, inputs[1])
        outputs[0].register_hook(lambda grad: setattr(use, "grad", grad.clone()))
        found.setdefault(name, Activation(name, inputs[0].detach().float().contiguous())).uses.append(use)

    grads = [gradients(plain, work.batch(batch, number)) for number in range(BATCHES - 1)]
    plain.observer = observe
    spread = variances([*grads, gradients(plain, work.batch(batch, BATCHES - 1))])
    if not found:
        raise CometError("No convolution or linear layer that trains reads an activation, so there is none to study.")
    for activation in found.values():
        if not activation.value.isfinite().all():
            raise CometError(f"{activation.name!r} holds NaN or infinities on this data. Check the data's range.")
        for use in activation.uses:
            use.variance = spread.get(str(use.instruction.inputs[1]))
    return list(found.values())
