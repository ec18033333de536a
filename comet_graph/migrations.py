"""Turns what earlier releases stored into today's formats.

The modules that release 776c015 pickled whole name its internal classes, as do e54f4c4's from an imported `model.py`.
Such objects are only ever read as bags of attributes, and turned into today's plain data. So any of the classes may
move, change or go. One that keeps its name must not gain `__slots__`, a `__setstate__` or required tuple fields.
"""

import base64
import importlib.util
import re
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

# By module of comet_graph. None of these modules exists any longer.
_REMOVED = {
    "export.borrowed": ("Variant", "_Lookup"),
    "importers.torch_call": ("Layout",),
    "importers.torch_module": ("Sizes",),
}
_OF_THE_RUNTIME = {
    "runtime.bounds.audit": ("Audit", "Reading"),
    "runtime.bounds.best_fit": ("Trials",),
    "runtime.bounds.comet": ("CometRule",),
    "runtime.bounds.findings": ("Findings", "Layer", "Term"),
    "runtime.bounds.manager": ("Manager", "Moment"),
    "runtime.bounds.noise": ("NoiseEstimate",),
    "runtime.bounds.scales": ("Scales", "Survey"),
    "runtime.bounds.state": ("Bound",),
    "runtime.bounds.step_watch": ("Ending", "StepWatch"),
    "runtime.bounds.variance": ("StepSum",),
}


class Record:
    """Stands in for an object, or a named tuple, whose class is gone."""

    _items: tuple[Any, ...]

    def __new__(cls, *items: Any) -> "Record":
        record = super().__new__(cls)
        record._items = items
        return record

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]


def supply_old_names() -> None:
    """Lets `pickle` find every class that it may ask for after it has met a generated model."""
    for path, names in (_REMOVED | _OF_THE_RUNTIME).items():
        module = _module(f"comet_graph.{path}", may_exist=path not in _REMOVED)
        for name in names:
            vars(module).setdefault(name, Record)


def _module(name: str, may_exist: bool) -> types.ModuleType:
    if may_exist and name not in sys.modules and importlib.util.find_spec(name) is not None:
        return importlib.import_module(name)
    return sys.modules.setdefault(name, types.ModuleType(name))


def network_state(old: dict[str, Any]) -> dict[str, Any]:
    """The pickled attributes of a generated model, as `Network.__getstate__` gives them."""
    state = old | {"_comet": compression_state(old["_comet"])}
    state.pop("_batch_norms", None)
    if "_origin" in old:
        origin = vars(old["_origin"])
        state["_origin"] = {"graph": origin["graph"], "settings": dict(vars(origin["settings"]))}
    return state


