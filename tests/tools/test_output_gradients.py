"""`koila run` with the gradients of only some outputs."""

import torch
from safetensors.torch import load_file
from torch import nn


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(4, 3), nn.Linear(3, 2)

    def forward(self, x):
        h = self.trunk(x)
        return {"kept": h.tanh(), "left": self.head((h - h.detach()).sqrt())}


def test_an_output_with_no_gradient_is_unused(shell):
    model, x, given = Heads(), torch.randn(6, 4), torch.randn(6, 3)
    torch.export.save(torch.export.export(model, (x,)), shell / "model.pt2")
    shell.save("in.safetensors", **{"x": x, "grad/kept": given})
    shell.run("koilac model.pt2 --device cpu --budget 1MiB -o plan.json")
    shell.run("koila run plan.json --inputs in.safetensors --out out.safetensors")
    model(x)["kept"].backward(given)
    actual = {k: v for k, v in load_file(shell / "out.safetensors").items() if "grad/" in k}
    wanted = {f"grad/trunk.{name}": each.grad for name, each in model.trunk.named_parameters()}
    torch.testing.assert_close(actual, wanted)
