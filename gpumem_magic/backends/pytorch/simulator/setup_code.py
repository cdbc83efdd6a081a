"""The code that changes a model before the loop. A simulation runs the same code that the user pastes."""

import ast
from collections.abc import Callable
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gpumem_magic.backends.pytorch.simulator.baseline import Baseline, list_children
from gpumem_magic.backends.pytorch.simulator.snapshot import StepState, iter_submodules
from gpumem_magic.capture.code_edits import set_keywords
from gpumem_magic.errors import SimulationError

FUSABLE_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW)
_QUANTIZATION_BLOCK_SIZE, _MIN_QUANTIZED_SIZE = 256, 4096  # those of bitsandbytes

_CHUNKED_LOSS = """\
from torch.utils.checkpoint import checkpoint as run_checkpointed
def sum_token_losses(logits, labels):
    return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
def compute_chunked_loss(logits, labels, vocab_size, num_items_in_batch=None, **kwargs):
    labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100).flatten()
    chunks = zip(logits.flatten(0, -2).split(512), labels.split(512))
    total = sum(run_checkpointed(sum_token_losses, *chunk, use_reentrant=False) for chunk in chunks)
    return total / ((labels != -100).sum() if num_items_in_batch is None else num_items_in_batch)
{model}.loss_function = compute_chunked_loss"""


def create_code_runner(code: str) -> Callable[[StepState], None]:
    def run_code(state: StepState) -> None:
        namespace: dict[str, Any] = {"torch": torch}
        for path, module in state.setup_variables.items():
            name, _, attribute = path.partition(".")
            if attribute:
                setattr(namespace.setdefault(name, SimpleNamespace()), attribute, module)
            else:
                namespace[name] = module
        exec(code, namespace)
        state.variables |= {name: value for name, value in namespace.items() if isinstance(value, torch.amp.GradScaler)}

    return run_code


def has_base_class(value: object, name: str) -> bool:
    return any(base.__name__ == name for base in type(value).__mro__)


def find_pretrained_model(baseline: Baseline) -> nn.Module | None:
    """Return the outermost model of Transformers in the called model."""
    modules = (module for _, module in iter_submodules(baseline.snapshot.state.model))
    return next((module for module in modules if has_base_class(module, "PreTrainedModel")), None)


def get_module_path(baseline: Baseline, module: nn.Module) -> str:
    if id(module) not in baseline.module_paths:
        raise SimulationError(f"no variable outside the loop refers to the {type(module).__name__}")
    return baseline.module_paths[id(module)]


def uses_transformers_checkpointing(baseline: Baseline, blocks: list[nn.Module]) -> bool:
    """Its layers must know that they are checkpointed, or they would update the KV cache twice."""
    return bool(find_pretrained_model(baseline)) and all(
        has_base_class(block, "GradientCheckpointingLayer") for block in blocks
    )


def get_checkpointing_name(baseline: Baseline) -> str:
    """Newer versions of Transformers have renamed the method and the training argument."""
    is_renamed = hasattr(type(find_pretrained_model(baseline)), "activation_checkpointing_enable")
    return "activation_checkpointing" if is_renamed else "gradient_checkpointing"


def format_checkpointing(baseline: Baseline, blocks: list[nn.Module]) -> str:
    if (model := find_pretrained_model(baseline)) and uses_transformers_checkpointing(baseline, blocks):
        method = f"{get_checkpointing_name(baseline)}_enable"
        code = f'{get_module_path(baseline, model)}.{method}({{"use_reentrant": False}})'
        others = [block for block in baseline.checkpoint_blocks if not any(block is each for each in blocks)]
        others = [block for block in others if has_base_class(block, "GradientCheckpointingLayer")]
        return code + (
            f"\nfor block in {_format_modules(baseline, others)}:\n    block.gradient_checkpointing = False"
            if others
            else ""
        )
    return (
        "from functools import partial\n"
        "from torch.utils.checkpoint import checkpoint as run_checkpointed\n"
        f"for block in {_format_modules(baseline, blocks)}:\n"
        "    block.forward = partial(run_checkpointed, type(block).forward, block, use_reentrant=False)"
    )


