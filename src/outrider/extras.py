"""The optional packages, and the command that adds them to this very installation."""

import re
import sys
from importlib.util import find_spec

from outrider.errors import InputError
from outrider.system import command_line

_MODULES = {
    "torch": ("torch",),
    "triton": ("torch", "triton"),
    "plot": ("matplotlib",),
    "serve": ("fastapi", "prometheus_client", "pydantic", "uvicorn"),
    "train": ("matplotlib", "safetensors", "torch"),
    "export": ("executorch", "torch", "torchao"),
}


def has_extra(extra: str) -> bool:
    return all(map(find_spec, _MODULES[extra]))


def require_extra(extra: str, job: str) -> None:
    """Cheap, as it imports nothing."""
    if missing := [name for name in _MODULES[extra] if find_spec(name) is None]:
        raise InputError(f"{job} needs {' and '.join(missing)}. {install_advice(extra)}")


def install_advice(extra: str) -> str:
    """It names this Python and the packages themselves, so it needs no source folder and no activated environment."""
    from importlib import metadata

    own = next(iter(metadata.distributions(name="outrider")), None)
    listed = (re.fullmatch(rf"(.+?) *; *extra == ['\"]{extra}['\"]", line) for line in (own and own.requires) or ())
    packages = [found[1] for found in listed if found] or _MODULES[extra]
    if own and (own.read_text("INSTALLER") or "").strip() == "uv":
        command = ["uv", "pip", "install", "--python", sys.executable]
    elif find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install"]
    else:
        command = ["pip", "--python", sys.executable, "install"]
    return f"Install the `{extra}` extra: {command_line([*command, *packages])}"
