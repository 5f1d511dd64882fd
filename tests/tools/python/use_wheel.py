"""What scripts/wheel-check runs on an installed wheel, in a scratch folder. It needs only torch."""

import copy
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import koila
import torch
from torch import nn

root, package = Path(sys.argv[1]), Path(koila.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
assert f"{root}/build" not in Path("/proc/self/maps").read_text()
assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "nvcc"]))

torch.manual_seed(0)
torch.set_num_threads(2)
model = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
)
plain, fitted = copy.deepcopy(model), koila.fit(model, "2MiB")
optimizers = {each: torch.optim.SGD(each.parameters(), lr=0.05) for each in (plain, fitted)}
for size in (500, 123, 500):
    x, y = torch.randn(size, 1, 8, 8), torch.randint(10, (size,))
    losses = []
    for each, optimizer in optimizers.items():
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(each(x), y))
        losses[-1].backward()
        optimizer.step()
    torch.testing.assert_close(*losses)
assert fitted.budget.peak_bytes <= 2**21 < fitted.plan.report()["unchunked_peak_bytes"]


def run(command):
    return subprocess.run(command.split(), capture_output=True, text=True)


def output_of(command):
    done = run(command)
    assert done.returncode == 0, done.stderr
    return done.stdout


assert output_of("koilac --version").split() == ["koilac", importlib.metadata.version("koila")]
for name in ("digits.safetensors", "digits.onnx"):
    Path(name).write_bytes((root / "models" / name).read_bytes())


class Named(nn.Sequential):
    def forward(self, image):
        return super().forward(image / 16)


free = ({0: torch.export.Dim.DYNAMIC},)
program = torch.export.export(Named(plain), (x.byte(),), dynamic_shapes=free)
torch.export.save(program, "model.pt2")
output_of("koilac model.pt2 --loss cross-entropy --device cpu --budget 64MiB")
step = output_of("koila run model.plan.json --inputs digits.safetensors --out out --json")
assert 0 < json.loads(step)["peak_bytes"] <= 2**26
output_of("koilac digits.onnx --budget auto")
verified = output_of("koilac verify digits.onnx --loss cross-entropy --example digits.safetensors")
assert "tensors agree" in verified
doctor = output_of("koila doctor")
assert "agrees with ATen" in doctor and torch.__version__ in doctor, doctor
assert ("NVRTC" in doctor) == bool(torch.version.cuda), doctor

# Another torch, in front of the real one.
Path("torch").mkdir()
Path("torch/__init__.py").touch()
Path("torch/version.py").write_text("__version__ = '2.9.1'")
for command in (["koila", "--version"], ["python", "-c", "import koila"]):
    environment = os.environ | {"PYTHONPATH": "."}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "cannot serve this torch 2.9.1" in done.stderr.splitlines()[-1], done.stderr
print(doctor, "The wheel works with torch ", torch.__version__, sep="")
