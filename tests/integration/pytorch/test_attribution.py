"""Layers, phases, categories and lines, compared with what the test observes through PyTorch's public hooks."""

import inspect
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gpumem_magic as gm
from tests.support import workloads
from tests.support.helpers import get_allocation_count, get_device_summary

THIS_FILE = "tests/integration/pytorch/test_attribution.py"


class OwnershipOracle:
    """Records the layer and category of each tensor. The first observation of a block determines them."""

    def __init__(self, model, optimizer):
        self.saved_tensors_hooks = torch.autograd.graph.saved_tensors_hooks(self._pack_tensor, lambda tensor: tensor)
        self._observations, self._initial_count = [], get_allocation_count()
        self._model, self._optimizer, self._layer_stack = model, optimizer, [""]
        for name, module in model.named_modules(prefix="model"):
            module.register_forward_pre_hook(lambda _, args, name=name: self._enter_layer(name, args))
            module.register_forward_hook(lambda _, _args, output: self._observe(output, self._layer_stack.pop()))
        optimizer.register_step_post_hook(lambda *_: self.observe_weights())

    def observe_weights(self):
        for name, tensor in (*self._model.named_parameters(prefix="model"), *self._model.named_buffers(prefix="model")):
            layer = name.rpartition(".")[0]
            self._observe(tensor, layer, "parameters")
            self._observe(tensor.grad, layer, "gradients")
            self._observe(self._optimizer.state.get(tensor), layer, "optimizer")

    def get_expected_owners(self, table):
        """Return (layer, category) by row of `table`, whose rows are in order of allocation."""
        existing_count = int((table.born == 0).sum())
        rows_by_address, owners = table.groupby("address").indices, {}
        for address, allocation_count, owner in self._observations:
            rows = rows_by_address[address]
            owners.setdefault(rows[rows < existing_count + allocation_count - self._initial_count].max(), owner)
        return owners

    def _observe(self, value, layer, category=None):
        for tensor in tree_leaves(value):
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda and tensor.numel():
                address = tensor.untyped_storage().data_ptr()
                self._observations.append((address, get_allocation_count(), (layer, category)))

    def _enter_layer(self, name, args):
        self._observe(args, self._layer_stack[-1])
        self._layer_stack.append(name)

    def _pack_tensor(self, tensor):
        self._observe(tensor, self._layer_stack[-1])
        return tensor.detach()


@pytest.mark.parametrize(
    ("build_workload", "autocast"),
    [
        (workloads.build_mlp, False),
        (workloads.build_mlp, True),
        (workloads.build_lstm, False),
        (workloads.build_lstm, True),
        (workloads.build_resnet, False),
        (workloads.build_gpt2, True),
        pytest.param(workloads.build_resnet, True, marks=pytest.mark.exhaustive),
        pytest.param(workloads.build_gpt2, False, marks=pytest.mark.exhaustive),
    ],
)
def test_peak_attribution_matches_public_hooks(gpu, build_workload, autocast):
    @gpu.run
    def result():
        workload = build_workload("cuda")
        model = workload.model
        optimizer = torch.optim.AdamW(model.parameters())
        oracle = OwnershipOracle(model, optimizer)
        oracle.observe_weights()
        with gm.record() as recording, oracle.saved_tensors_hooks:
            workloads.train(workload, optimizer, 3, autocast=autocast)
        table, summary = recording.to_dataframe(), get_device_summary(recording)
        peak_event = summary["at_peak"]["event"]
        is_live = (table.born <= peak_event) & (table.freed.fillna(peak_event + 1) > peak_event)
        bytes_by_match = Counter()
        for row, (layer, category) in oracle.get_expected_owners(table).items():
            if is_live[row] and layer:
                is_match = table.layer[row] == layer and category in (None, table.category[row])
                bytes_by_match[is_match] += int(table.size_bytes[row])
        return bytes_by_match[True], bytes_by_match.total(), summary

    matched_bytes, observed_bytes, summary = result
    peak_bytes = summary["peak_allocated_bytes"]
    print(f"matched: {matched_bytes / observed_bytes:.2%}; observed: {observed_bytes / peak_bytes:.0%} of the peak")
    assert matched_bytes >= 0.95 * observed_bytes
    assert matched_bytes > 0.5 * peak_bytes, "the oracle must observe most of the peak"
    for breakdown in (summary["at_peak"]["by_layer"], summary["at_peak"]["by_category"]):
        assert sum(breakdown.values()) == peak_bytes


@pytest.mark.parametrize("foreach", [True, False])
def test_optimizer_memory_has_its_layer_in_every_step(gpu, foreach):
    @gpu.run
    def table():
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(3))).cuda()
        optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
        with gm.record() as recording:
            for _ in range(20):
                model(torch.ones(8, 256, device="cuda")).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return recording.to_dataframe()

    weight_sized = table[table.requested_bytes == 256 * 256 * 4]
    temporary_count = 20 if foreach else 40  # the square root, and without foreach also its quotient
    for layer in ("model.0", "model.1", "model.2"):
        rows = weight_sized[weight_sized.layer == layer]
        assert Counter(rows.category) == Counter(parameters=1, optimizer=2, gradients=20, temporaries=temporary_count)
        assert rows[rows.category == "gradients"].step.tolist() == list(range(1, 21))
        assert set(zip(rows.category, rows.phase, strict=True)) == {
            ("parameters", "other"),
            ("optimizer", "optimizer"),
            ("gradients", "backward"),
            ("temporaries", "optimizer"),
        }


