"""scripts/check_layers.py on the project, and on small trees that break each of its rules."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_layers.py"
WINDOW = "namespace koila {\nstruct Window {};\n}  // namespace koila\n"
OWN_WINDOW = WINDOW.replace("struct Window {};", "namespace {\nclass Window {};\n}  // namespace")


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    done = subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)
    assert done.returncode == (1 if done.stderr else 0)
    return done.stderr


def test_the_project_keeps_to_its_layers():
    assert check(SCRIPT.parents[1], {}) == ""


@pytest.mark.parametrize(
    ("file", "header", "problem"),
    [
        ("runtime/plan/a.h", '"runtime/io/b.h"', ""),
        ("runtime/io/a.h", '"runtime/plan/b.h"', "runtime/plan is above runtime/io"),
        ("runtime/io/a.h", "<runtime/plan/b.h>", "runtime/plan is above runtime/io"),
        ("runtime/io/a.h", '"runtime/io/../plan/b.h"', "from the root"),
        ("runtime/io/a.h", '"b.h"', "from the root"),
        ("runtime/io/a.h", '"tests/support/b.h"', "from the root"),
        ("runtime/api/a.cpp", '"compiler/ir/b.h"', "compiler/ir is above runtime/api"),
        ("runtime/execute/a.h", '"koila/runner.h"', "runtime/api is above runtime/execute"),
        ("runtime/include/koila/error.h", '"koila/budget.h"', "is above runtime/support"),
        ("passes/partition/a.h", '"passes/pipeline.h"', "passes/pipeline is above"),
        ("compiler/import/a.cpp", '"compiler/import/torch/b.h"', ""),
        ("compiler/import/onnx/a.h", '"compiler/import/torch/b.h"', "are independent"),
        ("runtime/kernels/cpu/a.h", '"runtime/kernels/cuda/b.h"', "are independent"),
        ("tools/driver/run/a.h", '"runtime/api/b.h"', ""),
        ("tools/koila/a.cpp", '"koila/runner.h"', ""),
        ("tools/koila/a.cpp", '"tools/driver/run/b.h"', ""),
        ("tools/koila/a.cpp", '"runtime/api/b.h"', "neither public nor the driver's"),
        ("tools/python/a.cpp", '"tools/koilac/b.h"', "neither public nor the driver's"),
        ("runtime/utils/a.h", "<vector>", "is in no layer"),
    ],
)
def test_includes(tmp_path, file, header, problem):
    found = check(tmp_path, {file: f"#include {header}\n"})
    assert problem in found if problem else found == ""


@pytest.mark.parametrize(
    ("first", "second", "is_twice"),
    [
        (WINDOW, WINDOW, True),
        (WINDOW, WINDOW.replace("struct Window {}", "enum class Window : int {}"), True),
        (WINDOW, WINDOW.replace("struct Window {}", "using Window = int"), True),
        (WINDOW, OWN_WINDOW, True),
        (OWN_WINDOW, OWN_WINDOW, False),
        (WINDOW, WINDOW.replace("koila", "koila::cpu"), False),
        (WINDOW, WINDOW.replace(" {};", ";"), False),
    ],
)
def test_types(tmp_path, first, second, is_twice):
    found = check(tmp_path, {"runtime/io/a.cpp": first, "compiler/ir/b.cpp": second})
    twice = "koila::Window is defined in runtime/io/a.cpp and in compiler/ir/b.cpp\n"
    assert found == (twice if is_twice else "")


def test_a_tree_with_no_sources_does_not_pass(tmp_path):
    assert "has no sources" in check(tmp_path, {})
