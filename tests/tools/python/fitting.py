"""Runs a piece of training with and without koila.fit."""

import copy
import random
import re
from itertools import pairwise

import koila
import numpy
import pytest
import torch
from torch import nn


def mlp(*sizes):
    layers = []
    for given, made in pairwise(sizes):
        layers += [nn.Linear(given, made), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


class Doing(nn.Module):
    """A layer, and then `deed(self, y)`."""

    def __init__(self, deed):
        super().__init__()
        self.layer, self.deed, self.steps = nn.Linear(4, 4), deed, 0
        self.memory, self.array = torch.zeros(4), numpy.ones(4, numpy.float32)
        self.register_buffer("queue", torch.randn(4, 8))

    def forward(self, x):
        return self.deed(self, self.layer(x))


def pair(model, budget="1GiB", **options):
    """A copy that stays plain, and the fitted model."""
    return copy.deepcopy(model), koila.fit(model, budget, **options)


def close(actual, wanted, tolerance=1e-4):
    torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance / 10)


def same_state(fitted, plain, tolerance=1e-4):
    close(fitted.state_dict(), plain.state_dict(), tolerance)
    close(gradients(fitted), gradients(plain), tolerance)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def both(plain, fitted, work, tolerance=1e-4):
    """`work` gives the same result on both, and leaves the same weights and gradients."""
    results = []
    for model in (plain, fitted):
        torch.manual_seed(1)
        random.seed(1)
        results.append(work(model))
    close(results[1], results[0], tolerance)
    same_state(fitted, plain, tolerance)


def alike(model):
    """Trains both for a few steps."""

    def work(model):
        optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.05), []
        for rows in (6, 6, 9):
            optimizer.zero_grad()
            outputs.append(backward_of(torch.randn(rows, 4))(model))
            optimizer.step()
        return outputs

    both(*(models := pair(model)), work)
    return models


def backward_of(*inputs, **keywords):
    def work(model):
        output = model(*inputs, **keywords)
        output.square().mean().backward()
        return output

    return work


def refused(*words, kind):
    """The error has all these words."""
    return pytest.raises(kind, match="(?s)" + "".join(f"(?=.*{re.escape(w)})" for w in words))
