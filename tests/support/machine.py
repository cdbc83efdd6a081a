"""Runs processes and kernels with a real GPU, stand-in GPUs or no GPU."""

import marshal
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType

import cloudpickle
import pytest

from tests.standin.build import UnavailableError, get_library_variables, get_option_variables
from tests.support.kernel import Kernel

ROOT = Path(__file__).parents[2]
_SERVER_COMMAND = [sys.executable, "-m", "tests.support.fork_server"]
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL and ROCm


def detect_real_gpu():
    """Importing torch takes seconds, so it is skipped on Linux without a GPU device file or a preloaded driver."""
    has_driver = "LD_PRELOAD" in os.environ or any(Path(path).exists() for path in _GPU_DEVICE_FILES)
    if sys.platform == "linux" and not has_driver:
        return False
    return subprocess.call([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]) == 0


class _JobPickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        """cloudpickle drops the code's file name, which distinguishes user code from library code."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


@dataclass(frozen=True)
class Machine:
    """By default it uses the real GPU if there is one, and otherwise a 16 GiB stand-in."""

    has_real_gpu: bool
    needs_standin: bool = False
    has_gpu: bool = True
    variables: dict = field(default_factory=dict)
    servers: dict = field(default_factory=dict)  # shared by every variant

    def with_standin(self, **options):
        """For tests that depend on the GPU's size, its other processes or injected errors."""
        return replace(self, needs_standin=True, variables=self.variables | get_option_variables(**options))

    def without_gpu(self):
        return replace(self, has_gpu=False, variables=self.variables | {"CUDA_VISIBLE_DEVICES": ""})

    def with_variables(self, **variables):
        return replace(self, variables=self.variables | variables)

    def get_environment(self):
        return os.environ | self._get_library_variables() | self.variables

    def start_kernel(self, directory):
        return Kernel(self.get_environment(), directory)

    def run(self, job):
        """Call `job` in a new process and return its result. As a decorator, it binds the name to that result."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "job")
            with path.open("wb") as file:
                pickle.dump(self.variables, file)
                _JobPickler(file).dump(job)
            # PyTorch reads its allocator's settings at import.
            if sys.platform == "linux" and "PYTORCH_CUDA_ALLOC_CONF" not in self.variables:
                server = self._get_server()
                print(path, file=server.stdin, flush=True)
                status = server.stdout.readline()
                sys.stderr.write(path.with_suffix(".log").read_text())
            else:
                status = subprocess.call([*_SERVER_COMMAND, path], env=self.get_environment(), cwd=ROOT)
            if not path.with_suffix(".outcome").exists():
                pytest.fail(f"the process died with status {status}")
            result, error = pickle.loads(path.with_suffix(".outcome").read_bytes())
        if error:
            pytest.fail(error, pytrace=False)
        return result

    def close(self):
        for server in self.servers.values():
            server.communicate()

    def _get_library_variables(self):
        if not self.has_gpu or (self.has_real_gpu and not self.needs_standin):
            return {}
        try:
            return get_library_variables()
        except UnavailableError as error:
            pytest.skip(str(error))

    def _get_server(self):
        libraries = self._get_library_variables()
        if bool(libraries) not in self.servers:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.servers[bool(libraries)] = subprocess.Popen(
                _SERVER_COMMAND, env=os.environ | libraries, cwd=ROOT, **pipes
            )
        return self.servers[bool(libraries)]


class TensorFlowMachine(Machine):
    def _get_server(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GPUMEM_PRELOAD", "tensorflow keras gpumem_magic.backends.tensorflow.recorder")
            return super()._get_server()
