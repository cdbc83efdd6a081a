// The user's code, with the memory that each line holds at the cursor.
import { createElement, createStackedBar, replaceChildrenKeepingFocus } from "./dom.js";
import { formatBytes } from "./format.js";

const MAX_EXTERNAL_LINES = 100;

/** @param {DerivedState} derived @param {() => boolean} isVisible */
export function createSourcePanel(derived, isVisible) {
  const { store } = derived;
  const { view } = store;
  const element = createElement("div.scroll");
  store.watch(
    () => [isVisible(), derived.getLiveAllocations()],
    () => {
      if (!isVisible()) return;
      const byCategory = computeLineBytes(derived);
      const totals = byCategory.map((sizes) => sizes.reduce((sum, size) => sum + size, 0));
      const largestBytes = totals.reduce((maxBytes, total) => Math.max(maxBytes, total), 1);
      /** @param {number} line @param {string} location @param {string} text */
      const createRow = (line, location, text) => {
        const parts = view.categories.map((entry, category) => ({ ...entry, size_bytes: byCategory[line][category] }));
        const title = parts
          .flatMap(({ label, size_bytes }) => (size_bytes ? `${label} ${formatBytes(size_bytes)}` : []))
          .join(", ");
        return createElement(
          "tr",
          { title },
          createElement("td.size", {}, totals[line] ? formatBytes(totals[line]) : ""),
          createElement("td.fraction", {}, createStackedBar(parts, largestBytes)),
          createElement("td.code", {}, createElement("span.location.muted", {}, location), text),
        );
      };
      const cellLines = new Set(view.cell_lines);
      const externalRows = [...view.lines.keys()]
        .filter((line) => totals[line] && !cellLines.has(line))
        .sort((a, b) => totals[b] - totals[a])
        .slice(0, MAX_EXTERNAL_LINES)
        .map((line) =>
          createRow(line, `${view.lines[line].file}:${view.lines[line].number}`, view.lines[line].text.trim()),
        );
      if (totals[view.lines.length])
        externalRows.push(createRow(view.lines.length, view.line_labels[view.lines.length], ""));
      const cellRows = view.cell_lines.map((line) =>
        createRow(line, String(view.lines[line].number), view.lines[line].text),
      );
      const head = createElement(
        "tr",
        {},
        createElement("th.size", {}, "Allocated"),
        createElement("th.fraction"),
        createElement("th", {}, "Line (including its calls)"),
      );
      replaceChildrenKeepingFocus(
        element,
        createElement(
          "table",
          {},
          createElement("thead", {}, head),
          createElement("tbody", {}, ...cellRows),
          createElement("tbody", {}, ...externalRows),
        ),
      );
    },
  );
  return element;
}

/** Bytes per line and category. The last entry is for allocations with no source line.
 * @param {DerivedState} derived */
function computeLineBytes({ store, getLiveAllocations }) {
  const { view } = store;
  const { stack, category, size_bytes } = store.device.allocations;
  const bytes = view.line_labels.map(() => view.categories.map(() => 0));
  for (const row of getLiveAllocations()) {
    const lines = view.stacks[stack[row]];
    for (const line of lines.length ? lines : [view.lines.length]) bytes[line][category[row]] += size_bytes[row];
  }
  return bytes;
}
