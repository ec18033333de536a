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
        self.data: list[Any] = []  # the run's own, which the caller takes away
        self.shared: list[Any] = []
        places: dict[int, int] = {}
        attributes: set[int] = set()

        def place_of(value: Any) -> int | None:
            if isinstance(value, np.ndarray) or (isinstance(value, types.FunctionType) and value.__closure__):
                raise pickle.PicklingError(f"{value!r} may hold data")
            is_data = isinstance(value, _DATA)
            is_shared = isinstance(value, _SHARED) or id(value) in attributes
            if isinstance(value, Kernel):
                is_shared = not value.keeps_state
                fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
                attributes.update(id(getattr(value, field.name)) for field in fields)
            if not (is_data or is_shared):
                return None
            if id(value) not in places:
                places[id(value)] = len(self.data) if is_data else ~len(self.shared)
                (self.data if is_data else self.shared).append(value)
            return places[id(value)]

        file = io.BytesIO()
        type("Writer", (pickle.Pickler,), {"persistent_id": staticmethod(place_of)})(file).dump(run)
        self.form = file.getvalue()

    def around(self, data: Sequence[Any]) -> Run:
        def value_at(place: int) -> Any:
            return data[place] if place >= 0 else self.shared[~place]

        reader = type("Reader", (pickle.Unpickler,), {"persistent_load": staticmethod(value_at)})
        run: Run = reader(io.BytesIO(self.form)).load()
        return run
