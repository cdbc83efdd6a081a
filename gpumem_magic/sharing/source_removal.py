"""What `--no-source` removes from a trace: source lines, plan code, dict keys, and user names inside identifiers."""

import re
from dataclasses import replace

from gpumem_magic.importers.trace_redaction import edit_plans, edit_projection_messages, edit_referrers
from gpumem_magic.redaction.identities import get_local_identity, get_name_variants
from gpumem_magic.redaction.patterns import MASK, build_alternation
from gpumem_magic.sharing.dict_keys import DictKeyMasker
from gpumem_magic.trace.model import Device, Layer, Note, Projection, Trace

_OMITTED_OBSTACLE = "the cause was omitted with the source code"


def remove_source(trace: Trace) -> Trace:
    key_masker, local_name = DictKeyMasker(trace), _compile_local_name_pattern()

    def mask_names(text: str) -> str:
        return local_name.sub(MASK, text)

    def mask_layer_name(name: str) -> str:
        return mask_names(key_masker.mask_layer_name(name))

    def mask_variable_path(path: str) -> str:
        return mask_names(key_masker.mask_variable_path(path))

    def mask_note(note: Note) -> Note:
        layer = mask_layer_name(note.layer)
        location = (
            note.location.removesuffix(note.layer) + layer if note.location.endswith(note.layer) else note.location
        )
        return replace(note, layer=layer, location=location)

    def mask_device(device: Device) -> Device:
        return replace(
            device,
            retained_memory=[edit_referrers(retained, mask_variable_path) for retained in device.retained_memory],
            oom_events=[replace(oom, op=mask_names(key_masker.mask_op_name(oom.op))) for oom in device.oom_events],
        )

    def mask_projection(projection: Projection) -> Projection:
        """The obstacle can quote a statement, or an error message with the user's data."""
        device = projection.simulated_device
        return replace(
            edit_plans(edit_projection_messages(projection, mask_names), lambda _code: "", mask_layer_name),
            obstacle=projection.obstacle and _OMITTED_OBSTACLE,
            simulated_device=device and mask_device(device),
        )

    return replace(
        trace,
        layers=[Layer(mask_layer_name(layer.name), mask_names(layer.class_name)) for layer in trace.layers],
        devices=list(map(mask_device, trace.devices)),
        notes=list(map(mask_note, trace.notes)),
        lines=[replace(line, text="") for line in trace.lines],
        cell_lines=[],
        projection=trace.projection and mask_projection(trace.projection),
    )


def _compile_local_name_pattern() -> re.Pattern[str]:
    """Match this machine's user or host name as a word of an identifier: `alice_net`, `AliceNet` or `alice2`."""
    names = {variant for name in get_local_identity()[1] for variant in get_name_variants(name) if len(variant) >= 3}
    identifiers = {re.sub(r"\W", "_", name) for name in names}
    alternation = build_alternation(name.lower() for name in names | identifiers)
    return re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{alternation})s?(?![a-z])")
