"""The `fp8fn` command."""

import importlib.util
import os
import sys


def main() -> None:
    missing = [n for n in ("transformers", "typer") if importlib.util.find_spec(n) is None]
    if missing:
        sys.exit(
            f"error: the fp8fn command needs {', '.join(missing)}. Install fp8fn with its extra "
            "'train', as in: pip install '.[train]'"
        )
    os.environ["USE_HUB_KERNELS"] = "NO"
    from fp8fn.cli.app import app

    app(prog_name="fp8fn")


if __name__ == "__main__":
    main()
