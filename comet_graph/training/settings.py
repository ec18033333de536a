"""What a user can say about a training run. This module imports no torch, since the command line reads it."""

from dataclasses import dataclass

TASKS = ("classification", "segmentation", "regression")
AUGMENTATIONS = ("none", "crop", "shift", "flip")
OPTIMIZERS = ("sgd", "adamw")
SCHEDULES = ("cosine", "step", "linear", "constant")
PRECISIONS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Settings:
    """One field per flag. None leaves the choice to a Caffe solver, the data or the default, in that order."""

    data: str | None = None  # None leaves it to a Caffe net's data layers
    val_data: str | None = None
    val_share: float = 0.1
    samples: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    fill_missing: float | None = None
    task: str | None = None
    ignore_label: int | None = None
    resize: bool = False
    augment: tuple[str, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    batch: int | None = None
    largest_batch: bool = False  # --batch auto
    device_memory: int | None = None
    accumulate: int | None = None
    epochs: int | None = None
    steps: int | None = None
    optimizer: str | None = None
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    schedule: str | None = None
    warmup: int = 0
    clip: float | None = None
    seed: int | None = None

    no_compression: bool = False
    precision: str = "float32"
    channels_last: bool = False
    device: str | None = None
    workers: int | None = None

    log_every: int | None = None
    validate_every: int | None = None
    checkpoint_every: int | None = None
