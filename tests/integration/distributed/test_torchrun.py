"""Real jobs of two ranks over gloo."""

import json
import textwrap
from types import SimpleNamespace

import pytest

import gpumem_magic as gm
from gpumem_magic.cli import commands
from tests.support.distributed_jobs import get_findings_by_cause, read_rank_results, run_torchrun
from tests.support.machine import ROOT

RUN_COMMAND = ("-m", "gpumem_magic", "run")

DDP = """
model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024)).cuda()
model = nn.parallel.DistributedDataParallel(model, init_sync=False)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    model(torch.empty(8192 if rank else 64, 1024, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
write_results(peak=torch.cuda.max_memory_allocated(), weights=sum(parameter.nbytes for parameter in model.parameters()))
"""

WRAPPERS = """
import gc, gpumem_magic as gm
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

def ddp(net):
    return nn.parallel.DistributedDataParallel(net, init_sync=False, gradient_as_bucket_view=True)
def fsdp1(net):
    net[0] = FullyShardedDataParallel(checkpoint_wrapper(net[0]))
    return FullyShardedDataParallel(net)
def fsdp2(net):
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    fully_shard(net[0], mesh=mesh)
    return fully_shard(net, mesh=mesh)

def train(wrap):
    count = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    model = wrap(nn.Sequential(nn.Sequential(nn.Linear(1024, 1024, False)), nn.Linear(1024, 1024, False)).cuda())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        model(torch.empty(8, 1024, device="cuda")).sum().backward()
        optimizer.step()
    spike = torch.empty(2**28, dtype=torch.uint8, device="cuda")  # puts the peak where every tensor is live
    return torch.cuda.memory_stats()["allocation.all.allocated"] - count

counts = {}
train(ddp)
for wrap in (ddp, fsdp1, fsdp2):
    plain = train(wrap)
    gc.collect()
    with gm.record(name=wrap.__name__):
        counts[wrap.__name__] = [plain, train(wrap)]
write_results(**counts)
"""

RANK_1_FAILS = """
tensor = torch.empty(2**20, dtype=torch.uint8, device="cuda")
dist.barrier()
if rank:
    torch.empty(2**32, dtype=torch.uint8, device="cuda")
"""
BLOCKS = """
import gpumem_magic as gm
def allocate(size_mib): torch.empty(size_mib << 20, dtype=torch.uint8, device="cuda")
if rank:
    with gm.record(): allocate(2)
else:
    with gm.record(): allocate(4)
for size_mib in (20, 40):
    with gm.record(): allocate(size_mib + 2 * rank)
    if rank == 0:
        with gm.record(): allocate(size_mib + 100)
with gm.record(name="train"): allocate(200)
"""
WAIT_CODE = {"in Python": "import time; time.sleep(150)", "in C++": "torch.futures.Future().wait()"}
SINGLE_PROCESS_PATH = ROOT / "tests/data/resnet18.gpumem"
LAYER_BYTES = 1024 * 1024 * 4


@pytest.fixture(scope="module")
def ddp_job(gpu, tmp_path_factory):
    """It saves under a name that a single-process recording already has."""
    directory = tmp_path_factory.mktemp("ddp")
    gm.load(SINGLE_PROCESS_PATH).save(directory / "run.gpumem")
    job = run_torchrun(gpu, directory, DDP, *RUN_COMMAND, "--save", "run.gpumem")
    assert job.returncode == 0, job.stderr
    backup = (directory / "run.backup1.gpumem").rename(tmp_path_factory.mktemp("backup") / "run.gpumem")
    recording, results = gm.load(directory / "run.gpumem"), read_rank_results(directory)
    return SimpleNamespace(directory=directory, stderr=job.stderr, backup=backup, recording=recording, results=results)


