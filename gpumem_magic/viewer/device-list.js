// One row per GPU or rank, the most constrained first. Clicking a row selects its device.
import { createElement, createStackedBar } from "./dom.js";
import { formatBytes } from "./format.js";

const MAX_FULL_WIDTH_ROWS = 8;
const CHARTS_OMITTED_MESSAGE =
  "Its charts were omitted to limit the output size. Open its own file, or a page from show --html.";

/** @param {Store} store */
export function createDeviceList(store) {
  const { rows = [], devices } = store.view;
  if (!rows.length) return null;
  const buttons = rows.map((row) => {
    const device = devices.find(({ name }) => name === row.name);
    return createElement(
      row.is_failure ? "button.oom" : "button",
      {
        onclick: () => device && store.selectDevice(device),
        disabled: device ? undefined : "",
        title: `${row.name}: ${formatBytes(row.peak_bytes)} allocated, ${row.words}. ${device ? "" : CHARTS_OMITTED_MESSAGE}`,
      },
      createElement("span.truncate", {}, row.name),
      createStackedBar(row.parts, row.whole_bytes),
      createElement("span.size", {}, formatBytes(row.peak_bytes)),
      createElement("span.truncate.muted.description", {}, row.words),
    );
  });
  store.watch(
    () => [store.device],
    () => {
      for (const [index, button] of buttons.entries())
        button.setAttribute("aria-pressed", String(rows[index].name === store.device.name));
    },
  );
  const selector = rows.length > MAX_FULL_WIDTH_ROWS ? "div.devices.compact" : "div.devices";
  return createElement(selector, { role: "group", "aria-label": "Devices, the most constrained first" }, ...buttons);
}
