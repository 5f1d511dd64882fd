"""Fixtures that drive the built programs as a user would. KOILA_BIN names their folder."""

import copy
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

ROOT = Path(__file__).parents[2]
BIN = Path(os.environ.get("KOILA_BIN", ROOT / "build/bin")).resolve()


class Shell:
    """A scratch folder, in which `models` is the project's and the programs are on the PATH."""

    def __init__(self, folder):
        self.folder = folder
        # Scratch grows with the threads, and the tests' budgets are small.
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "2"}
        self.environment["PYTHONPATH"] = str(BIN.parent / "python")
        (folder / "models").symlink_to(ROOT / "models")

    def __truediv__(self, name):
        return self.folder / name

    def start(self, command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen(
            shlex.split(command), cwd=self.folder, env=self.environment, text=True, **pipes
        )

    def call(self, command):
        return subprocess.run(
            shlex.split(command),
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=600,
        )

    def run(self, command):
        done = self.call(command)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def files(self):
        return {path: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}

    def refuse(self, command, *words, status=1):
        """The command fails with a message that has these words, and changes no file."""
        before = self.files()
        done = self.call(command)
        assert done.returncode == status, done.stderr
        assert [word for word in words if word not in done.stderr] == [], done.stderr
        assert "frame #" not in done.stderr
        assert self.files() == before

    def save(self, name, **tensors):
        save_file(tensors, self / name)

    def export(self, module, x, name="model.onnx", **options):
        """From the input `x` to `logits`, for any batch."""
        settings = {
            "dynamo": False,
            "opset_version": 17,
            "training": torch.onnx.TrainingMode.PRESERVE,
            "do_constant_folding": False,
            "output_names": ["logits"],
            "dynamic_axes": {"x": {0: "batch"}},
        }
        torch.onnx.export(
            copy.deepcopy(module),
            (x,),
            self / name,
            input_names=["x"],
            **settings | options,
        )


@pytest.fixture
def shell(tmp_path):
    torch.manual_seed(0)
    return Shell(tmp_path)


@pytest.fixture(scope="module")
def module_shell(tmp_path_factory):
    """For files that a module's tests share."""
    torch.manual_seed(0)
    return Shell(tmp_path_factory.mktemp("module"))


@pytest.fixture
def digits(shell):
    """A shell that has plan.json, the digits model for batches of 256 in a small budget."""
    shell.run(
        "koilac models/digits.onnx --loss cross-entropy --output logits --dim batch=256 "
        "--device cpu --budget 3MiB -o plan.json"
    )
    return shell
