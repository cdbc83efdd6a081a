"""A set of plans as JSON, text and HTML."""

from html import escape
from typing import Any

from gpumem_magic.printable import replace_unprintable
from gpumem_magic.report.text_layout import PrintedDict, wrap_paragraph
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.changes import Changes
from gpumem_magic.trace.model import Plan, PlanSet

_PRECISION_PHRASES = {
    "autocast": "autocast",
    "half_frozen": "frozen weights in half precision",
    "bfloat16": "bfloat16 weights",
    "float16": "float16 weights",
}
_OPTIMIZER_PHRASES = {
    "fused": "a fused optimizer",
    "8bit": "an 8-bit optimizer",
    "adafactor": "the Adafactor optimizer",
    "sgd": "the SGD optimizer",
}
_INDENT = "    "
_CODE_STYLE = "margin:4px 0 8px;padding:6px 10px;background:#8881;white-space:pre;overflow-x:auto"


class PlanReport(PrintedDict):
    """The keys are those of `serialize_plan_set`."""

    def __init__(self, plan_set: PlanSet) -> None:
        super().__init__(serialize_plan_set(plan_set))
        self._plan_set = plan_set

    def __repr__(self) -> str:
        return format_plan_set(self._plan_set)

    def _repr_html_(self) -> str:
        items = "".join(
            f"<p><b>Plan {number}: {escape(describe_changes(plan.changes))}.</b> {escape(describe_plan(plan))}</p>"
            + (f'<pre style="{_CODE_STYLE}"><code>{escape(plan.code)}</code></pre>' if plan.code else "")
            for number, plan in enumerate(self._plan_set.plans, 1)
        )
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self._plan_set.message)}</p>{items}</div>'


def serialize_plan_set(plan_set: PlanSet) -> dict[str, Any]:
    return {
        "fits_unchanged": plan_set.fits_unchanged,
        "message": plan_set.message,
        "plans": [
            {
                "changes": plan.changes.to_dict(),
                "peak_allocated_bytes": plan.peak_allocated_bytes,
                "smallest_card_bytes": plan.min_gpu_bytes,
                "extra_compute_fraction": plan.extra_compute_fraction,
                "changes_numerics": plan.changes_numerics,
                "code": plan.code,
            }
            for plan in plan_set.plans
        ],
    }


def describe_changes(changes: Changes) -> str:
    """Return a phrase such as "batch size 4 with 8 accumulation steps, activation checkpointing of 12 blocks"."""
    batch_phrases = [
        changes.batch_size and f"batch size {changes.batch_size:,}",
        changes.gradient_accumulation_steps and _format_count(changes.gradient_accumulation_steps, "accumulation step"),
    ]
    phrases = [
        " with ".join(phrase for phrase in batch_phrases if phrase),
        changes.sequence_length and f"sequence length {changes.sequence_length:,}",
        changes.image_size and f"image size {changes.image_size:,}",
        changes.checkpointing and f"activation checkpointing of {_format_count(len(changes.checkpointing), 'block')}",
        changes.precision and _PRECISION_PHRASES.get(changes.precision, changes.precision),
        changes.optimizer and _OPTIMIZER_PHRASES.get(changes.optimizer, changes.optimizer),
        changes.chunked_loss and "a chunked loss",
        changes.no_grad and "torch.no_grad()",
        changes.logits_to_keep and f"logits_to_keep={changes.logits_to_keep}",
        changes.prefill_chunk_size and f"prefill in chunks of {changes.prefill_chunk_size:,} tokens",
        changes.allocator_settings,
    ]
    return ", ".join(str(phrase) for phrase in phrases if phrase) or "no change"


def describe_plan(plan: Plan) -> str:
    """Return one sentence with the plan's peak, its extra compute and its effect on the numerics."""
    fraction = plan.extra_compute_fraction
    compute = f"{max(fraction, 0.01):.0%} extra compute" if fraction > 0 else "no extra compute"
    numerics = "the numerics change" if plan.changes_numerics else "the numerics are unchanged"
    return f"Simulated peak {format_bytes(plan.peak_allocated_bytes)}; {compute}; {numerics}."


def format_plan_set(plan_set: PlanSet) -> str:
    """Return the message, then each plan with its code. Code is for pasting, so it is not indented or wrapped."""
    sections = [wrap_paragraph(plan_set.message)]
    for number, plan in enumerate(plan_set.plans, 1):
        heading = wrap_paragraph(f"Plan {number}: {describe_changes(plan.changes)}")
        sections.append(f"{heading}\n{wrap_paragraph(describe_plan(plan), _INDENT)}\n\n{plan.code}".rstrip())
    return replace_unprintable("\n\n".join(sections))


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
