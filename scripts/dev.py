"""Sets up .venv in this checkout, then: `lab` opens the quickstart, `test` runs the tests, `check` runs the linters.

.venv gets the Python of .python-version, whichever one runs this script. Further arguments go to JupyterLab or pytest.
`matrix [NAME ...]` tests the wheel with other versions of Python, Jupyter and the frameworks, and downloads several
GB for each environment.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
SCRIPTS_DIRECTORY_NAME = "Scripts" if os.name == "nt" else "bin"
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / SCRIPTS_DIRECTORY_NAME
PYTHON = str(PROGRAMS / "python")
UV_ENVIRONMENT = ROOT / "build" / "uv"
UV_PYTHON = str(UV_ENVIRONMENT / SCRIPTS_DIRECTORY_NAME / "python")


def run_command(*command: str) -> None:
    path = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", "")])
    if status := subprocess.call(command, cwd=ROOT, env=os.environ | {"PATH": path}):
        sys.exit(status)


def install_uv() -> None:
    venv.create(UV_ENVIRONMENT, clear=True, with_pip=True, symlinks=os.name != "nt")
    run_command(UV_PYTHON, "-m", "pip", "install", "--quiet", "uv")


def create_environment() -> None:
    """Replaces a .venv of another Python version. uv finds PYTHON_VERSION on this machine, or downloads it."""
    stamp = ENVIRONMENT / f"python-{PYTHON_VERSION}"
    if not stamp.exists():
        install_uv()
        run_command(UV_PYTHON, "-m", "uv", "venv", "--clear", "--seed", "--python", PYTHON_VERSION, str(ENVIRONMENT))
        stamp.touch()


def install_extra(extra: str) -> None:
    """Runs pip only when pyproject.toml has changed, so that later starts are quick and work offline."""
    create_environment()
    project_file, stamp = (ROOT / "pyproject.toml").read_bytes(), ENVIRONMENT / f"installed-{extra}"
    if not stamp.exists() or stamp.read_bytes() != project_file:
        run_command(PYTHON, "-m", "pip", "install", "--editable", f".[{extra}]")
        stamp.write_bytes(project_file)


def open_lab(arguments: list[str]) -> None:
    install_extra("lab")
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    run_command(PYTHON, "-m", "jupyterlab", "notebooks/quickstart.ipynb", *as_root, *arguments)


def run_tests(arguments: list[str]) -> None:
    install_extra("dev")
    run_command(PYTHON, "-m", "pytest", "--numprocesses=2", "--dist=loadfile", *arguments)


def run_linters(_arguments: list[str]) -> None:
    install_extra("dev")
    run_command(PYTHON, "-m", "ruff", "check")
    run_command(PYTHON, "-m", "ruff", "format", "--check")
    run_command(PYTHON, "-m", "mypy")
    run_command(str(PROGRAMS / "lint-imports"))
    npm = "npm.cmd" if os.name == "nt" else "npm"
    run_command(npm, "ci")
    run_command(npm, "run", "check")


def run_matrix(arguments: list[str]) -> None:
    install_uv()
    run_command(UV_PYTHON, "scripts/matrix.py", *arguments)


if __name__ == "__main__":
    tasks = {"lab": open_lab, "test": run_tests, "check": run_linters, "matrix": run_matrix}
    if sys.argv[1:2] not in [[name] for name in tasks]:
        sys.exit(__doc__)
    try:
        tasks[sys.argv[1]](sys.argv[2:])
    except KeyboardInterrupt:
        sys.exit(130)
