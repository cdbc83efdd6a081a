"""The parts of PyTorch's snapshot format that the decoders and the exporter share."""

from array import array
from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np

from gpumem_magic.trace.model import Category
from gpumem_magic.trace.table import Column

type Entry = dict[str, Any]  # a history entry, segment, block or frame
type Frames = list[Entry]  # innermost first

FREE_ACTIONS = ("free_requested", "free_completed")
INVERSE_SEGMENT_ACTION = {
    "segment_alloc": "segment_free",
    "segment_free": "segment_alloc",
    "segment_map": "segment_unmap",
    "segment_unmap": "segment_map",
}
# The names that PyTorch's profiler uses.
CATEGORY_NAMES = {
    Category.PARAMETERS: "parameter",
    Category.OPTIMIZER: "optimizer_state",
    Category.WORKSPACE: "workspace",
    Category.INPUTS: "input",
    Category.GRADIENTS: "gradient",
    Category.ACTIVATIONS: "activation",
    Category.TEMPORARIES: "temporary",
}

# Extensions that our export adds.
BLOCK_SIZE_KEY = "block_size"  # because other allocators round requests differently
LAYER_FILE, PHASE_FILE = "<layer>", "<phase>"  # file names of synthetic frames


def iter_values(entries: Iterable[Entry], key: str, default: Any = 0) -> Iterable[Any]:
    return map(dict.get, entries, repeat(key), repeat(default))


def read_column(entries: Iterable[Entry], key: str) -> Column:
    """Raise TypeError for a value that is not an integer, which `array` rejects and NumPy would convert."""
    return np.array(array("q", list(iter_values(entries, key))), dtype=np.int64)
