"""Detects work on a device type that is not recorded, such as MPS or XPU."""

from collections.abc import Iterable

from gpumem_magic.backends.pytorch.private import disable_torch_function
from gpumem_magic.backends.pytorch.tracking.tensor_scanner import OwnedTensor
from gpumem_magic.builder.layer_table import LayerTable
from gpumem_magic.builder.spans import CATEGORY_COUNT, Span

_SUPPORTED_DEVICE_TYPES = {"cpu", "cuda"}


class UnsupportedDeviceDetector:
    def __init__(self, table: LayerTable) -> None:
        self._table = table
        self._placements: set[tuple[int, str]] = set()  # a layer, and an unsupported device type that had its tensors
        self._layer_count = -1

    @property
    def has_new_layers(self) -> bool:
        return len(self._table.layers) != self._layer_count

    def record_devices(self, owned_tensors: Iterable[OwnedTensor]) -> None:
        self._layer_count = len(self._table.layers)
        with disable_torch_function():
            for tensor, ownership in owned_tensors:
                if (device_type := tensor.device.type) not in _SUPPORTED_DEVICE_TYPES:
                    self._placements.add((ownership // CATEGORY_COUNT, device_type))

    def format_warnings(self, spans: list[Span], *, has_used_cuda: bool) -> list[str]:
        """If any model ran in `spans`, the devices of all other tensors are ignored."""
        if not self._placements:
            return []
        layers = self._table.layers
        model_prefixes = tuple({f"{layers[span.called_layer].name}." for span in spans if span.called_layer})
        device_types = {
            device_type
            for layer, device_type in self._placements
            if not model_prefixes or f"{layers[layer].name}.".startswith(model_prefixes)
        }
        if has_used_cuda or not model_prefixes:
            device_types.discard("meta")  # uninitialized and offloaded weights are also on it
        subject = "model" if model_prefixes else "data"
        advice = "" if has_used_cuda else " Run it on the CPU to estimate the memory that it needs on a CUDA GPU."
        return [
            f"The {subject} is on the {device_type} device, which is not recorded: only CUDA is.{advice}"
            for device_type in sorted(device_types)
        ]
