"""Deferred tensors: what records a step below autograd, and decides when it runs."""
