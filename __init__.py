"""Secateur, a pruning compiler. The public names load on first use, so that importing is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import analyze, apply, compact, compile, frontier, load
    from .compiler.analysis import Analysis
    from .compiler.criteria import Evidence, register_criterion
    from .compiler.errors import GoalError, InputError, ParityError, SecateurError
    from .compiler.groups import Group
    from .compiler.plan import Keep, Plan
    from .compiler.protocols import Target
    from .compiler.report import Report
    from .latency import Lut, bench
    from .result import Result

__all__ = [
    "Analysis",
    "Evidence",
    "GoalError",
    "Group",
    "InputError",
    "Keep",
    "Lut",
    "ParityError",
    "Plan",
    "Report",
    "Result",
    "SecateurError",
    "Target",
    "analyze",
    "apply",
    "bench",
    "compact",
    "compile",
    "frontier",
    "load",
    "register_criterion",
]

_HOMES = {
    "Analysis": ".compiler.analysis",
    "Group": ".compiler.groups",
    "Report": ".compiler.report",
    "Result": ".result",
    "Target": ".compiler.protocols",
    **dict.fromkeys(["Evidence", "register_criterion"], ".compiler.criteria"),
    **dict.fromkeys(["Lut", "bench"], ".latency"),
    **dict.fromkeys(["Keep", "Plan"], ".compiler.plan"),
    **dict.fromkeys(
        ["GoalError", "InputError", "ParityError", "SecateurError"], ".compiler.errors"
    ),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'secateur' has no attribute '{name}'")
    return getattr(import_module(_HOMES.get(name, ".api"), __name__), name)


def __dir__() -> list[str]:
    return __all__
