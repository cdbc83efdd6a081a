// The layers at the cursor, as a sortable tree.
import { createElement, createStackedBar, createSwatch, replaceChildrenKeepingFocus } from "./dom.js";
import { formatBytes } from "./format.js";

const MAX_CHILD_ROWS = 200;
/** Each column's title, and a predicate for the categories that it sums.
 * @type {[string, (label: string) => boolean][]} */
const LAYER_COLUMNS = [
  ["Total", () => true],
  ["Parameters", (label) => label === "parameters"],
  ["Gradients", (label) => label === "gradients"],
  ["Optimizer", (label) => label === "optimizer state"],
  ["Activations", (label) => label === "activations"],
  ["Other", (label) => !["parameters", "gradients", "optimizer state", "activations"].includes(label)],
];

/** @param {DerivedState} derived @param {() => boolean} isVisible */
export function createLayersPanel(derived, isVisible) {
  const { store } = derived;
  const element = createElement("div.scroll");
  /** An index of LAYER_COLUMNS, or -1 for the model's definition order. */
  let sortColumn = 0;
  const draw = () => {
    if (!isVisible()) return;
    const { tree, isExpanded, view } = store;
    const byCategory = computeNodeBytes(derived);
    const getColumnBytes = (/** @type {number} */ node, /** @type {number} */ column) =>
      byCategory[node].reduce(
        (sum, size, category) => sum + (LAYER_COLUMNS[column][1](view.categories[category].label) ? size : 0),
        0,
      );
    /** Key -1 holds the roots. @type {Map<number, number[]>} */
    const children = new Map();
    for (const [node, parent] of tree.parent.entries()) {
      if (!children.has(parent)) children.set(parent, []);
      children.get(parent)?.push(node);
    }
    const largestBytes = Math.max(1, ...(children.get(-1) ?? []).map((node) => getColumnBytes(node, 0)));

    /** @param {number} node @param {number} depth */
    const createRow = (node, depth) => {
      const name = tree.name[node];
      const toggleAttributes = {
        onclick: () => store.setExpanded(node, !isExpanded[node]),
        "aria-expanded": isExpanded[node],
      };
      const selectAttributes = { onclick: () => store.toggleSelection(name), "data-key": name, title: name };
      const parts = view.categories.map((entry, category) => ({ ...entry, size_bytes: byCategory[node][category] }));
      const kind = tree.kind[node] + (tree.repeats[node] > 1 ? ` ×${tree.repeats[node]}` : "");
      const label = createElement(
        "div.name",
        { style: { paddingLeft: `${12 * depth}px` } },
        children.has(node)
          ? createElement(
              "button.expander",
              { ...toggleAttributes, "data-key": `expand ${name}`, "aria-label": `Expand ${name}` },
              isExpanded[node] ? "▾" : "▸",
            )
          : createElement("span.expander"),
        createElement(
          "button.truncate",
          selectAttributes,
          createSwatch(isExpanded[node] && !tree.allocates[node] ? "" : tree.colour[node]),
          name.split(".").at(-1),
          createElement("span.muted", {}, ` ${kind}`),
        ),
      );
      const sizes = LAYER_COLUMNS.map((_, column) => getColumnBytes(node, column)).map((size) =>
        size ? createElement("td.size", {}, formatBytes(size)) : createElement("td.size.muted", {}, "·"),
      );
      const cells = [
        createElement("td", {}, label),
        createElement("td.fraction", {}, createStackedBar(parts, largestBytes)),
        ...sizes,
      ];
      return createElement(name === store.selection ? "tr.selected" : "tr", {}, ...cells);
    };
    /** @param {number} parent @param {number} depth @returns {HTMLElement[]} */
    const createChildRows = (parent, depth) => {
      const sortEntries = (children.get(parent) ?? []).map((node) => [
        node,
        sortColumn < 0 ? -node : getColumnBytes(node, sortColumn),
      ]);
      const visibleEntries = sortEntries.sort((a, b) => b[1] - a[1]).slice(0, MAX_CHILD_ROWS);
      const rows = visibleEntries.flatMap(([node]) => [
        createRow(node, depth),
        ...(isExpanded[node] ? createChildRows(node, depth + 1) : []),
      ]);
      const hiddenCount = sortEntries.length - visibleEntries.length;
      return hiddenCount
        ? [...rows, createElement("tr", {}, createElement("td.muted", {}, `${hiddenCount} more`))]
        : rows;
    };
    /** @param {string} selector @param {string} title @param {number} column */
    const createHeading = (selector, title, column) => {
      const onclick = () => {
        sortColumn = column;
        draw();
      };
      const button = createElement(
        "button",
        { onclick, "data-key": `sort ${title}` },
        title,
        sortColumn === column && " ↓",
      );
      return createElement(selector, { "aria-sort": sortColumn === column ? "descending" : undefined }, button);
    };
    const headings = LAYER_COLUMNS.map(([title], column) => createHeading("th.size", title, column));
    const head = createElement(
      "thead",
      {},
      createElement("tr", {}, createHeading("th", "Layer", -1), createElement("th.fraction"), ...headings),
    );
    replaceChildrenKeepingFocus(
      element,
      createElement("table", {}, head, createElement("tbody", {}, ...createChildRows(-1, 0))),
    );
  };
  store.watch(() => [isVisible(), derived.getLiveAllocations(), store.isExpanded, store.selection], draw);
  return element;
}

/** For each node, the bytes of its subtree in each category. @param {DerivedState} derived */
function computeNodeBytes({ store, getLiveAllocations }) {
  const { tree } = store;
  const { layer, category, size_bytes } = store.device.allocations;
  const bytes = tree.name.map(() => store.view.categories.map(() => 0));
  for (const row of getLiveAllocations()) {
    for (let node = tree.node_of_layer[layer[row]]; node >= 0; node = tree.parent[node]) {
      bytes[node][category[row]] += size_bytes[row];
    }
  }
  return bytes;
}
