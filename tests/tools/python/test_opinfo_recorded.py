"""PyTorch's own samples of its operators, recorded forward, backward and in place.

A seeded slice runs by default, and every operator with KOILA_ALL_OPERATORS=1.
"""

import os
import random

import koila
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

SAMPLES = 3  # of each operator
# Their results are random, uninitialised or not unique, or they read beyond their operand.
UNSPECIFIED = """empty rand normal uniform bernoulli exponential dropout rrelu multinomial cauchy
geometric attention fractional_max resize lowrank as_strided jiterator sort topk""".split()  # noqa: SIM905
SHARDS = 8


@pytest.fixture(scope="module")
def operators():
    # The import takes seconds, and freezes the flags of torch.backends, which other tests set.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    specified = [op for op in op_db if not any(word in op.name for word in UNSPECIFIED)]
    found = [op for op in specified if torch.float32 in op.supported_dtypes("cpu")]
    return found if os.environ.get("KOILA_ALL_OPERATORS") else random.Random(0).sample(found, 40)


def copied(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def results_of(function, sample, wrap):
    def call(x, args, kwargs):
        x = tree_map_only(torch.Tensor, torch.clone, x)  # so that it is deferred, and no leaf
        return function(x, *args, **kwargs), x

    given = tree_map_only(torch.Tensor, copied, (sample.input, sample.args, sample.kwargs))
    made = tree_leaves(wrap(call)(*given))
    floating = [y for y in made if torch.is_tensor(y) and y.requires_grad and not y.is_complex()]
    dense = [y for y in floating if y.layout == torch.strided]
    if dense:
        torch.autograd.backward(dense, [torch.arange(y.numel()).view(y.shape).cos() for y in dense])
    return made, [x.grad for x in tree_leaves(given) if torch.is_tensor(x)]


def check(op):
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
    chosen = random.Random(0).sample(samples, min(SAMPLES, len(samples)))
    cases = [(op.op, sample) for sample in chosen]
    cases += [(op.inplace_variant, sample) for sample in chosen[:1] if op.inplace_variant]
    for function, sample in cases:
        try:
            wanted = results_of(function, sample, lambda call: call)
        except RuntimeError:
            continue
        actual = results_of(function, sample, lambda call: koila.fit(call, "1GiB"))
        torch.testing.assert_close(
            actual, wanted, rtol=1e-3, atol=1e-3, equal_nan=True, msg=lambda m: f"{op.name}: {m}"
        )


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.filterwarnings("ignore")
def test_operators_are_pytorchs(operators, shard):
    for op in operators[shard::SHARDS]:
        check(op)
