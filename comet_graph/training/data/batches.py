"""Batches that depend only on the seed and their number, so that a run can resume anywhere."""

import signal
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from comet_graph.errors import CometError
from comet_graph.training.data.dataset import TARGETS, Split, is_dense, length
from comet_graph.training.data.transforms import Transform, to_tensor

Batch = dict[str, torch.Tensor]  # the network's inputs by name, and the targets
Request = tuple[np.ndarray, int]  # rows, and the seed of their augmentation

_GRACE_SECONDS = 120


class SampleError(CometError):
    """A sample can't be loaded. The network is untouched, so it can still be saved."""


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@dataclass
class Batches(Dataset[Batch | CometError]):
    """One split. Arrays that have a transform are samples; the others are passed on as they are."""

    arrays: Split
    transforms: dict[str, Transform]

    def __len__(self) -> int:
        return length(self.arrays)

    def __getitem__(self, request: Request) -> Batch | CometError:
        try:
            return self.make(*request)
        except CometError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback

    def make(self, rows: np.ndarray, seed: int = 0) -> Batch:
        batch = {name: to_tensor(array[rows]) for name, array in self.arrays.items() if name not in self.transforms}
        with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
            torch.default_generator.manual_seed(seed)
            for name, transform in self.transforms.items():
                dense = batch[TARGETS] if TARGETS in batch and is_dense(batch[TARGETS].shape) else None
                batch[name], dense = transform(self.arrays[name][rows], dense)
                if dense is not None:
                    batch[TARGETS] = dense
        return batch

    def load(self, requests: Iterable[Request], workers: int = 0, pin: bool = False) -> Generator[Batch, None, None]:
        """Close the generator to stop its worker processes."""
        loader: DataLoader = DataLoader(
            self,
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            pin_memory=pin,
            worker_init_fn=_outlast_signals,
            generator=torch.Generator(),  # or starting a loader would draw from the global one
        )
        for batch in loader:
            if isinstance(batch, CometError):
                raise SampleError(str(batch))
            yield batch


def shuffled(count: int, batch: int, seed: int, first: int = 0, rank: int = 0, ranks: int = 1) -> Iterator[Request]:
    """One rank's batches from number `first` on, without end. An epoch's incomplete last batch is left out."""
    per_epoch = count // (batch * ranks)
    epoch, position = divmod(first, per_epoch)
    while True:
        order = np.random.default_rng([seed, epoch]).permutation(count)
        for number in range(position, per_epoch):
            start = (number * ranks + rank) * batch
            yield order[start : start + batch], derive_seed(seed, epoch, number, rank)
        epoch, position = epoch + 1, 0


def in_order(count: int, batch: int, rank: int = 0, ranks: int = 1) -> list[Request]:
    """One rank's share of a single pass, in which every sample comes exactly once."""
    starts = range(rank * batch, count, batch * ranks)
    return [(np.arange(start, min(start + batch, count)), start) for start in starts]


def _outlast_signals(worker: int) -> None:
    """Signals reach the whole process group, and the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
