"""Applies the redaction engine to every text of a trace."""

from collections.abc import Callable
from dataclasses import replace

from gpumem_magic.redaction.redactor import Redactor
from gpumem_magic.redaction.scanner import SensitiveDataScanner, TextKind
from gpumem_magic.trace.model import Device, Layer, Note, Plan, Projection, RetainedMemory, SourceLine, Trace

type TextEditor = Callable[[str, TextKind], str]


def redact_trace(trace: Trace) -> Trace:
    """Redact a loaded trace, which a release with fewer rules may have written. `trace.name` is unchanged."""
    scanner = SensitiveDataScanner()
    _edit_trace(trace, scanner.scan)
    return _edit_trace(trace, Redactor(scanner).redact)


def edit_source_lines(trace: Trace, edit: TextEditor) -> list[SourceLine]:
    """Consecutive lines of a file are edited as one text, since a value can be on a later line than its name."""
    blocks: list[list[int]] = []
    expected = None
    for index, line in sorted(enumerate(trace.lines), key=lambda item: (item[1].file, item[1].line_number)):
        is_single_line = "\n" not in line.text
        if (line.file, line.line_number) != expected or not is_single_line:
            blocks.append([])
        blocks[-1].append(index)
        expected = (line.file, line.line_number + 1) if is_single_line else None
    lines = list(trace.lines)
    for block in blocks:
        edited = edit("\n".join(lines[index].text for index in block), TextKind.SOURCE)
        for index, text in zip(block, edited.split("\n", len(block) - 1), strict=True):
            lines[index] = replace(lines[index], text=text)
    return lines


def edit_referrers(retained: RetainedMemory, edit_path: Callable[[str], str]) -> RetainedMemory:
    return replace(
        retained,
        referrers=list(map(edit_path, retained.referrers)),
        largest_storage_path=edit_path(retained.largest_storage_path),
    )


def edit_plans(
    projection: Projection, edit_code: Callable[[str], str], edit_layer_name: Callable[[str], str]
) -> Projection:
    """Return the same object if nothing changes."""

    def edit_plan(plan: Plan) -> Plan:
        layers = plan.changes.checkpointing
        changes = replace(plan.changes, checkpointing=layers and list(map(edit_layer_name, layers)))
        return replace(plan, changes=changes, code=edit_code(plan.code))

    plan_set = projection.plan_set
    if not plan_set or (plans := list(map(edit_plan, plan_set.plans))) == plan_set.plans:
        return projection
    return replace(projection, plan_set=replace(plan_set, plans=plans))


def edit_projection_messages(projection: Projection, edit_message: Callable[[str], str]) -> Projection:
    plan_set = projection.plan_set
    return replace(
        projection,
        obstacle=edit_message(projection.obstacle),
        assumptions=list(map(edit_message, projection.assumptions)),
        plan_set=plan_set
        and replace(plan_set, message=edit_message(plan_set.message), gpu_name=edit_message(plan_set.gpu_name)),
    )


def _edit_trace(trace: Trace, edit: TextEditor) -> Trace:
    def edit_path(path: str) -> str:
        return edit(path, TextKind.SOURCE)

    def edit_text(text: str) -> str:
        return edit(text, TextKind.PROSE)

    def edit_note(note: Note) -> Note:
        return replace(note, text=edit_text(note.text), location=edit_path(note.location), layer=edit_path(note.layer))

    def edit_device(device: Device) -> Device:
        return replace(
            device,
            marks=[replace(mark, label=edit_text(mark.label)) for mark in device.marks],
            retained_memory=[edit_referrers(retained, edit_path) for retained in device.retained_memory],
        )

    def edit_projection(projection: Projection) -> Projection:
        device = projection.simulated_device
        projection = edit_projection_messages(projection, lambda message: edit(message, TextKind.OUTPUT))
        return replace(edit_plans(projection, edit_path, edit_path), simulated_device=device and edit_device(device))

    return replace(
        trace,
        projection=trace.projection and edit_projection(trace.projection),
        devices=list(map(edit_device, trace.devices)),
        layers=[Layer(edit_path(layer.name), layer.class_name) for layer in trace.layers],
        lines=[replace(line, file=edit_text(line.file)) for line in edit_source_lines(trace, edit)],
        notes=list(map(edit_note, trace.notes)),
        warnings=[edit(warning, TextKind.OUTPUT) for warning in trace.warnings],
    )
