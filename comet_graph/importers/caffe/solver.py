"""Solver files: their settings, and the nets and weights that they name."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from comet_graph import recipe
from comet_graph.errors import CometError, CometWarning
from comet_graph.importers.caffe import files, prototxt, schema
from comet_graph.importers.caffe.prototxt import Block
from comet_graph.importers.caffe.schema import Message

_TRAIN_NET_BLOCKS = ("net_param", "train_net_param")
_ONLY_IN_SOLVERS = {"base_lr", "lr_policy", "max_iter", "net", "train_net", *_TRAIN_NET_BLOCKS}


def is_solver(block: Block) -> bool:
    words = set(prototxt.outermost_words(block))
    return bool(words & _ONLY_IN_SOLVERS) and not words & {"layer", "layers"}


@dataclass
class SolverFile:
    path: Path
    spec: Message
    inline_nets: list[Block]

    @classmethod
    def parse(cls, block: Block) -> "SolverFile":
        if {"layer", "layers"} & set(prototxt.outermost_words(block)):
            raise CometError(f"{block.path} defines a net. --solver takes the file that has base_lr and max_iter.")
        nets, rest = prototxt.split(block, (*_TRAIN_NET_BLOCKS, "test_net_param"))
        return cls(block.path, prototxt.parse(rest, "solver"), nets)

    def train_net(self) -> Block:
        for block in self.inline_nets:
            if block.field in _TRAIN_NET_BLOCKS:
                return block
        written = self.spec.net or self.spec.train_net
        path = files.find(written, self.path)
        if path is None:
            problem = f"its net, {written!r}, was not found" if written else "it names no net"
            raise CometError(f"{self.path} is a solver, and {problem}. Give the net as the model and this as --solver.")
        return prototxt.load(path)

    def test_net(self) -> Block | None:
        """The first separate test net, if there is one and it can be found."""
        for block in self.inline_nets:
            if block.field == "test_net_param":
                return block
        path = files.find(self.spec.test_net[0], self.path) if self.spec.test_net else None
        if self.spec.test_net and path is None:
            message = f"{self.path}: its test_net, {self.spec.test_net[0]!r}, was not found, and is left aside."
            warnings.warn(message, CometWarning, stacklevel=1)
        return prototxt.load(path) if path else None

    def weights(self) -> list[Path]:
        paths = []
        for written in filter(None, ",".join(self.spec.weights).split(",")):
            path = files.find(written.strip(), self.path)
            if path is None:
                raise CometError(f"{self.path}: its weights, {written!r}, were not found. Give them as --weights.")
            paths.append(path)
        return paths

    def settings(self) -> recipe.Solver:
        spec = self.spec
        solver = recipe.Solver(
            type=self._type(),
            base_lr=spec.base_lr,
            lr_policy=self._one_of("lr_policy", recipe.LR_POLICIES),
            gamma=spec.gamma,
            power=spec.power,
            stepsize=spec.stepsize,
            stepvalue=list(spec.stepvalue),
            max_iter=spec.max_iter,
            iter_size=spec.iter_size,
            momentum=spec.momentum,
            momentum2=spec.momentum2,
            rms_decay=spec.rms_decay,
            delta=spec.delta,
            weight_decay=spec.weight_decay,
            regularization_type=self._one_of("regularization_type", ("L1", "L2")),
            clip_gradients=spec.clip_gradients if spec.clip_gradients >= 0 else None,
            test_interval=spec.test_interval,
            test_iter=next(iter(spec.test_iter), 0),
            display=spec.display,
            snapshot=spec.snapshot,
            random_seed=spec.random_seed if spec.random_seed >= 0 else None,
        )
        self._check_ranges()
        return solver

    def _type(self) -> str:
        if not self.spec.HasField("solver_type"):
            return self._one_of("type", recipe.SOLVER_TYPES)
        if self.spec.HasField("type"):
            raise CometError(f"{self.path} has both type and the older solver_type. Remove solver_type.")
        return {name.upper(): name for name in recipe.SOLVER_TYPES}[schema.choice(self.spec, "solver_type")]

    def _one_of(self, field: str, choices: tuple[str, ...]) -> str:
        value = getattr(self.spec, field)
        if value not in choices:
            raise CometError(f"{self.path}: {field} cannot be {value!r}. Use one of {', '.join(choices)}.")
        return value

    def _check_ranges(self) -> None:
        spec = self.spec
        if not spec.HasField("base_lr"):
            raise CometError(f"{self.path} has no base_lr. Add one, or check that this is the solver file.")
        for field in ("base_lr", "gamma", "momentum", "momentum2", "rms_decay", "delta", "weight_decay"):
            if getattr(spec, field) < 0 and (field, spec.lr_policy) != ("gamma", "sigmoid"):
                raise CometError(f"{self.path}: {field} is negative. Give 0 or more.")
        for field in ("momentum", "momentum2", "rms_decay"):
            if getattr(spec, field) >= 1:
                raise CometError(f"{self.path}: {field} is {getattr(spec, field):g}. Give a number below 1.")
        needed = {"step": "stepsize", "poly": "max_iter"}.get(spec.lr_policy)
        for field in filter(None, ("iter_size", needed)):
            if getattr(spec, field) < 1:
                raise CometError(
                    f"{self.path}: {field} is missing or 0 (lr_policy is {spec.lr_policy}). Give 1 or more."
                )
