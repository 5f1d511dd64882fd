"""scikit-build-core's backend, which also asks for a torch to build for if none is installed."""

import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def get_requires_for_build_wheel(  # type: ignore[no-redef]
    config_settings: dict[str, Any] | None = None,
) -> list[str]:
    # pip hides the installed packages from a build by a PYTHONPATH of its own, which -E ignores.
    search = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    is_missing = subprocess.run([sys.executable, "-E", "-c", search]).returncode != 0
    return build.get_requires_for_build_wheel(config_settings) + ["torch>=2.10"] * is_missing
