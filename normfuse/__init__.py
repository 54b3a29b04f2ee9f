"""normfuse takes normalization out of trained models, and checks that they still compute the same."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from normfuse.errors import NormfuseError

if TYPE_CHECKING:
    from normfuse.driver.api import freeze, inspect, optimize, verify
    from normfuse.driver.pipeline import Result
    from normfuse.report import Report
    from normfuse.verification import Verdict

__version__ = "0.2.0"
__all__ = ["NormfuseError", "Report", "Result", "Verdict", "freeze", "inspect", "optimize", "verify"]

# Git writes the link `passes` as a plain file where it has no symlinks. The folder lies beside this one.
if os.path.isfile(os.path.join(__path__[0], "passes")):
    __path__.append(os.path.dirname(__path__[0]))

_HOMES = {"Report": "report", "Result": "driver.pipeline", "Verdict": "verification"}


def __getattr__(name: str) -> Any:
    """Loaded on first use: `normfuse --help` and a saved module need none of the compiler."""
    if name not in __all__:
        raise AttributeError(f"module 'normfuse' has no attribute {name!r}")
    return getattr(import_module(f"normfuse.{_HOMES.get(name, 'driver.api')}"), name)


def restore_forward(*saved: Any) -> Any:
    """A module that `torch.save` has written names only this and `restore_adapter`, so both must stay."""
    return import_module("normfuse.driver.optimizer").restore_forward(*saved)


def restore_adapter(*saved: Any) -> Any:
    return import_module("normfuse.modules.rescaled.adapter").restore(*saved)