@pytest.fixture(scope="module")
def wrapper_directory(gpu, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wrappers")
    job = run_torchrun(gpu, directory, WRAPPERS)
    assert job.returncode == 0, job.stderr
    return directory


def test_single_process_file_is_backed_up(ddp_job):
    assert ddp_job.stderr.count("kept as run.backup1.gpumem") == 1
    assert gm.load(ddp_job.backup).summary() == gm.load(SINGLE_PROCESS_PATH).summary()


def test_each_rank_writes_one_file(ddp_job):
    assert sorted(path.name for path in ddp_job.directory.glob("*.gpumem")) == ["run.rank0.gpumem", "run.rank1.gpumem"]


def test_only_one_rank_prints_full_report(ddp_job):
    assert ddp_job.stderr.count("Largest layers") == ddp_job.stderr.count("rank 1: Peak") == 1


def test_merged_peaks_match_pytorch_counters(ddp_job):
    summary = ddp_job.recording.summary()
    assert summary["caveats"] == []
    peaks = {device["device"]: device["peak_allocated_bytes"] for device in summary["devices"]}
    assert peaks == {"rank 0 cuda:0": ddp_job.results[0]["peak"], "rank 1 cuda:1": ddp_job.results[1]["peak"]}


def test_merging_keeps_each_breakdown(ddp_job):
    for rank, device in enumerate(ddp_job.recording.summary()["devices"]):
        (unmerged,) = gm.load(ddp_job.directory / f"run.rank{rank}.gpumem").summary()["devices"]
        assert device["at_peak"] == unmerged["at_peak"]
        bucket_bytes = device["at_peak"]["by_layer"]["model.(DDP buckets)"]
        assert bucket_bytes == pytest.approx(ddp_job.results[0]["weights"], rel=0.01)


def test_uneven_batches_are_an_imbalance(ddp_job):
    imbalance = get_findings_by_cause(ddp_job.recording.summary())["imbalance"]
    assert imbalance["device"] == "rank 1 cuda:1"
    assert "8192×1024 against 64×1024" in imbalance["message"]


def test_fit_reports_most_constrained_rank(ddp_job):
    result = ddp_job.recording.fit("560MB")
    assert result["device"] == "rank 1 cuda:1"
    assert [device["fits"] for device in result["devices"]] == [False, True]


def test_diff_compares_every_rank(ddp_job):
    assert len(gm.diff(ddp_job.recording, ddp_job.directory).summary()["devices"]) == 2


def test_matching_blocks_are_merged(gpu, tmp_path, capsys):
    def show_peaks_mib(name):
        assert commands.main(["show", "--json", str(tmp_path / name)]) == 0
        summaries = map(json.loads, capsys.readouterr().out.splitlines())
        return sorted([device["peak_allocated_bytes"] >> 20 for device in summary["devices"]] for summary in summaries)

    job = run_torchrun(gpu, tmp_path, BLOCKS + "torch.cuda.empty_cache(); allocate(300)", *RUN_COMMAND)
    assert job.returncode == 0, job.stderr
    assert show_peaks_mib("gpumem.gpumem") == [[4, 2], [20, 22], [40, 42], [120], [140]]
    assert show_peaks_mib("train.gpumem") == [[200, 200], [300, 300]]  # the block, and `run` on train.py


def test_recording_adds_no_allocations(wrapper_directory):
    counts = read_rank_results(wrapper_directory)[0]
    assert len(counts) == 3
    for unrecorded_count, recorded_count in counts.values():
        assert recorded_count == unrecorded_count


@pytest.mark.parametrize(
    ("wrapper", "shard_count", "expected_layers"),
    [
        ("ddp", 1, {"model.0.0", "model.1", "model.(DDP buckets)"}),
        ("fsdp1", 2, {"model.0.(FSDP shard)", "model.(FSDP shard)"}),
        ("fsdp2", 2, {"model.0.0", "model.1"}),
    ],
)
def test_wrapped_model_is_attributed(wrapper_directory, wrapper, shard_count, expected_layers):
    recording = gm.load(wrapper_directory / f"{wrapper}.gpumem")
    summary, shard_bytes = recording.summary(), 2 * LAYER_BYTES // shard_count
    assert summary["caveats"] == []
    assert not {"imbalance", "tightest_card"} & get_findings_by_cause(summary).keys()
    assert not [layer.name for layer in recording.trace.layers if "module" in layer.name]
    for device in summary["devices"]:
        sizes = [device["at_peak"]["by_category"][category] for category in ("parameters", "gradients", "optimizer")]
        assert sizes == [shard_bytes, shard_bytes, 2 * shard_bytes]
        assert expected_layers <= device["at_peak"]["by_layer"].keys()


@pytest.mark.parametrize(
    ("wait_location", "uses_command"),
    [("in Python", True), pytest.param("in C++", False, marks=pytest.mark.exhaustive)],
)
def test_all_ranks_save_when_one_fails(gpu, tmp_path, wait_location, uses_command):
    code = RANK_1_FAILS + WAIT_CODE[wait_location]
    block = "import gpumem_magic as gm\nwith gm.record(name='train'):" + textwrap.indent(code, "    ")
    job = run_torchrun(gpu, tmp_path, code, *RUN_COMMAND) if uses_command else run_torchrun(gpu, tmp_path, block)
    assert job.returncode
    summary = gm.load(tmp_path / "train.gpumem").summary()
    assert summary["error"] == "OutOfMemoryError"
    assert summary["caveats"] == ["On rank 0: Stopped by SIGTERM.", "On rank 1: Ended with OutOfMemoryError."]
    assert [device["peak_allocated_bytes"] for device in summary["devices"]] == [2**20, 2**20]
    assert (summary["findings"][0]["cause"], summary["findings"][0]["device"]) == (
        "too_large_for_card",
        "rank 1 cuda:1",
    )
