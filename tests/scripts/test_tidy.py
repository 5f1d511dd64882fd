"""scripts/tidy.py with the real clang-tidy, on a project of one batch and one lone file."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = {
    "runtime/a.h": '#include "runtime/deep.h"\n',
    "runtime/deep.h": "int deep();\n",
    "runtime/a.cpp": '#include "runtime/a.h"\n',
    "runtime/b.cpp": "int second();\n",
    "runtime/lone.cpp": "int lone();\n",
    "build/batch.cxx": '#include "runtime/a.cpp"  // NOLINT\n#include "runtime/b.cpp"  // NOLINT\n',
}


def configure(root, flags=""):
    commands = [
        {"file": f"{root}/{file}", "command": f"g++ -I{root} -std=c++20 {flags} -o x.o -c {file}"}
        for file in ("build/batch.cxx", "runtime/lone.cpp")
    ]
    (root / "build/compile_commands.json").write_text(json.dumps(commands))


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    shutil.copy(ROOT / ".clang-tidy", root)
    configure(root)
    return root


def tidy(root, *files):
    files = files or ("runtime/a.cpp", "runtime/b.cpp", "runtime/lone.cpp")
    return subprocess.run(
        [sys.executable, ROOT / "scripts/tidy.py", "build", *files, "--passed", "../passed"],
        cwd=root,
        env={"CXX": "g++"} | os.environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def units_checked(root, *files):
    done = tidy(root, *files)
    assert done.returncode == 0, done.stdout
    return int(done.stdout.split()[1])


def test_a_unit_is_checked_again_only_when_something_that_it_reads_changes(project):
    assert units_checked(project, "runtime/deep.h") == 1
    assert units_checked(project) == 1
    assert units_checked(project) == 0
    (project / "runtime/deep.h").write_text("int deeper();\n")
    assert units_checked(project) == 1
    configure(project, "-DMORE")
    assert units_checked(project) == 2
    with (project / ".clang-tidy").open("a") as checks:
        checks.write("# another check\n")
    assert units_checked(project) == 2

    clone = project.rename(project.with_name("clone"))
    configure(clone, "-DMORE")
    assert units_checked(clone) == 0


@pytest.mark.parametrize(
    ("file", "text", "finding"),
    [
        ("runtime/deep.h", "int BadName();\n", "readability-identifier-naming"),
        ("runtime/b.cpp", "int* pointer() { return 0; }\n", "modernize-use-nullptr"),
        ("runtime/b.cpp", "namespace a {}\nnamespace b = a;\n", "alias b is unused"),
    ],
)
def test_a_finding_in_a_batch_fails_each_time(project, file, text, finding):
    assert units_checked(project) == 2
    (project / file).write_text(text)
    for _ in range(2):
        done = tidy(project)
        assert done.returncode == 1
        assert finding in done.stdout and file in done.stdout


def test_a_source_that_no_unit_holds_does_not_pass(project):
    (project / "runtime/forgotten.cpp").touch()
    done = tidy(project, "runtime/forgotten.cpp")
    assert done.returncode == 1
    assert "does not compile" in done.stdout
