"""Where the options of `fp8fn train` come from: flags, then --config, then the run to resume."""

import math
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from fp8fn._checks import nearest
from fp8fn.cli import UserError, resume
from fp8fn.cli.data.decoding import read_text
from fp8fn.cli.data.files import DataFile, expand_home

Pairs = Iterable[tuple[str, Any]]

_MESH = {"pp", "dp", "ep", "cp", "tp"}
# An option among the first replaces what a weaker source says about all of the second.
_REPLACES = (({"steps", "epochs"}, {"steps", "epochs"}),)
_REPLACES_IN_RUN = (*_REPLACES, (_MESH, {*_MESH, "fp8_ring", "overlap", "stages"}))


class TrainCommand(TyperCommand):
    """Fills in the options that the command line leaves out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, args)
        given = {name for name in ctx.params if ctx.get_parameter_source(name).name != "DEFAULT"}
        if file := ctx.params["config"]:
            given |= self._fill(ctx, _read(Path(file)), given, _REPLACES, file)
        if ctx.params["resume"] and (out := ctx.params["out"]):
            stored = resume.read_options(Path(out))
            ranks = str(math.prod(stored.get(axis, 1) for axis in _MESH))
            if os.environ.get("WORLD_SIZE", ranks) != ranks:  # this job cannot have that mesh
                given |= _MESH
            self._fill(ctx, stored.items(), given, _REPLACES_IN_RUN, f"the options of {out}")
        return rest

    def _fill(
        self, ctx: Any, values: Pairs, given: set[str], replaces: Any, where: str
    ) -> set[str]:
        """Set those of `values` that are not `given`, checked as flags are. Returns their names."""
        params = {param.name: param for param in self.params if param.name != "config"}
        closed = given.union(*(group for names, group in replaces if names & given))
        filled = set()
        for key, value in values:
            name = key.replace("-", "_")
            if name not in params:
                raise UserError(
                    f"{where}: there is no option {key!r}. The nearest are "
                    f"{nearest(name, map(str, params))}."
                )
            if name in filled:
                raise UserError(f"{where}: {key!r} is there twice.")
            if name not in closed and value is not None:
                ctx.params[name] = _as_flag(ctx, params[name], value, f"{where}: {key}")
                filled.add(name)
        return filled


def _as_flag(ctx: Any, param: Any, value: Any, where: str) -> Any:
    """Through text, so that 1.5 steps are refused and not rounded."""
    items = value if isinstance(value, list) and param.multiple else [value]
    if any(item is None or isinstance(item, list | dict) for item in items):
        raise UserError(f"{where} must be {'a list of values or ' * param.multiple}one value.")
    texts = [expand_home(str(item)) for item in items]
    try:
        return param.process_value(ctx, texts if param.multiple else texts[0])
    except typer.BadParameter as error:
        raise UserError(f"{where}: {error.message}") from None


def _read(path: Path) -> Pairs:
    import yaml

    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml"):
        raise UserError(f"--config must end in .toml, .yaml or .yml, not {path}.")
    try:
        text = "".join(read_text(DataFile(str(path), path)))
        if suffix == ".toml":
            return tomllib.loads(text).items()
        # As nodes, so that a repeated key is seen, and `010` or `no` reaches its flag as typed.
        root = yaml.compose(text, yaml.SafeLoader)
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must map the names of options to their values.")
    return [(str(key.value), _from_yaml(node)) for key, node in root.value]


def _from_yaml(node: Any) -> Any:
    if node.id == "scalar":
        return None if node.tag.endswith(":null") else node.value
    return [x.value for x in node.value] if node.id == "sequence" else {}
