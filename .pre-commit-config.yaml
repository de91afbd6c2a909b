# The tools come from the `dev` extra in .venv, so the hooks and `make lint` always agree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        types_or: [c, c++, cuda]
