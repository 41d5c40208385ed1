"""The notebooks run from top to bottom, on the interpreter that runs the tests."""

import json
import os
import re
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from traitlets.config import Config

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """The name of a kernel for this interpreter and this checkout. "python3" could be any."""
    folder = tmp_path / "kernels" / "under-test"
    folder.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder / "kernel.json").write_text(json.dumps({"argv": argv, "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.chdir(tmp_path)
    return folder.name


def case(path):
    downloads = ".from_pretrained(" in path.read_text()
    return pytest.param(path, marks=[pytest.mark.network] if downloads else [], id=path.stem)


@pytest.mark.slow
@pytest.mark.parametrize("path", [case(path) for path in NOTEBOOKS])
def test_notebook_runs_and_makes_a_picture(path, kernel):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in code:
        cell.outputs = []
    no_ports = Config({"KernelManager": {"transport": "ipc"}})
    nbclient.NotebookClient(notebook, kernel_name=kernel, config=no_ports).execute()
    assert any("image/png" in output.get("data", {}) for cell in code for output in cell.outputs)


def test_notebooks_use_public_names_and_their_links_lead_somewhere():
    assert len(NOTEBOOKS) >= 4
    for path in NOTEBOOKS:
        for cell in nbformat.read(path, as_version=4).cells:
            if cell.cell_type == "code":
                assert not re.search(r"\._[a-zA-Z]|import _|fp8fn\.(kernels|cli)", cell.source)
            else:
                for target in re.findall(r"\]\((?!http)([^)#]+)", cell.source):
                    assert (path.parent / target).exists(), f"{path.name} links to {target}"