def _format_modules(baseline: Baseline, modules: list[nn.Module]) -> str:
    """Write consecutive items of a container as a slice."""
    paths = [get_module_path(baseline, module) for module in modules]
    length_by_path = {
        baseline.module_paths.get(id(module)): len(list_children(module)) for module in baseline.snapshot.state.modules
    }
    parts = []
    for container, group in groupby(paths, lambda path: path.rpartition("[")[0] if path.endswith("]") else ""):
        items = list(group)
        indexes = [int(path.rpartition("[")[2][:-1]) for path in items] if container else []
        if len(indexes) > 1 and indexes == list(range(indexes[0], indexes[-1] + 1)):
            start, stop = indexes[0] or "", "" if indexes[-1] + 1 == length_by_path[container] else indexes[-1] + 1
            parts.append(f"*{container}[{start}:{stop}]" if start or stop else f"*{container}")
        else:
            parts += items
    return parts[0][1:] if len(parts) == 1 and parts[0].startswith("*") else f"[{', '.join(parts)}]"


def format_chunked_loss(baseline: Baseline) -> str:
    model = find_pretrained_model(baseline)
    if model is None or not supports_chunked_loss(baseline):
        raise SimulationError("chunked_loss needs a causal language model of Transformers that is called with labels")
    return _CHUNKED_LOSS.format(model=get_module_path(baseline, model))


def supports_chunked_loss(baseline: Baseline) -> bool:
    model = find_pretrained_model(baseline)
    has_default_loss = model is not None and "_loss_function" not in vars(model)
    is_causal = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
    return has_default_loss and is_causal and baseline.snapshot.state.kwargs.get("labels") is not None


def format_weight_cast(baseline: Baseline, dtype: torch.dtype, *, is_frozen_only: bool) -> str:
    paths = [get_module_path(baseline, module) for module in baseline.called_modules]
    if not is_frozen_only:
        return "\n".join(f"{path}.to({dtype})" for path in paths)
    return "\n".join(
        f"for parameter in {path}.parameters():\n"
        f"    if not parameter.requires_grad and parameter.dim() > 1 and parameter.is_floating_point():\n"
        f"        parameter.data = parameter.data.to({dtype})"
        for path in paths
    )


def edit_optimizer_call(call: ast.Call, kind: str) -> None:
    if kind == "fused":
        set_keywords(call, fused="True", foreach=None)
        return
    # Adafactor's learning rate is relative, so the user's value would not carry over.
    kept_names = {"params", "weight_decay"} | (set() if kind == "adafactor" else {"lr"})
    call.args, call.keywords = call.args[:1], [keyword for keyword in call.keywords if keyword.arg in kept_names]
    class_name = {
        "adafactor": "torch.optim.Adafactor",
        "sgd": "torch.optim.SGD",
        "8bit": "bitsandbytes.optim.AdamW8bit",
    }[kind]
    call.func = ast.parse(class_name, mode="eval").body


def replace_optimizers(state: StepState, kind: str) -> None:
    for optimizer in state.optimizers:
        groups = [{"params": group["params"]} for group in optimizer.param_groups]
        if kind == "fused" and not isinstance(optimizer, FUSABLE_OPTIMIZERS):
            raise SimulationError(f'optimizer="fused" applies to Adam and AdamW, not to {type(optimizer).__name__}')
        if kind == "fused":
            new = type(optimizer)(groups, amsgrad=optimizer.defaults["amsgrad"], fused=True)
        else:
            new = {"adafactor": torch.optim.Adafactor, "sgd": torch.optim.SGD, "8bit": _QuantizedAdam}[kind](groups)
        replace_optimizer(optimizer, new)


def replace_optimizer(optimizer: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Replace it in place, so that every variable that refers to `optimizer` has `new`."""
    optimizer.__class__, optimizer.__dict__ = type(new), vars(new)


def clear_optimizer_state(state: StepState) -> None:
    for optimizer in state.optimizers:
        optimizer.state.clear()


class _QuantizedAdam(torch.optim.Optimizer):
    """Allocates the state of the block-wise 8-bit Adam of bitsandbytes, whose kernel needs no temporaries."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for parameter in (each for group in self.param_groups for each in group["params"]):
            if parameter.grad is not None and parameter not in self.state:
                self.state[parameter] = {moment: self._create_moment(parameter) for moment in ("mean", "variance")}

    def _create_moment(self, parameter: Tensor) -> list[Tensor]:
        if parameter.numel() < _MIN_QUANTIZED_SIZE:
            return [torch.empty_like(parameter, dtype=torch.float32)]
        block_count = -(-parameter.numel() // _QUANTIZATION_BLOCK_SIZE)
        return [torch.empty_like(parameter, dtype=torch.uint8), parameter.new_empty(block_count, dtype=torch.float32)]
