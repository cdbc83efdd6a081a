// The panels that describe the memory at the cursor.
import { findRow } from "./columns.js";
import { createIntervalNotice, describeDetail, describeTotals } from "./counters.js";
import { createElement } from "./dom.js";
import { createFragmentationPanel } from "./fragmentation-panel.js";
import { createLayersPanel } from "./layers-panel.js";
import { describePosition, isSampledEvent } from "./positions.js";
import { createSourcePanel } from "./source-panel.js";
import { createStepsPanel } from "./steps-panel.js";

const PANEL_FACTORIES = {
  Layers: createLayersPanel,
  Fragmentation: createFragmentationPanel,
  Source: createSourcePanel,
  Steps: createStepsPanel,
};

/** @param {DerivedState} derived @param {Tooltip} tooltip */
export function createTabs(derived, tooltip) {
  const { store } = derived;
  const names = Object.keys(PANEL_FACTORIES);
  const buttons = names.map((tab) =>
    createElement("button", { role: "tab", onclick: () => store.update({ tab }) }, tab),
  );
  const containers = names.map((tab) => createElement("div.panel", { role: "tabpanel", "aria-label": tab }));
  const readout = createElement("span.readout");
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    const direction = { ArrowLeft: names.length - 1, ArrowRight: 1 }[event.key];
    if (!direction) return;
    const next = (names.indexOf(store.tab) + direction) % names.length;
    store.update({ tab: names[next] });
    buttons[next].focus();
  };
  // This comes before the panels' own watchers, because a hidden canvas has no size.
  store.watch(
    () => [store.tab, store.device],
    () => {
      if (store.device.is_counted) store.tab = "Steps";
      for (const [index, tab] of names.entries()) {
        buttons[index].hidden = Boolean(store.device.is_counted) && tab !== "Steps";
        buttons[index].setAttribute("aria-selected", String(tab === store.tab));
        containers[index].hidden = tab !== store.tab;
      }
    },
  );
  store.watch(
    () => [store.device, store.cursor],
    () => {
      const { view, device, cursor, cursorPosition } = store;
      const oomLabel = device.failures.some(({ position }) => position === cursorPosition) && "OOM";
      const isPeak = !device.is_peak_missing && cursor === findRow(device.moments.position, device.peak_position);
      const positionLabel = oomLabel || (isPeak ? "peak" : "cursor");
      const time = device.is_simulated ? "simulated" : `${(device.moments.time_ms[cursor] / 1000).toFixed(2)} s`;
      const detail = describeDetail(device, cursor) || time;
      const [allocated, ...details] = describeTotals(device, cursor);
      readout.replaceChildren(
        createElement(
          "span.muted",
          {},
          `At the ${positionLabel}: ${describePosition(view, device, cursorPosition)} · ${detail} · `,
        ),
        createElement("b", {}, allocated),
        details.join(", "),
      );
    },
  );
  for (const [index, createPanel] of Object.values(PANEL_FACTORIES).entries()) {
    const content = createPanel(derived, () => store.tab === names[index], tooltip);
    containers[index].append(content);
    if (createPanel !== createLayersPanel && createPanel !== createSourcePanel) continue;
    const notice = containers[index].appendChild(createIntervalNotice(store));
    store.watch(
      () => [isSampledEvent(store.device, store.cursor)],
      () => {
        notice.hidden = isSampledEvent(store.device, store.cursor);
        content.hidden = !notice.hidden;
      },
    );
  }
  return createElement(
    "section",
    {},
    createElement("div.tabs", {}, createElement("div", { role: "tablist", onkeydown }, ...buttons), readout),
    ...containers,
  );
}
