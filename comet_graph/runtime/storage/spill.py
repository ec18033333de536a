"""Moves saved values out of the way until backward: to pinned host memory from a GPU, to a scratch file from a CPU."""

import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

import torch
from torch import Tensor

from comet_graph.codec.packed import Buffer
from comet_graph.errors import CometError


class SpilledItem:
    """Brings one tensor back. `start` begins the transfer and `wait` ends it."""

    def __init__(self, data: Tensor) -> None:
        # A view with gaps or repeats becomes dense; a dense layout stays as it is.
        self.form = torch.empty_like(data, device="meta")
        self.device = data.device
        self.store(data if data.stride() == self.form.stride() else data.clone())

    def store(self, data: Tensor) -> None:
        raise NotImplementedError

    def start(self) -> None:
        raise NotImplementedError

    def wait(self) -> Tensor:
        raise NotImplementedError


class SpilledBuffer(Buffer):
    """Takes the place of a code's bytes, so that everything that refers to the code lets go of them at once."""

    def __init__(self, item: SpilledItem) -> None:
        super().__init__(item.form)
        self.item = item


class _InFile(SpilledItem):
    def __init__(self, item: Tensor, spill_store: "SpillStore") -> None:
        self.spill_store = spill_store
        self.future: Future[Tensor] | None = None
        super().__init__(item)

    def store(self, data: Tensor) -> None:
        self.offset = self.spill_store.append(_raw_bytes(data.cpu()))

    def start(self) -> None:
        if self.future is None:
            self.future = self.spill_store.reader.submit(self._read)

    def _read(self) -> Tensor:
        data = torch.empty_like(self.form, device="cpu")
        self.spill_store.read(self.offset, _raw_bytes(data))
        return data

    def wait(self) -> Tensor:
        assert self.future is not None
        return self.future.result().to(self.device)


class _OnHost(SpilledItem):
    """Copies run on a side stream, so they overlap the layers around them."""

    def __init__(self, item: Tensor, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self.data: Tensor | None = None
        super().__init__(item)

    def store(self, data: Tensor) -> None:
        self.host = torch.empty_like(self.form, device="cpu", pin_memory=True)
        self._copy(self.host, data, data)

    def start(self) -> None:
        if self.data is None:
            self.data = torch.empty_like(self.form, device=self.device)
            self._copy(self.data, self.host, self.data)

    def _copy(self, target: Tensor, source: Tensor, on_device: Tensor) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            target.copy_(source, non_blocking=True)
        on_device.record_stream(self.stream)  # keeps the allocator from reusing it mid-copy
        self.copied = self.stream.record_event()

    def wait(self) -> Tensor:
        assert self.data is not None
        torch.cuda.current_stream(self.device).wait_event(self.copied)
        return self.data


class SpillStore:
    """One forward pass's spilled values. Its file has no name, so it vanishes with the pass or the process."""

    def __init__(self) -> None:
        self.file: IO[bytes] | None = None
        self.stream: torch.cuda.Stream | None = None
        self.lock = threading.Lock()
        self.reader = ThreadPoolExecutor(1, "comet-graph prefetch")  # starts its thread on first use

    def __del__(self) -> None:
        if self.file is not None:
            self.file.close()

    def put(self, item: Tensor) -> SpilledItem:
        if item.device.type != "cuda":
            return _InFile(item, self)
        self.stream = self.stream or torch.cuda.Stream(item.device)
        return _OnHost(item, self.stream)

    def append(self, data: Any) -> int:
        try:
            with self.lock:
                self.file = self.file or tempfile.TemporaryFile(prefix="comet-graph-")  # noqa: SIM115
                offset = self.file.seek(0, 2)
                self.file.write(data)
                self.file.flush()
        except OSError as error:
            raise CometError(
                f"Can't offload activations to {tempfile.gettempdir()}: {error.strerror}. "
                "Point TMPDIR at a disk with more room, or raise the memory budget."
            ) from error
        return offset

    def read(self, offset: int, target: Any) -> None:
        assert self.file is not None
        with self.lock:
            self.file.seek(offset)
            if self.file.readinto(target) != len(target):  # type: ignore[attr-defined]
                raise CometError(f"The scratch file in {tempfile.gettempdir()} was cut short. Check that disk.")


def _raw_bytes(dense: Tensor) -> Any:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
