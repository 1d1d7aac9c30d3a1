"""Secateur, a pruning compiler. The public names load on first use, so that importing is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import analyze as analyze
    from .api import apply as apply
    from .api import compact as compact
    from .api import compile as compile
    from .api import frontier as frontier
    from .api import load as load
    from .compiler.analysis import Analysis as Analysis
    from .compiler.candidates import Candidate as Candidate
    from .compiler.criteria import Evidence as Evidence
    from .compiler.criteria import register_criterion as register_criterion
    from .compiler.custom import register_rule as register_rule
    from .compiler.edits import Keep as Keep
    from .compiler.errors import GateError as GateError
    from .compiler.errors import GoalError as GoalError
    from .compiler.errors import InputError as InputError
    from .compiler.errors import ParityError as ParityError
    from .compiler.errors import SecateurError as SecateurError
    from .compiler.groups import Group as Group
    from .compiler.plan import Plan as Plan
    from .compiler.protocols import Target as Target
    from .compiler.recovery import Recovery as Recovery
    from .compiler.recovery import cubic_schedule as cubic_schedule
    from .compiler.report import Report as Report
    from .frontends.targets.registry import register_target as register_target
    from .frontends.torch.sparse import to_semi_structured as to_semi_structured
    from .latency import Lut as Lut
    from .latency import bench as bench
    from .result import Result as Result
    from .training import GradualPruning as GradualPruning
    from .training import recover as recover

_NAMES = {
    ".api": "analyze apply compact compile frontier load",
    ".compiler.analysis": "Analysis",
    ".compiler.candidates": "Candidate",
    ".compiler.criteria": "Evidence register_criterion",
    ".compiler.custom": "register_rule",
    ".compiler.edits": "Keep",
    ".compiler.errors": "GateError GoalError InputError ParityError SecateurError",
    ".compiler.groups": "Group",
    ".compiler.plan": "Plan",
    ".compiler.protocols": "Target",
    ".compiler.recovery": "Recovery cubic_schedule",
    ".compiler.report": "Report",
    ".frontends.targets.registry": "register_target",
    ".frontends.torch.sparse": "to_semi_structured",
    ".latency": "Lut bench",
    ".result": "Result",
    ".training": "GradualPruning recover",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'secateur' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
