"""`fp8fn doctor`: what this machine has, and whether its kernels are right."""

import importlib.metadata
import platform
from typing import Annotated

import torch
from typer import Option

import fp8fn
from fp8fn.cli import UserError, as_user_error
from fp8fn.cli.console import say, size
from fp8fn.cli.flags import RECIPES


def doctor(
    recipe: Annotated[
        list[str] | None,
        Option(help="A recipe to look at. May be repeated.", show_default="every FP8 recipe"),
    ] = None,
    device: Annotated[
        str | None, Option(help="Such as cpu or cuda:1.", show_default="the first GPU, or the CPU")
    ] = None,
    check: Annotated[bool, Option(help="Compare each kernel with plain torch.")] = True,
) -> None:
    """Show the kernels that each recipe gets on this machine, and check them."""
    where = _device(device)
    with as_user_error():
        kernels = {name: fp8fn.describe_kernels(name, where) for name in recipe or RECIPES}

    say(_versions())
    if where.type == "cuda":
        gpu = torch.cuda.get_device_properties(where)
        say(f"Device: {where}, {gpu.name} with {size(gpu.total_memory)}")
        if check:
            say("The first check compiles each kernel, which can take minutes.")
    else:
        say(f"Device: {where}. It has no FP8 matmul, so FP8 is emulated and is not faster.")

    failed = []
    for name, description in kernels.items():
        say(f"\n{name}\n  {description}")
        if check and not _passes(name, where):
            failed.append(name)
    if failed:
        raise UserError(f"do not train with {', '.join(failed)} on {where}.")


def _passes(recipe: str, device: torch.device) -> bool:
    try:
        checks = fp8fn.check_kernels(recipe, device)
    except Exception as error:  # from a compiler or a driver; the other recipes may still work
        say(f"  FAILED to run: {type(error).__name__}: {error}")
        return False
    wrong = [check for check in checks if not check.ok]
    for check in wrong:
        say(f"  MISMATCH in {check.kernel}: error {check.error:.1e} against {check.twin}")
    if checks:
        say(f"  {len(checks) - len(wrong)} of {len(checks)} kernels match their references")
    return not wrong


def _device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{i}" for i in range(gpus))]
    if name is not None and name not in present:
        raise UserError(f"--device is {name!r}, but this machine has {', '.join(present)}.")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def _versions() -> str:
    try:
        triton = f"Triton {importlib.metadata.version('triton')}"
    except importlib.metadata.PackageNotFoundError:
        triton = "no Triton"
    backends = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    built_for = [f"{name} {version}" for name, version in backends.items() if version]
    python, ours = f"Python {platform.python_version()}", f"fp8fn {fp8fn.__version__}"
    return ", ".join([ours, python, f"torch {torch.__version__}", *built_for, triton])
