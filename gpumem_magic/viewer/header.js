// The headline, the memory bar and the row of GPU models.
import { createElement, createStackedBar, createSwatch, replaceChildrenKeepingFocus } from "./dom.js";
import { formatBytes } from "./format.js";

/** @param {Store} store */
export function createHeader(store) {
  const element = createElement("header");
  store.watch(
    () => [store.device],
    () => {
      const { sentence, detail, about, parts, free_bytes, is_failure } = store.device.headline;
      const totalBytes = parts.reduce((sum, part) => sum + part.size_bytes, free_bytes ?? 0);
      const legendParts =
        free_bytes === null ? parts : [...parts, { label: "free", colour: "", size_bytes: free_bytes }];
      const legendItems = legendParts.map((part) =>
        createElement(
          "li",
          {},
          createSwatch(part.colour),
          part.label,
          createElement("span.muted", {}, ` ${formatBytes(part.size_bytes)}`),
        ),
      );
      replaceChildrenKeepingFocus(
        element,
        createElement(is_failure ? "p.headline.oom" : "p.headline", {}, sentence),
        createElement("p.detail", {}, createElement("span", {}, detail), createElement("span.muted", {}, about)),
        ...store.view.remarks.map((warning) => createElement("p.warning-banner", {}, warning)),
        createStackedBar(parts, totalBytes),
        createElement("ul.bar-legend", {}, ...legendItems),
        createGpuFitRow(store.device.cards),
      );
    },
  );
  return element;
}

/** @param {Device["cards"]} row */
function createGpuFitRow(row) {
  if (!row) return null;
  const badges = row.cards.map(({ name, outcome, mark, words: description }) =>
    createElement(
      `li.${outcome}`,
      { title: description },
      createElement("b", { role: "img", "aria-label": description }, mark),
      ` ${name}`,
    ),
  );
  return createElement(
    "div.gpu-fit",
    {},
    createElement("p", {}, row.sentence),
    createElement("ul", { "aria-label": "Common GPUs" }, ...badges),
  );
}