def wrapped_state(old: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The module inside a pickled `Wrapped`, and the rest as `wrapping.session` has it."""
    module, network = old["_module"], next(iter(old["_traces"].values()))
    for name, value in old.items():
        if "hooks" in name and isinstance(value, dict):
            vars(module).setdefault(name, type(value)()).update(value)
        elif name not in ("_module", "_traces", "_settings", "_variants", "_refused"):
            vars(module).setdefault(name, value)
    variant = next(vars(variant) for _, variant in old["_variants"] if vars(variant)["network"] is network)
    shapes = vars(variant["sizes"])["example"]
    tensors = [{"shape": list(shape), "dtype": "float32"} for shape in shapes]
    is_images = len(shapes) == 1 and len(shapes[0]) > 2  # other calls can't be told from what was stored
    return module, {
        "version": 1,
        "settings": dict(vars(old["_settings"])),
        "outputs": None,
        "state": network._comet.state(),
        "last_call": {"tuple": [{"tuple": tensors}, {"dict": {}}]} if is_images else None,
    }


def released_edge_name(name: str, stored: Iterable[str]) -> str | None:
    """What a wrapped module's edge was called, such as "layer1.conv/conv2d_3" for today's "layer1.conv/conv"."""
    found = [old for old in stored if re.fullmatch(rf"{re.escape(name)}(\dd)?(_\d+)?", old)]
    return found[0] if len(found) == 1 else None


def compression_state(manager: Any) -> dict[str, Any]:
    """In the version of that format that its release had."""
    own = vars(manager)
    comet = vars(own["comet"])
    bounds = {name: vars(bound) for name, bound in own["bounds"].items()}
    state = {
        "version": 1,
        "policy": own["policy"].name,
        "seed": str(own["seed"]),
        "forwards": own["forwards"],
        "steps": own["steps"],
        "bounds": {name: [bound["value"], bound["relative"], bound["below"]] for name, bound in bounds.items()},
        "history": {name: [[m[0], m[1], m[3]] for m in moments] for name, moments in own["history"].items()},
        "comet": {key: comet[key] for key in ("steps", "next_step", "interval")}
        | {"averages": {name: values.tolist() for name, values in comet["averages"].items()}},
    }
    if "given_up" not in own:
        return state | {"noise": _noise_state_1(vars(own["noise"]))}
    for name, bound in bounds.items():
        scales = bound["scales"] and [bound["scales"].axis, _as_text(bound["scales"].units)]
        state["bounds"][name] += [scales, bound["surveyed"]]
    return state | {"version": 2, "given_up": sorted(own["given_up"]), "noise": _noise_state_2(vars(own["noise"]))}


def _as_text(values: Any) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def _noise_state_2(noise: dict[str, Any]) -> dict[str, Any]:
    """A round that was only begun is probed again."""
    state = {key: noise[key] for key in ("next_step", "emphasis", "elements", "smooth")}
    state |= {key: [[*term[:3], share] for term, share in noise[key].items()] for key in ("shares", "earlier")}
    state["audit"] = {"distrusted": noise["audit"].distrusted, "latest": list(noise["audit"].latest)}
    pending = noise["pending"] and noise["pending"] + len(noise["round"])
    return state | {"pending": pending, "last_ending": "UNKNOWN", "round": [], "open": None}


def _noise_state_1(noise: dict[str, Any]) -> dict[str, Any]:
    state = {key: noise[key] for key in ("pending", "pairs", "retries", "next_step")}
    state["shares"] = [[*term[:3], share] for term, share in noise["shares"].items()]
    if noise["previous"] is not None:
        found = vars(noise["previous"])
        state["previous"] = {
            "batch": found["batch"],
            "errors": [[*term[:3], error] for term, error in found["errors"].items()],
            "samples": {k: _as_text(x) for k, x in found["samples"].items()},
        }
    return state


def current_compression_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if state.get("version") == 1:
        state = _state_2_from_1(state)
    return _state_3_from_2(state) if state.get("version") == 2 else state


def _state_2_from_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 counted pairs of steps. A pair that it had only begun is probed again."""
    old = state["noise"]
    noise = {"pending": old["pending"] and old["pending"] + 1, "next_step": old["next_step"], "last_ending": "UNKNOWN"}
    noise |= {"shares": old["shares"], "earlier": old["shares"], "emphasis": {}, "elements": {}, "smooth": []}
    noise |= {"audit": {"distrusted": [], "latest": []}, "round": [], "open": None}
    bounds = {name: [*bound, None, False] for name, bound in state["bounds"].items()}
    return {**state, "version": 2, "bounds": bounds, "given_up": [], "noise": noise}


def _state_3_from_2(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 2 checked samples. Where that check distrusted the prediction, the bound may get no looser."""
    noise = dict(state["noise"])
    checked = noise.pop("audit")
    edges = {edge for weight, edge, *_ in checked["latest"] if weight in checked["distrusted"]}
    limits = {name: bound[0] for name, bound in state["bounds"].items() if name in edges}
    noise["round"] = [step | {"squares": {}} for step in noise["round"]]
    noise |= {"open": noise["open"] and noise["open"] | {"squares": {}}, "spreads": {}, "magnification": 1.0}
    audits = {"runs": {}, "due": {}, "sizes": {}, "limits": limits, "measured": {}, "unrepeatable": [], "zeros": []}
    return {**state, "version": 3, "noise": noise, "audits": audits}
