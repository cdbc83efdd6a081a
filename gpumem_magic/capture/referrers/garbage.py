"""Finds the tensors that only reference cycles keep alive."""

import gc

from gpumem_magic.capture.inspector import ObjectKind
from gpumem_magic.capture.referrers.roots import GARBAGE, Root
from gpumem_magic.capture.registry import create_inspectors


def find_garbage_root() -> Root:
    """Run the garbage collector without freeing anything. The garbage remains until the next full collection."""
    debug_flags, first_index, inspectors = gc.get_debug(), len(gc.garbage), create_inspectors()
    gc.set_debug(debug_flags | gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        garbage = gc.garbage[first_index:]
    finally:
        gc.set_debug(debug_flags)
        del gc.garbage[first_index:]
    type_by_id = {id(type(value)): type(value) for value in garbage}
    tensor_type_ids = {
        type_id
        for type_id, cls in type_by_id.items()
        if any(inspector.classify_type(cls) is ObjectKind.TENSOR for inspector in inspectors)
    }
    return Root(GARBAGE, [value for value in garbage if id(type(value)) in tensor_type_ids])
