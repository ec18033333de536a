"""The training loop. Everything random follows from the seed and the step, so resuming is exact."""

import contextlib
import math
import os
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

import comet_graph
from comet_graph.errors import CometError, CometWarning
from comet_graph.training import checkpoint, curves, metrics, network, progress
from comet_graph.training.data import batches
from comet_graph.training.data.batches import Batch
from comet_graph.training.data.dataset import holds_files
from comet_graph.training.data.stored import Stored
from comet_graph.training.job import Job
from comet_graph.training.objectives import Sums
from comet_graph.training.optimizers import Stepper
from comet_graph.training.processes import Processes
from comet_graph.training.run import Run
from comet_graph.training.settings import Settings
from comet_graph.training.signals import StopRequest

_OVERFLOWS_ALLOWED = 50  # in a row, under float16
_REDRAW_SECONDS = 60


class Trainer:
    def __init__(self, job: Job, settings: Settings, run: Run, processes: Processes):
        self.job, self.settings, self.run, self.processes = job, settings, run, processes
        self.net = job.net.to(processes.device)
        if settings.channels_last:
            for parameter in self.net.parameters():
                parameter.data = network.channels_last(parameter.data)
        scaler = torch.amp.GradScaler(processes.device.type, enabled=settings.precision == "float16")
        self.stepper = Stepper(self.net, job.regime, job.recipe, scaler)
        comet_graph.attach(self.net, self.stepper.optimizer)
        self.step = 0
        self._saved = self._validated = 0  # the last steps at which these happened
        self._best: float | None = None
        self._overflows = 0
        # Since the last log line. A loss stays on the device until it is needed, as reading it waits for the step.
        self._unread_losses: list[torch.Tensor] = []
        self._losses: list[float] = []
        self._seconds = 0.0
        self._drawn = time.monotonic()
        self._log: metrics.MetricsLog | None = None

    def restore(self) -> None:
        saved = checkpoint.load(self.run.checkpoint)
        checkpoint.load_weights(self.net, saved, self.run.checkpoint)
        self.stepper.restore(saved.optimizer)
        self.stepper.scaler.load_state_dict(saved.state["scaler"])
        bounds = saved.state["compression"]
        comet_graph.restore_compression(self.net, bounds[self.processes.rank % len(bounds)])
        self.step = self._saved = saved.step
        self._validated, self._best = saved.state["validated"], saved.state["best"]
        before, now = (saved.state["samples"], len(bounds)), (len(self.job.train), self.processes.count)
        if before != now:
            warnings.warn(
                f"The run had {before[0]} samples and {before[1]} processes, and now has {now[0]} and {now[1]}. "
                "It goes on, but with other batches than an unbroken run.",
                CometWarning,
                stacklevel=1,
            )

    def train(self, stop: StopRequest) -> bool:
        """Returns whether the run reached its end. If not, it was stopped and saved."""
        job, processes = self.job, self.processes
        first = self.step * job.regime.accumulate
        order = batches.shuffled(len(job.train), job.regime.batch, job.seed, first, processes.rank, processes.count)
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(self._loading(job.train, order))
            display = stack.enter_context(progress.Display(self.step, job.regime.steps, quiet=not processes.leads))
            if processes.leads:
                log = metrics.MetricsLog(self.run.folder / "metrics.jsonl", self.run.folder / "tensorboard", self.step)
                self._log = stack.enter_context(contextlib.closing(log))
            if self.settings.no_compression:
                stack.enter_context(comet_graph.exact(self.net))
            finished = self._loop(stream, display, stop)
            self._draw()
        return finished

    def _loop(self, stream: Iterator[Batch], display: progress.Display, stop: StopRequest) -> bool:
        regime, module = self.job.regime, self._parallel()
        stopping = False
        while True:
            ended = self.step >= regime.steps
            due = self._validated < self.step and (ended or self.step % regime.validate_every == 0)
            if due and not stopping:
                with self._saving_on_bad_data():
                    stopping = self._validate(display, stop)
            if due or (self._saved < self.step and (ended or stopping or self.step % regime.checkpoint_every == 0)):
                self._save()
            if ended or stopping:
                return ended and self._validated >= self.step

            started = time.perf_counter()
            with self._saving_on_bad_data():
                parts = [next(stream) for _ in range(regime.accumulate)]
            stopping = self._take_step(module, parts, stop)
            self._seconds += time.perf_counter() - started
            display.advance(self.step)
            if self.step % regime.log_every == 0 or self.step in (1, regime.steps):
                self._show(display)

    def _take_step(self, module: Any, parts: list[Batch], stop: StopRequest) -> bool:
        """Returns whether any process has been asked to stop. Nothing here waits for the device."""
        torch.manual_seed(batches.derive_seed(self.job.seed, self.step, self.processes.rank))
        module.train()
        total = torch.zeros((), device=self.processes.device)
        for part in parts:
            waits = module is not self.net and part is not parts[-1]
            with module.no_sync() if waits else contextlib.nullcontext():
                batch = self._on_device(part)
                loss = self.job.objective.loss(self._forward(module, batch), batch) / len(parts)
                self.stepper.scaler.scale(loss).backward()
            total += loss.detach()
        stopping = self.processes.any_of(bool(stop.number))
        self.stepper.step(self.step)
        self.step += 1
        self._unread_losses.append(total)
        return stopping

    def _read_losses(self) -> None:
        """Stops a run that has diverged, so it comes before anything is logged, validated or saved."""
        if not self._unread_losses:
            return
        started = time.perf_counter()
        losses = self.processes.mean(torch.stack(self._unread_losses))
        self._seconds += time.perf_counter() - started
        self._unread_losses = []
        self._losses += losses
        for step, loss in enumerate(losses, self.step - len(losses) + 1):
            self._overflows = 0 if math.isfinite(loss) else self._overflows + 1
            if self._overflows > (_OVERFLOWS_ALLOWED if self.stepper.scaler.is_enabled() else 0):
                raise self._diverged(f"The loss is {loss} at step {step}")

    @torch.no_grad()
    def _validate(self, display: progress.Display, stop: StopRequest) -> bool:
        """Returns whether a signal cut it short. A resumed run then validates first."""
        self._read_losses()
        self.processes.share_statistics(self.net)
        shares = self.processes.gather(self._tally(stop))
        if None in shares:
            return True
        self._validated = self.step
        if filled := [share for share in shares if share]:
            sums = {name: torch.stack([share[name] for share in filled]).sum(0) for name in filled[0]}
            values = {"loss": float(sums["loss"] / sums["samples"]), **self.job.objective.summarise(sums)}
            display.validated(self.step, values)
            if self._log:
                self._log.add("validation", self.step, values)
            score = values.get("mean_iou", values.get("accuracy", -values["loss"]))
            if math.isfinite(score) and (self._best is None or score > self._best):
                self._best = score
                self._write(checkpoint.Checkpoint(self.step, self.net.state_dict(), state=values), best=True)
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._draw()
        return False

    def _tally(self, stop: StopRequest) -> Sums | None:
        job, sums = self.job, dict[str, torch.Tensor]()
        if job.validation is None:
            return sums
        count = len(job.validation) - (len(job.validation) % job.regime.batch if job.fixed_batch else 0)
        order = batches.in_order(count, job.regime.batch, self.processes.rank, self.processes.count)
        with self._loading(job.validation, order) as stream:
            for (rows, _), part in zip(order, stream, strict=True):
                if stop.number:
                    return None
                batch = self._on_device(part)
                outputs = self._forward(self.net.eval(), batch)
                counts = {"loss": job.objective.loss(outputs, batch) * len(rows), "samples": torch.tensor(len(rows))}
                for name, value in (counts | job.objective.tally(outputs, batch)).items():
                    sums[name] = sums.get(name, 0) + value.cpu().double()
        return sums

    def _save(self) -> None:
        self._read_losses()
        state = {
            "compression": self.processes.gather(comet_graph.compression_state(self.net)),
            "scaler": self.stepper.scaler.state_dict(),
            "validated": self._validated,
            "best": self._best,
            "samples": len(self.job.train),
        }
        self._write(checkpoint.Checkpoint(self.step, self.net.state_dict(), self.stepper.state(), state), best=False)
        self._saved = self.step

    def _write(self, saved: checkpoint.Checkpoint, best: bool) -> None:
        if not self.processes.leads:
            return
        if broken := next((name for name, tensor in saved.weights.items() if tensor.isnan().any()), None):
            raise self._diverged(f"{broken} holds NaN after step {self.step}")
        checkpoint.save(saved, self.run.best if best else self.run.checkpoint)

    def _diverged(self, symptom: str) -> CometError:
        kept = f" The checkpoint of step {self._saved} is kept." if self._saved else ""
        return CometError(f"{symptom}. Lower --lr, add --warmup or --clip, or look for NaN in the data.{kept}")

    @contextlib.contextmanager
    def _saving_on_bad_data(self) -> Iterator[None]:
        """A damaged file costs no progress. With several processes the others aren't here to save with us."""
        try:
            yield
        except batches.SampleError as error:
            if self.processes.count > 1 or not self.step:
                raise
            self._save()
            raise CometError(f"{error} Step {self.step} is saved: then add --resume.") from error

    def _parallel(self) -> torch.nn.Module:
        if self.processes.count == 1:
            return self.net
        # Training never reads running statistics, so they are shared only before validation.
        return DistributedDataParallel(
            self.net, broadcast_buffers=False, find_unused_parameters=self.job.unused_outputs
        )

    def _loading(self, source: batches.Batches, order: Any) -> contextlib.closing[Any]:
        workers, device = self.settings.workers, self.processes.device
        if workers is None:
            # Reading and decoding in the background helps a GPU. On a CPU it would take cores from the network.
            decodes = any(holds_files(x) or isinstance(x, Stored) for x in source.arrays.values()) or any(
                transform.geometry and transform.geometry.moves_pixels for transform in source.transforms.values()
            )
            cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            workers = min(8, cores) if decodes and device.type != "cpu" else 0
        return contextlib.closing(source.load(order, workers, pin=device.type == "cuda"))

    def _on_device(self, batch: Batch) -> Batch:
        moved = {name: tensor.to(self.processes.device, non_blocking=True) for name, tensor in batch.items()}
        if self.settings.channels_last:
            moved |= {name: network.channels_last(moved[name]) for name in self.net.input_names}
        return moved

    def _forward(self, module: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        precision = self.settings.precision
        dtype = torch.float16 if precision == "float16" else torch.bfloat16
        with torch.autocast(self.processes.device.type, dtype, enabled=precision != "float32"):
            return network.forward(self.net, module, batch)

    def _show(self, display: progress.Display) -> None:
        self._read_losses()
        regime, losses, seconds = self.job.regime, self._losses, self._seconds
        self._losses, self._seconds = [], 0.0
        values = {
            "epoch": self.step / regime.steps_per_epoch,
            "loss": statistics.fmean(losses),
            "lr": regime.rate(self.step - 1),
            "samples_per_second": len(losses) * regime.batch * regime.accumulate * self.processes.count / seconds,
            "memory_bytes": progress.memory_bytes(self.processes.device),
        }
        display.logged(self.step, values)
        if self._log:
            compression = {} if self.settings.no_compression else metrics.compression(self.net)
            self._log.add("train", self.step, values | compression)

    def _draw(self) -> None:
        if self._log:
            curves.draw(self._log.records, self.run.folder / "curves.png")
        self._drawn = time.monotonic()
