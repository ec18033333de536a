"""A region's run without its data, from which the run can be made again around another pass's data."""

import dataclasses
import io
import pickle
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from comet_graph.codec import Packed, PackedBits
from comet_graph.runtime.geometry import StepGeometry
from comet_graph.runtime.kernels import Kernel
from comet_graph.runtime.spec import Edge, Region, Step
from comet_graph.runtime.steps.chains import Chain
from comet_graph.runtime.steps.forward import Run
from comet_graph.runtime.steps.schedule import Schedule
from comet_graph.runtime.steps.script import Script
from comet_graph.runtime.steps.tiling import Tiling
from comet_graph.runtime.storage.bound import Bound
from comet_graph.runtime.storage.scales import Scales
from comet_graph.runtime.storage.sources import Kept

_DATA = (Tensor, Packed, PackedBits, Kept)
_SHARED = (Script, Schedule, Tiling, Region, Step, StepGeometry, Chain, Edge, Bound, Scales)


class Template:
    def __init__(self, run: Run) -> None:
        """Raises PicklingError if a kernel remembers something that may be data, but isn't known to be."""
        file = io.BytesIO()
        writer = _Writer(file)
        writer.dump(run)
        self.form, self.shared = file.getvalue(), writer.shared
        self.data = writer.data  # the run's own, which the caller takes away

    def around(self, data: Sequence[Any]) -> Run:
        run: Run = _Reader(self.form, data, self.shared).load()
        return run


class _Writer(pickle.Pickler):
    """Leaves out the data, whose places count up from 0, and what all runs share, whose places count down."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.data: list[Any] = []
        self.shared: list[Any] = []
        self.places: dict[int, int] = {}
        self.attributes: set[int] = set()  # of kernels

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, np.ndarray) or (isinstance(value, types.FunctionType) and value.__closure__):
            raise pickle.PicklingError(f"{value!r} may hold data")
        is_data, is_shared = isinstance(value, _DATA), isinstance(value, _SHARED) or id(value) in self.attributes
        if isinstance(value, Kernel):
            is_shared = not value.keeps_state
            fields: Sequence[Any] = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            self.attributes.update(id(getattr(value, field.name)) for field in fields)
        if not (is_data or is_shared):
            return None
        if id(value) not in self.places:
            self.places[id(value)] = len(self.data) if is_data else ~len(self.shared)
            (self.data if is_data else self.shared).append(value)
        return self.places[id(value)]


class _Reader(pickle.Unpickler):
    def __init__(self, form: bytes, data: Sequence[Any], shared: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(form))
        self.data, self.shared = data, shared

    def persistent_load(self, place: int) -> Any:
        return self.data[place] if place >= 0 else self.shared[~place]
