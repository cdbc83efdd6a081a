// The timeline's bands, top to bottom, with their bytes at the cursor.
import { createCounterLegend } from "./counters.js";
import { createElement, createStartTruncatedText, createSwatch, replaceChildrenKeepingFocus } from "./dom.js";
import { formatBytes } from "./format.js";
import { isSampledEvent } from "./positions.js";

/** @param {DerivedState} derived */
export function createLegend(derived) {
  const { store } = derived;
  const element = createElement("div.legend");
  /** The layers expanded from the legend, so that they can be collapsed in reverse order.
   * @type {{tree: Tree, node: number}[]} */
  const expansionStack = [];
  store.watch(
    () => [derived.getDimmedBands(), derived.getLiveAllocations(), store.range],
    () => {
      const { list, bandByAllocation } = derived.getBands();
      const { tree } = store;
      const bytes = new Float64Array(list.length);
      for (const row of derived.getLiveAllocations())
        bytes[bandByAllocation[row]] += store.device.allocations.size_bytes[row];
      const rows = list.map(({ key, label, colour: color, node }, band) => {
        const canExpand = node !== undefined && !store.isExpanded[node] && tree.parent.includes(node);
        const onclick = () => {
          if (!canExpand) return store.toggleSelection(key);
          expansionStack.push({ tree, node });
          store.setExpanded(node, true);
          store.update({ selection: key });
        };
        return createElement(
          derived.getDimmedBands()[band] ? "button.row.muted" : "button.row",
          { onclick, "data-key": key, title: canExpand ? `${label}: click to expand` : label },
          createSwatch(color),
          store.grouping === "layer"
            ? createStartTruncatedText(shortenLayerPath(label, list))
            : createElement("span.truncate", {}, label),
          canExpand && createElement("span.muted", {}, "▸"),
          createElement(
            "span.size",
            {},
            isSampledEvent(store.device, store.cursor) ? formatBytes(bytes[band]) : "unknown",
          ),
        );
      });
      const lastExpanded = expansionStack.at(-1);
      const collapseLast = () => {
        if (lastExpanded) store.setExpanded(lastExpanded.node, false);
        expansionStack.pop();
        store.update({
          selection: expansionStack.length ? tree.name[expansionStack[expansionStack.length - 1].node] : "",
        });
      };
      const canCollapse =
        lastExpanded?.tree === tree && store.grouping === "layer" && store.isExpanded[lastExpanded.node];
      const collapseButton =
        canCollapse &&
        createElement(
          "button.row.collapse",
          { onclick: collapseLast },
          "◂ collapse ",
          createStartTruncatedText(tree.name[lastExpanded.node]),
        );
      replaceChildrenKeepingFocus(element, collapseButton, ...createCounterLegend(store), ...rows.reverse());
    },
  );
  return element;
}

/** The shortest suffix of a layer path, of at least three components, that no other band's label ends with.
 * @param {string} label @param {Band[]} bands */
export function shortenLayerPath(label, bands) {
  const parts = label.split(".");
  const suffixes = parts.slice(0, -2).map((_, first) => parts.slice(first).join("."));
  return (
    suffixes.reverse().find((suffix) => !bands.some((band) => band.label !== label && band.label.endsWith(suffix))) ??
    label
  );
}
