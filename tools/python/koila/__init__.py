"""Runs a PyTorch module inside a memory budget, with the whole batch's results.

model = koila.fit(model, budget="auto")
"""

import _koila_launcher

# First, since the rest of the package may fail on another torch, and less clearly.
_koila_launcher.adapter()

from koila._dry_run import dry_run  # noqa: E402
from koila._errors import BudgetError, CaptureError, CaptureWarning, Error  # noqa: E402
from koila._fit import Fitted, fit  # noqa: E402
from koila._lazy import lazy  # noqa: E402
from koila._plans.budget import Budget  # noqa: E402
from koila._plans.plan import Plan  # noqa: E402
from koila._record import global_loss as _global_loss  # noqa: E402, F401  (backward() calls it)
from koila._record import operators as _operators  # noqa: E402, F401  (it registers their rules)

# For find_package(koila), as torch.utils.cmake_prefix_path is for find_package(Torch).
cmake_prefix_path = str(_koila_launcher.LIBRARIES / "cmake")

__all__ = [
    "Budget",
    "BudgetError",
    "CaptureError",
    "CaptureWarning",
    "Error",
    "Fitted",
    "Plan",
    "cmake_prefix_path",
    "dry_run",
    "fit",
    "lazy",
]
