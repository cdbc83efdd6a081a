"""Compares the estimator's rules with the counters of PyTorch's CUDA code path."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gpumem_magic as gm
from gpumem_magic.backends.pytorch.estimator import event_source
from tests.support.helpers import MIB, get_device_summary


def assert_same_peak(gpu, run_workload, *, tolerance=0.02):
    """`run_workload` takes the device name."""

    def estimate_peak():
        event_source._READ_INTERVAL_S = 0  # so that each rule must keep its state across reads
        with gm.record() as recording:
            run_workload("cpu")
        return get_device_summary(recording)["peak_allocated_bytes"]

    def measure_peak():
        run_workload("cuda")
        return torch.cuda.max_memory_allocated()

    assert gpu.without_gpu().run(estimate_peak) == pytest.approx(
        gpu.with_standin(capability="8.0").run(measure_peak), rel=tolerance
    )


class Attention(nn.Module):
    def __init__(self, *, key_heads=4, head_size=32, mask=None, **options):
        super().__init__()
        self.head_counts, self.head_size, self.mask, self.options = [4, key_heads, key_heads], head_size, mask, options
        self.project, self.join = nn.Linear(128, sum(self.head_counts) * head_size), nn.Linear(4 * head_size, 128)
        self.bias = nn.Parameter(torch.zeros(1, 4, 256, 256)) if mask == "learned" else None

    def forward(self, tokens):
        heads = self.project(tokens).unflatten(-1, (-1, self.head_size)).transpose(1, 2).split(self.head_counts, 1)
        mask = torch.ones(8, 1, 256, 256, dtype=torch.bool, device=tokens.device) if self.mask == "bool" else self.bias
        mixed = functional.scaled_dot_product_attention(*heads, mask, **self.options)
        return self.join(mixed.transpose(1, 2).flatten(2))


class Apply(nn.Module):
    def __init__(self, function, inner):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, tensor):
        return self.function(self.inner, tensor)


def build_recurrent(cls, **options):
    return Apply(lambda layer, steps: layer(steps)[0], cls(128, 64 if "bidirectional" in options else 128, **options))


def build_unrolled_cell(cls):
    def unroll(cell, steps):
        state, outputs = None, []
        for step in steps:
            state = cell(step, state)
            outputs.append(state[0] if cls is nn.LSTMCell else state)
        return torch.stack(outputs)

    return Apply(unroll, cls(128, 128))


def build_packed_lstm():
    def run(lstm, steps):
        sequence = nn.utils.rnn.pack_padded_sequence(steps, [8] * 128 + [2] * 128)
        return nn.utils.rnn.pad_packed_sequence(lstm(sequence)[0])[0]

    return Apply(run, nn.LSTM(128, 128))


def build_checkpointed(*, reentrant):
    return Apply(partial(checkpoint, use_reentrant=reentrant), Attention(dropout_p=0.1))


LAYERS = {
    "attention with dropout": partial(Attention, dropout_p=0.1),
    "attention with a mask": partial(Attention, mask="bool"),
    "attention with a learned bias": partial(Attention, mask="learned", dropout_p=0.1),
    "attention with grouped queries": partial(Attention, key_heads=2, enable_gqa=True),
    "attention that CUDA cannot fuse": partial(Attention, head_size=30),
    "attention that neither can fuse": partial(Attention, head_size=30, dropout_p=0.1),
    "encoder layer": partial(nn.TransformerEncoderLayer, 128, 4, 256, batch_first=True),
    "checkpoint": partial(build_checkpointed, reentrant=False),
    "reentrant checkpoint": partial(build_checkpointed, reentrant=True),
    "dropout": nn.Dropout,
    "rms norm": partial(nn.RMSNorm, 128),
    "softmax": partial(nn.Softmax, -1),
    "bias": partial(nn.Linear, 128, 128),
    "convolution": lambda: nn.Sequential(nn.Conv1d(256, 256, 3, padding=1), nn.BatchNorm1d(256)),
    "lstm": partial(build_recurrent, nn.LSTM, num_layers=2, batch_first=True),
    "packed lstm": build_packed_lstm,
    "gru": partial(build_recurrent, nn.GRU, bidirectional=True),
    "rnn": partial(build_recurrent, nn.RNN),
    "lstm cell": partial(build_unrolled_cell, nn.LSTMCell),
    "gru cell": partial(build_unrolled_cell, nn.GRUCell),
}


def run_layers(build_layer, device, *, dtype=torch.float32, forward_context=nullcontext):
    model = nn.Sequential(*(build_layer() for _ in range(3))).to(device, dtype)
    with forward_context():
        loss = model(torch.ones(8, 256, 128, device=device, dtype=dtype, requires_grad=True)).mean()
    loss.backward()


@pytest.mark.parametrize("name", LAYERS)
def test_layer_peak(gpu, name):
    assert_same_peak(gpu, partial(run_layers, LAYERS[name]), tolerance=0.03)


def test_half_precision_attention_peak(gpu):
    assert_same_peak(gpu, partial(run_layers, LAYERS["attention with dropout"], dtype=torch.bfloat16))


def test_autocast_upcasts_norms_and_softmax(gpu):
    def build_layer():
        return nn.Sequential(nn.Linear(128, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 128), nn.Softmax(-1))

    assert_same_peak(
        gpu,
        lambda device: run_layers(build_layer, device, forward_context=partial(torch.autocast, device)),
        tolerance=0.05,
    )


def test_encoder_inference_peak(gpu):
    @torch.no_grad()
    def run_workload(device):
        LAYERS["encoder layer"]().to(device).eval()(torch.ones(48, 512, 128, device=device))

    assert_same_peak(gpu, run_workload)


def test_embedding_peak_with_many_indices(gpu):
    def run_workload(device):
        nn.Embedding(8000, 128, device=device)(torch.ones(8000, dtype=torch.long, device=device)).mean().backward()

    assert_same_peak(gpu, run_workload)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("AdamW", "Rprop")),
        *(
            (name, {"weight_decay": decay})
            for name in ("SGD", "Adam", "RAdam", "NAdam", "Adamax", "ASGD", "RMSprop", "Adagrad", "Adadelta")
            for decay in (0, 0.1)
        ),
        ("Adam", {"foreach": False}),
        ("Adam", {"foreach": True}),
        ("Adam", {"fused": True}),
    ],
    ids=str,
)
def test_optimizer_peak(gpu, name, options):
    def run_workload(device):
        weights = [nn.Parameter(torch.ones(MIB // 16, device=device)) for _ in range(16)]
        optimizer = getattr(torch.optim, name)(weights, **options)
        for _ in range(2):
            sum(weight.sum() for weight in weights).backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()

    assert_same_peak(gpu, run_workload)


def test_host_batches_count_while_on_device(gpu):
    def run_workload(device):
        data = torch.frombuffer(bytearray(20 * MIB), dtype=torch.float32).view(20, -1)  # not allocated by PyTorch
        for start in range(0, 20, 4):
            batch = data[start : start + 4].to(device)
            batch.square()

    assert_same_peak(gpu, run_workload)


def test_weights_loaded_by_another_thread_count(gpu):
    def run_workload(device):
        with ThreadPoolExecutor() as threads:
            model = threads.submit(lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))).result()
        model.to(device)(torch.ones(8, 1024, device=device))
        del model
        torch.ones(4 * MIB, device=device)

    assert_same_peak(gpu, run_workload)


def test_memory_mapped_weights_count_once(gpu, tmp_path):
    def run_workload(device):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False, device="meta") for _ in range(4)))
        zeros = {name: torch.frombuffer(bytearray(4 * MIB), dtype=torch.float32) for name in model.state_dict()}
        torch.save({name: flat.view(1024, 1024) for name, flat in zeros.items()}, tmp_path / device)
        model.load_state_dict(torch.load(tmp_path / device, mmap=True), assign=True)
        model.to(device)(torch.ones(8, 1024, device=device))

    assert_same_peak(gpu, run_workload)
