"""scripts/environment.sh on a machine with no package manager, and a stand-in for the download."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = ("awk", "bash", "cat", "chmod", "cmp", "cp", "dirname", "mkdir", "realpath", "uname")

# What the stand-in for curl serves: an installer of a micromamba that records its arguments.
INSTALLER = r"""
[[ $INIT_YES == no && $CONDA_FORGE_YES == no ]] || exit 1
mkdir -p "$BIN_FOLDER"
printf '#!/bin/sh\necho "$*" >> calls\nmkdir -p .env/conda-meta\n' > "$BIN_FOLDER/micromamba"
chmod +x "$BIN_FOLDER/micromamba"
"""


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "a.yml").write_text("a")
    (tmp_path / "b.yml").write_text("b")
    (tmp_path / "installer").write_text(INSTALLER)
    (tmp_path / "bin").mkdir()
    for name in PROGRAMS:
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def call(clone, commands, curl="cat installer", **variables):
    script = f"set -euo pipefail; source scripts/environment.sh; curl() {{ {curl}; }}; {commands}"
    environment = {"PATH": str(clone / "bin")} | variables
    return subprocess.run(
        ["bash", "-c", script], cwd=clone, env=environment, capture_output=True, text=True
    )


def test_each_file_is_installed_once_and_again_when_it_changes(clone):
    for commands in ("a.yml", "a.yml b.yml", "a.yml b.yml; echo c > a.yml; use_environment a.yml"):
        done = call(clone, f"use_environment {commands}")
        assert done.returncode == 0, done.stderr
    assert (clone / "calls").read_text().splitlines() == [
        f"env create --yes --prefix {clone}/.env --file a.yml",
        f"env update --prefix {clone}/.env --file b.yml",
        f"env update --prefix {clone}/.env --file a.yml",
    ]


def test_a_failed_download_says_what_to_do(clone):
    done = call(clone, "use_environment a.yml", curl="false")
    assert done.returncode == 1
    assert "Install micromamba, mamba or conda" in done.stderr


def test_a_wrong_koila_env_is_refused(clone):
    done = call(clone, "use_environment a.yml", KOILA_ENV=str(clone / "nowhere"))
    assert done.returncode == 1
    assert "nowhere" in done.stderr
    assert not (clone / ".env").exists()


def test_jobs_are_limited_by_memory(clone):
    assert call(clone, "nproc() { echo 64; }; awk() { echo 1000000; }; job_count").stdout == "1\n"
    assert call(clone, "nproc() { echo 1; }; job_count", KOILA_JOBS="5").stdout == "5\n"


def test_a_build_from_before_python_was_installed_is_configured_again(clone):
    (clone / "env/bin").mkdir(parents=True)
    commands = 'cmake() { echo "$*"; mkdir -p build; echo > build/build.ninja; }; configure'
    assert call(clone, commands, CONDA_PREFIX="env").stdout == "--preset default\n"
    assert call(clone, commands, CONDA_PREFIX="env").stdout == ""
    (clone / "env/bin/python").touch(0o755)
    assert "-DPython_EXECUTABLE=env/bin/python" in call(clone, commands, CONDA_PREFIX="env").stdout
    (clone / "build/python/koila").mkdir(parents=True)
    assert call(clone, commands, CONDA_PREFIX="env").stdout == ""
