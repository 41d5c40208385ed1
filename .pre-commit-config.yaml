# The checks that .ci/run starts with, from the project's own environment.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: scripts/env ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: scripts/env ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
        require_serial: true
      - id: mypy
        name: mypy
        entry: scripts/env mypy
        language: system
        files: ^(fp8fn/|pyproject\.toml$)
        pass_filenames: false
