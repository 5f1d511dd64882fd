"""Runs a PyTorch module inside a memory budget, with the whole batch's results.

model = koila.fit(model, budget="auto")
"""

import _koila_launcher

# Before the compiled part is loaded, since another torch could crash it.
_koila_launcher.check_torch()

from koila._dry_run import dry_run  # noqa: E402
from koila._errors import BudgetError, CaptureError, CaptureWarning, Error  # noqa: E402
from koila._fit import Fitted, fit  # noqa: E402
from koila._lazy import lazy  # noqa: E402
from koila._plans.budget import Budget  # noqa: E402
from koila._plans.plan import Plan  # noqa: E402
from koila._record import global_loss as _global_loss  # noqa: E402, F401  (backward() calls it)
from koila._record import operators as _operators  # noqa: E402, F401  (it registers their rules)

__all__ = [
    "Budget",
    "BudgetError",
    "CaptureError",
    "CaptureWarning",
    "Error",
    "Fitted",
    "Plan",
    "dry_run",
    "fit",
    "lazy",
]
