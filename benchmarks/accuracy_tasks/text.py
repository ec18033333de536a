"""A pretrained distilgpt2 learns Python's own reference manual, through transformers' `Trainer`."""

import functools
import math
import tempfile
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

from accuracy_tasks import Prepare, Result

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH, TEST_ROWS = 200, 2, 64, 64


@functools.cache
def read_text() -> tuple[Tensor, Tensor]:
    """The tokens that occur, and rows of indices into them."""
    import transformers

    paragraphs = dict.fromkeys(" ".join(each.split()) for key in sorted(topics) for each in topics[key].split("\n\n"))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(paragraphs), verbose=False).input_ids)
    tokens, rows = ids[: len(ids) - len(ids) % LENGTH].view(-1, LENGTH).unique(return_inverse=True)
    return tokens, rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def pretrained() -> nn.Module:
    """With only the tokens that occur, which halves the time."""
    import transformers

    module, tokens = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False), read_text()[0]
    table = module.get_input_embeddings().weight.detach()[tokens]
    module.resize_token_embeddings(len(tokens)).weight.data.copy_(table)
    return module.train()


def with_adapters() -> nn.Module:
    import peft

    return peft.get_peft_model(pretrained(), peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True))


def example(ids: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids, "labels": ids}


def lora(prepare: Prepare, seed: int) -> Result:
    return tune(with_adapters(), 1e-3, prepare, seed)


def finetune(prepare: Prepare, seed: int) -> Result:
    return tune(pretrained(), 1e-4, prepare, seed)


def tune(module: nn.Module, rate: float, prepare: Prepare, seed: int) -> Result:
    import transformers

    rows = read_text()[1]
    test, train = [example(row) for row in rows[:TEST_ROWS]], [example(row) for row in rows[TEST_ROWS:]]
    net = prepare(module, example(rows[:BATCH]), outputs=["loss"])
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            learning_rate=rate,
            seed=seed,
            label_names=["labels"],
            remove_unused_columns=False,
            prediction_loss_only=True,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(net, settings, train_dataset=train, eval_dataset=test)
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
    return {"score": math.exp(loss), "loss": loss}
