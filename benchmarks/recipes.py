"""The recipes of docs/trainer.md, on the CPU: each library with its own checkpointing, and then with `wrap` added.

    python benchmarks/recipes.py trainer trl diffusers monai
    python benchmarks/recipes.py start

The models are made from small configurations, so nothing is downloaded. A peak is that of one forward and backward
pass by PyTorch's allocator, without the weights. `start` times the first two steps of a narrow decoder of 32 layers.
"""

import contextlib
import functools
import random
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import comet_graph


class Run:
    """One side of a comparison."""

    def __init__(self, is_wrapped: bool, tiny: bool = False) -> None:
        self.is_wrapped, self.tiny, self.steps = is_wrapped, tiny, 7 if is_wrapped and not tiny else 2
        self.peaks: list[int] = []
        self.losses: list[float] = []
        self.model: Any = None
        torch.manual_seed(0)
        random.seed(0)

    def prepare(self, model: nn.Module, **options: Any) -> Any:
        self.model = comet_graph.wrap(model, **options) if self.is_wrapped else model
        return self.model

    def measure(self, step: Callable[..., Tensor], *given: Any) -> Tensor:
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
        with contextlib.nullcontext() if self.tiny else profiler:
            loss = step(*given)
        self.losses.append(float(loss.detach()))
        if not self.tiny:
            events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
            self.peaks.append(int(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()))
        return loss

    def train(self, loss_of: Callable[[], Tensor]) -> None:
        def step() -> Tensor:
            (loss := loss_of()).backward()
            return loss

        optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        for _ in range(self.steps):
            self.measure(step)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    def train_with(self, trainer: Any) -> None:
        import transformers

        trainer.remove_callback(transformers.PrinterCallback)
        trainer.training_step = functools.partial(self.measure, trainer.training_step)
        trainer.train()

    def options(self) -> dict[str, Any]:
        quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        return quiet | {"max_steps": self.steps, "per_device_train_batch_size": 2 if self.tiny else 4}


def _llama(layers: int, width: int, words: int) -> Any:
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=words, num_hidden_layers=layers, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def _lora() -> Any:
    import peft

    return peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")


def trainer(run: Run, folder: str) -> None:
    import peft
    import transformers

    layers, width, words, length = (1, 64, 64, 16) if run.tiny else (6, 256, 8000, 512)
    model = run.prepare(peft.get_peft_model(_llama(layers, width, words), _lora()), outputs=["loss"])
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(words, (64, length))]
    options = transformers.TrainingArguments(folder, gradient_checkpointing=True, **run.options())
    run.train_with(transformers.Trainer(model, options, train_dataset=rows))


def trl(run: Run, folder: str) -> None:
    import datasets
    import tokenizers
    import transformers
    import trl

    layers, width, words, length = (1, 64, 64, 24) if run.tiny else (6, 256, 1000, 512)
    _llama(layers, width, words).save_pretrained(folder)
    quantised = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantised, device_map="cpu")
    table = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{k}": k for k in range(words)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=table, pad_token="w0", eos_token="w1")
    rows = [{"input_ids": random.choices(range(2, words), k=length - random.randrange(1, 16))} for _ in range(64)]
    with (
        mock.patch("datasets.arrow_dataset.generate_fingerprint", lambda data: "0"),  # fails with some pyarrows
        mock.patch("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", words // 4),  # as for a vocabulary of 128,000
    ):
        data = datasets.Dataset.from_list(rows)
        settings = {"train_dataset": data, "processing_class": tokenizer, "peft_config": _lora()}
        run.train_with(trl.SFTTrainer(run.prepare(model), trl.SFTConfig(folder, **run.options()), **settings))


def diffusers(run: Run, folder: str) -> None:
    import diffusers

    widths, size = ((8,), 8) if run.tiny else ((32, 64, 64), 64)
    down = ["DownBlock2D"] * (len(widths) - 1) + ["AttnDownBlock2D"]
    blocks = {"down_block_types": down, "up_block_types": [name.replace("Down", "Up") for name in reversed(down)]}
    unet = diffusers.UNet2DModel(size, block_out_channels=widths, layers_per_block=1, norm_num_groups=8, **blocks)
    unet.enable_gradient_checkpointing()
    unet, scheduler = run.prepare(unet), diffusers.DDPMScheduler()

    def loss() -> Tensor:
        (images, noise), times = torch.randn(2, 8, 3, size, size), torch.randint(1000, (8,))
        return F.mse_loss(unet(scheduler.add_noise(images, noise, times), times).sample, noise)

    run.train(loss)


def monai(run: Run, folder: str) -> None:
    from monai.data import MetaTensor
    from monai.losses import DiceLoss
    from monai.networks.nets.unet import CheckpointUNet

    widths, size = ((4, 8), 8) if run.tiny else ((16, 32, 64, 128), 64)
    net = run.prepare(CheckpointUNet(3, 1, 2, widths, (2,) * (len(widths) - 1), num_res_units=0 if run.tiny else 2))
    dice = DiceLoss(to_onehot_y=True, softmax=True)

    def loss() -> Tensor:
        scan = MetaTensor(torch.randn(4, 1, size, size, size), meta={"site": "north"})
        return dice(net(scan), scan > 1)  # type: ignore[no-any-return]

    run.train(loss)


def start() -> None:
    model = comet_graph.wrap(_llama(32, 128, 1000), outputs=["loss"])
    for length in (301, 283):
        ids, began = torch.randint(1000, (2, length)), time.process_time()
        model(input_ids=ids, labels=ids).loss.backward()
        print(f"a step of {length} tokens: {time.process_time() - began:.0f} CPU seconds", flush=True)


RECIPES = {recipe.__name__: recipe for recipe in (trainer, trl, diffusers, monai)}


def main(names: list[str]) -> None:
    for name in names:
        if name == "start":
            start()
            continue
        for is_wrapped in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                RECIPES[name](run := Run(is_wrapped), folder)
            peaks = " ".join(f"{peak / 2**20:.0f}" for peak in run.peaks)
            side = "wrapped" if is_wrapped else "its own checkpointing"
            print(f"{name}, {side}: MiB by step {peaks}; second loss {run.losses[1]:.4f}", flush=True)
        print(*comet_graph.report(run.model).uncaptured, sep="\n")


if __name__ == "__main__":
    if not sys.argv[1:] or set(sys.argv[1:]) - {*RECIPES, "start"}:
        sys.exit(__doc__)
    main(sys.argv[1:])
