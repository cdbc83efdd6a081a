"""Builds the stand-in library, and provides the environment variables that preload it."""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent / "src"
OPTIONS = {
    "gpus": "number of GPUs (1)",
    "memory": "GPU size as CUDA reports it (16G)",
    "driver_reserved": "reserved by the driver; NVML's total is this plus the GPU size (448M)",
    "name": "GPU name (Stand-in GPU)",
    "capability": "compute capability, which decides PyTorch's attention kernel (8.0)",
    "context": "CUDA context size, reserved when this process first uses a GPU (300M)",
    "other": "held by another compute process (0)",
    "graphics": "held by a graphics process (0)",
    "shared": "a file through which processes see each other's usage",
    "refuse_beyond": "fail allocations past this total, although free memory is reported",
    "max_write": "drop larger copies and memsets to a GPU, so that it costs no RAM (1M)",
    "spill": "allocations that spill into host memory once the GPU is full, as on Windows (0)",
    "nvml": "normal, broken, wddm (no size for each process), "
    "wsl (no processes, no version 2 of the memory info, and a garbled name), "
    "container (the host's pids), isolated (an empty list of processes), mig (each GPU is an instance) or "
    "unified (no memory figures)",
}

_COMPILER = os.environ.get("CXX", "g++")
_DRIVER_INDEPENDENT_CALL = re.compile("Version|Property|ErrorString|StatusName|StatusString")


class UnavailableError(Exception):
    """This machine cannot run the stand-in."""


def get_option_variables(**options):
    if unknown := options.keys() - OPTIONS.keys():
        raise TypeError(f"the stand-in has no option {unknown.pop()}")
    return {f"STANDIN_{name.upper()}": str(value) for name, value in options.items()}


def get_library_variables():
    directory = _build_libraries()
    cudnn_directory = _require_nvidia_file("*/lib/libcudnn.so.*").parent  # TensorFlow asks the real one for its version
    prepended = {"LD_PRELOAD": [directory / "libstandin.so"], "LD_LIBRARY_PATH": [directory, cudnn_directory]}
    variables = {
        name: os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))
        for name, paths in prepended.items()
    }
    variables["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"  # the stand-in cuDNN has no attention plans
    if ptxas := _find_package_file("nvidia", "cuda_nvcc/bin/ptxas"):
        # Kernels that do nothing cannot be timed, and there are no CUDA graphs.
        flags = [f"cuda_data_dir={ptxas.parents[1]}", "autotune_level=0", "enable_command_buffer="]
        variables["XLA_FLAGS"] = " ".join(f"--xla_gpu_{flag}" for flag in flags)
    return variables


def find_tensorflow_symbol_directory():
    """Return the directory in which TensorFlow's wheel lists its CUDA calls, or None without the wheel."""
    return _find_package_file("tensorflow", "include/xla/tsl/cuda")


@cache
def _build_libraries():
    if platform.system() != "Linux":
        raise UnavailableError("the stand-in GPU runs only on Linux")
    if missing := [tool for tool in (_COMPILER, "nm") if not shutil.which(tool)]:
        raise UnavailableError(f"the stand-in GPU needs {missing[0]} to build")
    header = _find_package_file("nvidia", "cu13/include/cuda.h") or _require_nvidia_file("cuda_runtime/include/cuda.h")
    libraries = [_require_nvidia_file(f"*/lib/lib{name}.so.*") for name in ("cublas", "cublasLt", "cudnn")]
    inputs = [Path(__file__), header, *sorted(path for path in SOURCE_DIRECTORY.rglob("*") if path.is_file())]
    other_inputs = repr(
        [[library.stat().st_size for library in libraries], _list_tensorflow_symbols("cuda", "cudart")]
    ).encode()
    key = hashlib.sha256(b"".join(path.read_bytes() for path in inputs) + other_inputs).hexdigest()[:16]
    directory = Path(__file__).parents[2] / "build" / "standin" / key
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        # Built in a temporary directory and renamed, because parallel test workers may build at once.
        with tempfile.TemporaryDirectory(dir=directory.parent) as build_directory:
            _compile_libraries(Path(build_directory, key), header.parent, libraries)
            with suppress(OSError):
                Path(build_directory, key).rename(directory)
    return directory


def _compile_libraries(directory, include, libraries):
    directory.mkdir()
    exported = subprocess.check_output(["nm", "-D", "--defined-only", *libraries], text=True)
    stubbed_calls = [
        name for name in re.findall(r" T ((?:cublas|cudnn)\w+)", exported) if not _DRIVER_INDEPENDENT_CALL.search(name)
    ]
    # One file under several names is loaded once, so both frameworks and NVML share one state.
    _link_library(
        directory / "libstandin.so",
        ["libcuda.so.1", "libnvidia-ml.so.1"],
        stubbed_calls + _list_tensorflow_symbols("cuda"),
        ["-std=c++17", f"-I{SOURCE_DIRECTORY}", "-isystem", include, *SOURCE_DIRECTORY.glob("*.cpp"), "-ldl"],
    )
    if symbol_directory := find_tensorflow_symbol_directory():
        # TensorFlow registers no GPU unless it can open all of these. What libstandin.so defines comes first.
        _link_library(
            directory / "libruntime12.so",
            [
                "libcudart.so.12",
                "libcublas.so.12",
                "libcublasLt.so.12",
                "libcufft.so.11",
                "libcusolver.so.11",
                "libcusparse.so.12",
            ],
            _list_tensorflow_symbols("cudart", "cublas", "cublasLt"),
            [
                "-isystem",
                symbol_directory.parents[2] / "third_party/gpus/cuda/include",
                "-xc",
                SOURCE_DIRECTORY / "runtime12.c",
            ],
        )


def _link_library(library, aliases, succeeding_calls, arguments):
    stub_source = library.with_suffix(".cpp")
    stub_source.write_text(
        "".join(f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in set(succeeding_calls))
    )
    subprocess.check_call([_COMPILER, "-O1", "-Wall", "-shared", "-fPIC", stub_source, *arguments, "-o", library])
    for alias in aliases:
        library.with_name(alias).symlink_to(library.name)


def _list_tensorflow_symbols(*libraries):
    symbol_directory = find_tensorflow_symbol_directory()
    return (
        re.findall(r'"(\w+)"', "".join((symbol_directory / f"{name}.inc").read_text() for name in libraries))
        if symbol_directory
        else []
    )


def _require_nvidia_file(pattern):
    if path := _find_package_file("nvidia", pattern):
        return path
    raise UnavailableError("the stand-in GPU needs PyTorch's CUDA 12 or 13 build")


def _find_package_file(package, pattern):
    spec = importlib.util.find_spec(package)
    roots = spec.submodule_search_locations if spec else []
    return next((path for root in roots for path in Path(root).glob(pattern)), None)
