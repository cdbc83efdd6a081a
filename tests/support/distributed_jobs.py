"""Runs real two-rank jobs, and writes the files of larger jobs from a stored recording."""

import json
import socket
import subprocess
import sys
from dataclasses import replace

import gpumem_magic as gm
from gpumem_magic.trace import file
from gpumem_magic.trace.model import Rank
from tests.support.machine import ROOT

SCRIPT_PREAMBLE = """import json, os, pathlib, sys, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.cuda.set_device(rank)
def write_results(**results): pathlib.Path(f"results{rank}.json").write_text(json.dumps(results))
"""


def run_torchrun(gpu, directory, script, *launcher_args):
    """`launcher_args` precede the script's name."""
    (directory / "train.py").write_text(SCRIPT_PREAMBLE + script)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = gpu.with_standin(gpus=2, memory="2G").with_variables(GLOO_SOCKET_IFNAME="lo").get_environment()
    command = [sys.executable, *launcher, *launcher_args, "train.py"]
    return subprocess.run(command, capture_output=True, text=True, cwd=directory, env=environment, timeout=180)


def read_rank_results(directory):
    return [json.loads((directory / f"results{rank}.json").read_text()) for rank in range(2)]


def write_rank_files(path, rank_indexes, world_size, *, job="a", started_s=0, fixture="resnet18"):
    trace = gm.load(ROOT / f"tests/data/{fixture}.gpumem").trace
    for rank_index in rank_indexes:
        rank_trace = replace(
            trace,
            name="",
            id=f"{job}{world_size}{started_s}{rank_index}",
            rank=Rank(rank_index, world_size, job, started_s, started_s + 5),
        )
        path.with_suffix(f".rank{rank_index}.gpumem").write_bytes(file.serialize_trace(rank_trace))
    return path


def get_findings_by_cause(summary):
    return {finding["cause"]: finding for finding in summary["findings"]}