class DistinctWidthModel(nn.Module):
    """The width of a tensor identifies the code that allocated it."""

    def __init__(self, checkpoint_mode=None):
        super().__init__()
        self.first, self.act, self.second = nn.Linear(100, 200), nn.ReLU(inplace=True), nn.Linear(400, 300)
        self.checkpoint_mode = checkpoint_mode

    def forward(self, inputs):
        hidden = self.act(self.first(inputs)).repeat(1, 1, 2)
        if self.checkpoint_mode is None:
            return self.second(hidden)
        return checkpoint(self.second, hidden, use_reentrant=self.checkpoint_mode == "reentrant")


@pytest.mark.parametrize("checkpoint_mode", [None, "reentrant", "non-reentrant"])
def test_backward_allocations_have_their_layer(gpu, checkpoint_mode):
    @gpu.run
    def table():
        model = DistinctWidthModel(checkpoint_mode).cuda()
        with gm.record() as recording:
            model(torch.ones(7, 11, 100, device="cuda", requires_grad=True)).square().sum().backward()
        assert get_device_summary(recording)["steps"] == 1
        return recording.to_dataframe()

    def get_backward_layers(width):
        return set(table[(table.phase == "backward") & (table.requested_bytes == 77 * width * 4)].layer)

    assert get_backward_layers(100) == {"model.first"}
    assert get_backward_layers(400) == {"model.second"}
    assert "" in get_backward_layers(300), "the loss has no layer"
    assert {"model", "model.act"} <= get_backward_layers(200)


def test_allocations_have_category_and_line(gpu):
    @gpu.run
    def result():
        model = nn.Sequential(nn.Linear(100, 200), nn.Tanh(), nn.Linear(200, 300)).cuda()
        with gm.record() as recording:
            first_line = inspect.currentframe().f_lineno
            lookup = torch.ones(12345, device="cuda")
            for _ in range(2):
                inputs, labels = torch.ones(70, 100, device="cuda"), torch.ones(70, dtype=torch.long, device="cuda")
                loss = nn.functional.cross_entropy(model(inputs), labels)
                loss.backward()
        del lookup
        return recording.to_dataframe(), first_line

    table, first_line = result

    def get_labels(requested_bytes, phase):
        rows = table[(table.requested_bytes == requested_bytes) & (table.phase == phase)]
        return set(zip(rows.category, rows.layer, rows.line - first_line, strict=True))

    assert get_labels(12345 * 4, "other") == {("other", "", 1)}
    assert get_labels(70 * 100 * 4, "other") == get_labels(70 * 8, "other") == {("inputs", "", 3)}
    assert get_labels(70 * 200 * 4, "forward") == {("activations", "model.0", 4), ("activations", "model.1", 4)}
    assert get_labels(100 * 200 * 4, "backward") == {("gradients", "model.0", 5), ("temporaries", "model.0", 5)}
    assert set(table.file) == {"", THIS_FILE}


def test_tied_weights_belong_to_the_first_layer(gpu):
    @gpu.run
    def table():
        model = nn.Sequential(nn.Embedding(1024, 128), nn.Linear(128, 1024, bias=False))
        model[1].weight = model[0].weight
        model.cuda()
        with gm.record() as recording:
            model(torch.ones(4, dtype=torch.long, device="cuda")).sum().backward()
        return recording.to_dataframe()

    for category in ("parameters", "gradients"):
        rows = table[table.category == category]
        assert list(zip(rows.layer, rows.size_bytes, strict=True)) == [("model.0", 1024 * 128 * 4)]


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_recomputed_tensors_are_activations(gpu, is_reentrant):
    @gpu.run
    def table():
        model = nn.Sequential(nn.Linear(100, 700), nn.GELU(), nn.Linear(700, 100)).cuda()
        inputs = torch.ones(50, 100, device="cuda", requires_grad=True)
        with gm.record() as recording:
            checkpoint(model, inputs, use_reentrant=is_reentrant).sum().backward()
        return recording.to_dataframe()

    hidden = table[(table.requested_bytes == 50 * 700 * 4) & (table.phase == "backward")]
    assert list(zip(hidden.layer, hidden.category, strict=True)) == [
        ("model.0", "activations"),
        ("model.1", "activations"),
        ("model.2", "temporaries"),
        ("model.1", "temporaries"),
    ]
    assert "inputs" not in set(table.layer)


def test_first_batch_of_a_new_model_is_an_input(gpu):
    @gpu.run
    def table():
        with gm.record() as recording:
            model, batch = nn.Linear(100, 8).cuda(), torch.ones(70, 100, device="cuda")
            model(batch)
        return recording.to_dataframe()

    assert table[table.requested_bytes == 70 * 100 * 4].category.tolist() == ["inputs"]


def test_library_in_any_directory_is_not_user_code(gpu, tmp_path):
    (tmp_path / "vendored-1.0.dist-info").mkdir()
    (tmp_path / "vendored.py").write_text("import torch\ndef create_tensor(): return torch.ones(8, device='cuda')")

    @gpu.run
    def files():
        sys.path.append(str(tmp_path))
        import vendored

        with gm.record() as recording:
            vendored.create_tensor()
        return set(recording.to_dataframe().file)

    assert files == {THIS_FILE}
