"""The plans and the assumptions of a projection, as a section of each kind of report."""

from dataclasses import dataclass, field
from html import escape
from typing import Any, Self

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.findings import Finding, Severity
from gpumem_magic.report.plan import describe_changes, describe_plan
from gpumem_magic.report.text_layout import wrap_paragraph
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Plan, Projection

_CODE_STYLE = "padding:6px 10px;background:#8881;white-space:pre;overflow-x:auto;user-select:all"


@dataclass(frozen=True)
class PlanSection:
    plans: list[Plan] = field(default_factory=list)  # the best first
    message: str = ""  # if there is no plan
    assumptions: list[str] = field(default_factory=list)

    @classmethod
    def from_profiles(cls, profiles: list[DeviceProfile]) -> Self:
        """Return an empty section if no profile has a projection."""
        if not (projection := next(filter(None, (profile.projection for profile in profiles)), None)):
            return cls()
        plan_set, assumptions = projection.plan_set, _list_assumptions(projection)
        if plan_set and plan_set.plans:
            return cls(plan_set.plans, assumptions=assumptions)
        return cls(message=plan_set.message if plan_set else "", assumptions=assumptions)

    def __bool__(self) -> bool:
        return bool(self.plans or self.message or self.assumptions)

    def format_paragraphs(self) -> list[str]:
        """The code is neither wrapped nor indented, so that it can be pasted."""
        paragraphs = [wrap_paragraph(self.message)]
        if self.plans:
            best, *others = self.plans
            paragraphs += [
                f"{wrap_paragraph(format_plan_heading(best))}\n{wrap_paragraph(describe_plan(best), '    ')}",
                best.code,
                "\n".join(wrap_paragraph(format_alternative(plan)) for plan in others),
            ]
        return list(filter(None, [*paragraphs, wrap_paragraph(" ".join(self.assumptions))]))

    def render_html(self) -> str:
        elements = [f"<p><b>{escape(self.message)}</b></p>"] if self.message else []
        for index, plan in enumerate(self.plans):
            code = f'<pre style="{_CODE_STYLE}"><code>{escape(plan.code)}</code></pre>' if plan.code else ""
            elements.append(
                f"<details><summary>{escape(format_alternative(plan))}</summary>{code}</details>"
                if index
                else f"<p><b>{escape(format_plan_heading(plan))}.</b> {escape(describe_plan(plan))}</p>{code}"
            )
        if self.assumptions:
            elements.append(f"<p><i>{escape(' '.join(self.assumptions))}</i></p>")
        return "".join(elements)

    def to_json(self) -> dict[str, Any]:
        plans = [
            {"changes": describe_changes(plan.changes), "description": describe_plan(plan), "code": plan.code}
            for plan in self.plans
        ]
        return {"plans": plans, "message": self.message, "assumptions": self.assumptions}


def format_plan_heading(plan: Plan) -> str:
    return f"Plan: {describe_changes(plan.changes)}"


def format_alternative(plan: Plan) -> str:
    return f"Alternative: {describe_changes(plan.changes)}. {describe_plan(plan)}"


def count_causes(findings: list[Finding]) -> int:
    """Return the index in the sorted `findings` at which the plan section is inserted."""
    return sum(finding.severity is Severity.ERROR for finding in findings)


def _list_assumptions(projection: Projection) -> list[str]:
    assumptions = []
    if obstacle := projection.obstacle.rstrip("."):
        assumptions.append(f"The rest of the step is not simulated: {obstacle}.")
    if projection.peak_allocated_bytes is not None and projection.margin_bytes:
        assumptions.append(f"The step may need {format_bytes(projection.margin_bytes)} more than projected.")
    return assumptions + projection.assumptions
