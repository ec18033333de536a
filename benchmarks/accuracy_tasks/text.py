"""LoRA on a pretrained distilgpt2, through transformers' `Trainer`. The text is Python's own reference manual."""

import math
import tempfile
from pydoc_data.topics import topics

import torch
from torch import Tensor

from accuracy_tasks import Prepare, Result

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH, TEST_ROWS = 24, 2, 64, 16


def lora(prepare: Prepare, seed: int) -> Result:
    import peft
    import transformers

    paragraphs = dict.fromkeys(" ".join(each.split()) for key in sorted(topics) for each in topics[key].split("\n\n"))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(paragraphs), verbose=False).input_ids)
    rows = ids[: len(ids) - len(ids) % LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    test, train = [example(row) for row in rows[:TEST_ROWS]], [example(row) for row in rows[TEST_ROWS:]]

    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False, **no_dropout)
    module = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True))
    net = prepare(module.train(), example(rows[:BATCH]), outputs=["loss"])
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            learning_rate=3e-3,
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
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
    return {"score": math.exp(loss), "loss": loss, "before": math.exp(before)}


def example(ids: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids, "labels": ids}


finetune = lora
