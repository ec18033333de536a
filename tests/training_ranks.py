"""Run under torchrun by test_train_resume.py: the real command three times, in one start-up."""

import signal
import sys

import torch
from torch import distributed

import comet_graph
from comet_graph.cli import main
from comet_graph.training import curves
from comet_graph.training.loop import Trainer
from comet_graph.training.optimizers import Stepper

distributed.init_process_group("gloo")
rank, take_step, train, trainers = distributed.get_rank(), Stepper.step, Trainer.train, []


def signalling_step(self, taken):
    if rank == 1 and taken == 0:
        signal.raise_signal(signal.SIGTERM)
    take_step(self, taken)


def watched_train(self, stop):
    trainers.append(self)
    return train(self, stop)


def run(*words):
    return main([*sys.argv[1:], *words], standalone_mode=False)


def rounding_error():
    """Of one batch, which is the same in each rank."""
    net = comet_graph.rewrite("net.onnx").train()

    def gradient():
        torch.manual_seed(0)
        return torch.autograd.grad(net(torch.randn(16, 1, 16, 16)).square().sum(), net.get_parameter("second.weight"))

    with comet_graph.exact(net):
        exact = gradient()
    return (gradient()[0] - exact[0]).flatten()


curves.draw, Trainer.train = lambda records, file: None, watched_train
run("-o", "unbroken")
Stepper.step = signalling_step
assert run("-o", "broken") == 128 + signal.SIGTERM
run("-o", "broken", "--resume")
torch.save({"weights": trainers[-1].net.state_dict(), "error": rounding_error()}, f"rank{rank}.pt")
distributed.destroy_process_group()
