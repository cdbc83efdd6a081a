"""Findings: the causes and fixes that a recording shows. A rule is a function from a `RuleContext` to findings."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from gpumem_magic.analysis.device_profile import DeviceProfile, sort_by_memory_pressure
from gpumem_magic.analysis.findings import (
    external_usage,
    imbalance,
    leaks,
    oom,
    outlier_step,
    replay_checks,
    stale_references,
    unused_graphs,
)
from gpumem_magic.analysis.findings.finding import Finding, Severity
from gpumem_magic.analysis.findings.rule_context import RuleContext
from gpumem_magic.analysis.formatting import join_with_and
from gpumem_magic.analysis.oom_causes import Cause
from gpumem_magic.trace.model import Trace
from gpumem_magic.trace.ranks import format_ranks

__all__ = ["Finding", "Severity", "collect_findings"]

type Rule = Callable[[RuleContext], Iterator[Finding]]

# Findings of equal severity keep this order, so a root cause precedes its consequences.
RULES = (
    external_usage.check_colocated_pools,
    stale_references.check_ipython_references,
    stale_references.check_uncollected_garbage,
    stale_references.check_orphaned_optimizer,
    stale_references.check_accumulated_models,
    leaks.check_step_growth,
    leaks.check_accumulation_outside_steps,
    unused_graphs.check_missing_backward,
    outlier_step.check_outlier_step,
    stale_references.check_retained_graph,
    oom.check_fatal_oom,
    replay_checks.check_estimate_against_limit,
    external_usage.check_other_processes,
    stale_references.check_preexisting_tensors,
    oom.check_caught_ooms,
    external_usage.check_preallocated_pool,
)
COUNTERS_ONLY_RULES = (oom.check_fatal_oom, external_usage.check_other_processes)  # the other rules read blocks
# The other rules read OOM events, referrers or other users of the GPU, which only a real run has.
SIMULATION_RULES = (
    leaks.check_step_growth,
    unused_graphs.check_missing_backward,
    outlier_step.check_outlier_step,
    replay_checks.check_estimate_against_limit,
)
# These assume a correct job, so they are skipped after a warning or error with one of `_DEFECT_CAUSES`.
SAVING_RULES = (replay_checks.check_allocator_settings,)
_DEFECT_CAUSES = {"leak", "no_backward", "outlier_step", "dataset_on_gpu"}


def collect_findings(trace: Trace, profiles: list[DeviceProfile]) -> list[Finding]:
    contexts = [RuleContext(profile) for profile in sort_by_memory_pressure(profiles)]
    detailed = [context for context in contexts if context.device.source not in ("counted", "simulated")]
    simulated = [context for context in contexts if context.device.source == "simulated"]
    counters_only = [context for context in contexts if context.device.source == "counted"]
    findings = [
        *oom.check_non_allocator_error(trace),
        *imbalance.check_device_balance(detailed),
        *_apply_rules(RULES, detailed),
        *_apply_rules(COUNTERS_ONLY_RULES, counters_only),
        *_apply_rules(SIMULATION_RULES, simulated),
    ]
    if not any(finding.cause in _DEFECT_CAUSES and finding.severity < Severity.INFO for finding in findings):
        findings += _apply_rules(SAVING_RULES, detailed[:1])
    findings.sort(key=lambda finding: finding.severity)
    has_plan = any(context.has_plan for context in contexts)
    fix = "Fix the cause above, or apply the plan below." if has_plan else "Fix the cause above."
    return [
        replace(finding, title="As a result, the GPU ran out of memory", fix=fix)
        if index and finding.cause == Cause.WORKING_SET_TOO_BIG
        else finding
        for index, finding in enumerate(findings)
    ]


def _apply_rules(rules: Iterable[Rule], contexts: list[RuleContext]) -> Iterator[Finding]:
    """A finding that several replicas share is reported once, for the first of them in `contexts`."""
    for rule in rules:
        results = [(context, finding) for context in contexts for finding in rule(context)]
        for context, finding in results:
            key = (finding.cause, finding.severity)
            first, *replicas = dict.fromkeys(owner for owner, other in results if (other.cause, other.severity) == key)
            if not replicas or (len(replicas) == 1 and context.device.rank is None):
                yield replace(finding, device=context.device.name)
            elif context is first:
                ranks = [replica.device.rank for replica in replicas if replica.device.rank is not None]
                names = format_ranks(ranks) if ranks else join_with_and([replica.device.name for replica in replicas])
                evidence = f"{finding.evidence} The same applies to {names}."
                yield replace(finding, device=context.device.name, evidence=evidence)
