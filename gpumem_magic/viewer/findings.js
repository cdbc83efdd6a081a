// The list of findings. Clicking one expands it and moves the charts to its evidence.
import { createElement, replaceChildrenKeepingFocus } from "./dom.js";
import { createPlanSection } from "./plan.js";

/** @param {Store} store */
export function createFindingList(store) {
  const element = createElement("ul.findings", { "aria-label": "Findings" });
  const { findings, plan } = store.view;
  const planSection = plan && createPlanSection(plan);
  const causeCount = findings.filter(({ severity }) => severity === "error").length;
  store.watch(
    () => [store.expandedFinding],
    () => {
      const rows = findings.map((finding, index) => createFindingRow(store, finding, index));
      replaceChildrenKeepingFocus(element, ...rows.slice(0, causeCount), planSection, ...rows.slice(causeCount));
    },
  );
  return element;
}

/** @param {Store} store @param {Finding} finding @param {number} index */
function createFindingRow(store, finding, index) {
  const isExpanded = store.expandedFinding === index;
  const onclick = () => {
    store.update({ expandedFinding: isExpanded && store.focusedFinding === index ? -1 : index, focusedFinding: index });
    showEvidence(store, finding);
  };
  return createElement(
    `li.${finding.severity}`,
    {},
    createElement(
      "button.row",
      { onclick, "aria-expanded": isExpanded, "data-key": index, title: "Show this in the charts" },
      createElement("span.severity", {}, finding.label),
      createElement("span.title", {}, finding.title),
      createElement("span.size.muted", {}, finding.saving),
    ),
    isExpanded && createElement("p", {}, finding.evidence),
    isExpanded && createElement("p", {}, createElement("b", {}, "Fix: "), finding.fix),
  );
}

/** @param {Store} store @param {Finding} finding */
function showEvidence(store, { device, position, tab, layer }) {
  if (device === null || position === null) return;
  if (store.view.devices[device] !== store.device) store.selectDevice(store.view.devices[device]);
  store.update({ tab, selection: "", range: tab === "Steps" ? store.fullRange : store.range });
  if (layer) store.revealLayer(layer);
  store.moveCursor(position);
}
