"""Runs a PyTorch module inside a memory budget, with the whole batch's results.

model = koila.fit(model, budget="auto")
"""

import _koila_launcher

# First, since the rest of the package may fail on another torch, and less clearly.
from koila import _core  # noqa: F401
from koila._dry_run import dry_run
from koila._errors import BudgetError, CaptureError, CaptureWarning, Error
from koila._fit import Fitted, fit
from koila._lazy import lazy
from koila._plans.budget import Budget
from koila._plans.plan import Plan
from koila._record import global_loss as _global_loss  # noqa: F401  (backward() calls it)
from koila._record import operators as _operators  # noqa: F401  (it registers their rules)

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
