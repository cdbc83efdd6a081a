"""Installs the wheel into each environment, and runs tests there. Start it with `dev.py matrix`."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TEST_TOOLS = "cloudpickle hypothesis ipykernel pytest"
SMOKE_TEST = ["tests/matrix/main_job.py"]
ALL_TESTS = ["--override-ini=python_files=test_*.py main_job.py", "--numprocesses=2", "--dist=loadfile"]
REPORTED_PACKAGES = ("anywidget", "ipykernel", "ipython", "ipywidgets", "keras", "numpy", "tensorflow", "torch")
XLA_REQUIREMENT = "nvidia-cuda-nvcc-cu12;sys_platform=='linux'"


class Environment(NamedTuple):
    python: str
    packages: str  # installed before the wheel
    uses_lower_bounds: bool = False
    runs_all_tests: bool = False  # otherwise only the smoke test


ENVIRONMENTS = {
    "colab": Environment(
        "3.13",
        "ipython==7.34.0 ipywidgets==7.7.1 ipykernel==6.17.1 traitlets==5.7.1 anywidget==0.9.21 numpy==2.1.3 "
        f"nvidia-ml-py==13.610.43 torch==2.11.0 tensorflow==2.20.0 keras==3.13.2 {XLA_REQUIREMENT}",
    ),
    "kaggle": Environment("3.12", "ipython==7.34.0 ipywidgets==8.1.5 ipykernel==6.17.1 torch==2.10.0"),
    "oldest": Environment("3.12", "torch==2.8.0 ipykernel==6.17.1", uses_lower_bounds=True),
    "newest": Environment(
        "3.14", f"torch tensorflow numpy<2.6 {XLA_REQUIREMENT}"
    ),  # TensorFlow 2.22 fails to import with 2.6
    "python315": Environment("3.15", "torch", runs_all_tests=True),  # TensorFlow has no build for it
}


def run_uv(*arguments: str | Path) -> str:
    return subprocess.check_output([sys.executable, "-m", "uv", "--quiet", *arguments], text=True)


def list_installed_packages(python: Path) -> set[str]:
    packages = json.loads(run_uv("pip", "list", "--python", python, "--format=json"))
    return {f"{package['name']}=={package['version']}" for package in packages}


def test_environment(environment: Environment, wheel: Path) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        python = Path(directory, "Scripts" if os.name == "nt" else "bin", "python")
        run_uv("venv", "--seed", "--python", environment.python, directory)
        packages = [*environment.packages.split(), *TEST_TOOLS.split()]
        if environment.uses_lower_bounds:
            packages += read_lower_bounds(wheel)
        run_uv("pip", "install", "--python", python, *packages)
        initial_packages, requirement = (
            list_installed_packages(python),
            f"{wheel}[dev]" if environment.runs_all_tests else wheel,
        )
        subprocess.check_call([python, "-m", "pip", "install", "--quiet", requirement])  # users install with pip
        if replaced_packages := initial_packages - list_installed_packages(python):
            print(f"Installing replaced {', '.join(sorted(replaced_packages))}.")
            return False
        print(
            " ".join(
                sorted(
                    package
                    for package in list_installed_packages(python)
                    if package.partition("=")[0] in REPORTED_PACKAGES
                )
            ),
            flush=True,
        )
        variables = {name: value for name, value in os.environ.items() if name not in ("CI", "PYTHONPATH")}
        arguments = ALL_TESTS if environment.runs_all_tests else SMOKE_TEST
        return not subprocess.call([python, "-m", "pytest", "-q", *arguments], cwd=ROOT, env=variables)


def read_lower_bounds(wheel: Path) -> list[str]:
    (distribution,) = distributions(path=[str(wheel)])
    return [package.replace(">=", "==") for package in distribution.requires or [] if "extra" not in package]


def main(names: list[str]) -> int:
    if unknown := set(names) - ENVIRONMENTS.keys():
        sys.exit(f"unknown environment {unknown.pop()!r}; choose from {', '.join(ENVIRONMENTS)}")
    with tempfile.TemporaryDirectory() as directory:
        run_uv("build", "--wheel", "--out-dir", directory, ROOT)
        (wheel,) = Path(directory).glob("*.whl")
        outcomes = {name: test_environment(ENVIRONMENTS[name], wheel) for name in names or ENVIRONMENTS}
    print("\n".join(f"{name}: {'passed' if has_passed else 'FAILED'}" for name, has_passed in outcomes.items()))
    return int(not all(outcomes.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
