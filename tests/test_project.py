"""What the documentation promises, and the rules that the tests keep."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", sorted(p for p in PAGES if "```python" in p.read_text()), ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    (tmp_path / "example.py").write_text(code)
    runpy.run_path("example.py", run_name="__main__")


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.slow
def test_import_needs_no_extra_and_no_triton_and_changes_no_setting():
    code = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "typer", "matplotlib", "triton"]))
import torch, torch._dynamo, torch._inductor.config
def settings():
    configs = torch._dynamo.config, torch._inductor.config
    return [c.get_config_copy() for c in configs], torch.get_num_threads(), torch.rand(1).item()
torch.manual_seed(0)
before = settings()
torch.manual_seed(0)
import fp8fn
assert settings() == before
print(fp8fn.linear(torch.ones(1, 2), torch.ones(1, 2)).item())
"""
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
    assert float(done.stdout) == 2


def imported_modules(path):
    """Every dotted name that a file's import statements could mean as a module."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            yield from (f"{package}.{alias.name}" for alias in node.names)


def test_no_test_module_is_imported():
    paths = list(ROOT.glob("tests/**/*.py"))
    tests = {path.stem for path in paths if path.stem.startswith("test_")}
    for path in paths:
        for name in imported_modules(path):
            assert tests.isdisjoint(name.split(".")), f"{path}: move {name} to a support module"
