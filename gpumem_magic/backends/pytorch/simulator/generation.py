"""Simulates `generate` of Transformers: the prefill, then the decoding step with the longest KV cache."""

import inspect
from typing import Any

from torch import Tensor

from gpumem_magic.backends.pytorch.simulator.pass_tracker import PassTracker
from gpumem_magic.backends.pytorch.simulator.snapshot import StepState


def get_cache_parameter(model: Any) -> str:
    """Newer versions of Transformers have renamed the parameter."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def run_generation(max_length: int | None, chunk_size: int | None, state: StepState, tracker: PassTracker) -> Any:
    """`generate` itself would never end, because it cannot read the tokens."""
    kwargs, cache_name = state.kwargs, get_cache_parameter(state.model)
    tokens, cache = kwargs.get("input_ids"), kwargs.get(cache_name)
    if cache is None or not isinstance(tokens, Tensor):
        return tracker.run_forward(state.model, state.args, dict(kwargs))
    prompt_length = tokens.shape[1]
    for start in range(0, prompt_length, chunk_size or prompt_length):
        end = start + (chunk_size or prompt_length)
        chunk = {name: _slice_positions(name, value, start, end) for name, value in kwargs.items()}
        tracker.run_forward(state.model, state.args, chunk)
    if (max_length or 0) <= prompt_length + 1 or max_length is None:
        return None
    for layer in cache.layers:
        if isinstance(getattr(layer, "keys", None), Tensor) and layer.keys.shape[-2] == prompt_length:
            for name in ("keys", "values"):
                batch_size, head_count, _, head_size = getattr(layer, name).shape
                setattr(layer, name, layer.keys.new_empty(batch_size, head_count, max_length - 2, head_size))
    tracker.run_forward(state.model, (), {"input_ids": tokens[:, -1:], cache_name: cache, "use_cache": True})
    return None


def _slice_positions(name: str, value: Any, start: int, end: int) -> Any:
    if not isinstance(value, Tensor):
        return value
    if name == "attention_mask":
        return value[:, :end]
    return value[..., start:end] if name in ("input_ids", "position_ids", "cache_position") else value
