// Assembles the viewer from its components.
import { DerivedState } from "./bands.js";
import { createContinuation } from "./continuation.js";
import { decodeView } from "./decode.js";
import { createDeviceList } from "./device-list.js";
import { createElement } from "./dom.js";
import { createFindingList } from "./findings.js";
import { createHeader } from "./header.js";
import { createLegend } from "./legend.js";
import { createNotesPanel } from "./notes-panel.js";
import { createOverview } from "./overview.js";
import { routeShortcuts } from "./shortcuts.js";
import { Store } from "./store.js";
import { createTabs } from "./tabs.js";
import { createTimeline } from "./timeline.js";
import { createToolbar } from "./toolbar.js";
import { Tooltip } from "./tooltip.js";

/**
 * Shows the viewer instead of the content of `host`, which stays visible if anything fails.
 * Only `host` references the viewer, so both are garbage-collected together.
 * @param {HTMLElement} host @param {string} encodedView @param {string} style
 * @param {Partial<Store>} [initialState]
 */
export async function mountViewer(host, encodedView, style, initialState = {}) {
  const store = Object.assign(new Store(await decodeView(encodedView)), initialState);
  const derived = new DerivedState(store);
  const tooltip = new Tooltip();
  const updateLayout = () => {
    root.classList.toggle("dark", hasLightText(root));
    store.update({ layoutVersion: store.layoutVersion + 1 });
  };
  const root = createElement(
    "div.viewer",
    {},
    createDeviceList(store),
    createHeader(store),
    createFindingList(store),
    createToolbar(store),
    createElement(
      "div.with-sidebar",
      {},
      createElement(
        "div.charts",
        {},
        createElement("div", {}, createTimeline(derived, tooltip), createOverview(store)),
        createContinuation(store, tooltip),
      ),
      createLegend(derived),
    ),
    createNotesPanel(store),
    createTabs(derived, tooltip),
    tooltip.element,
  );
  routeShortcuts(host);
  host.attachShadow({ mode: "open" }).append(createElement("style", {}, style), root);
  const resizeObserver = new ResizeObserver(updateLayout);
  // The timeline narrows when the selected device has a continuation.
  for (const element of [root, ...root.querySelectorAll(".timeline")]) resizeObserver.observe(element);
  root.addEventListener("themechange", updateLayout);
  watchThemeChanges(new WeakRef(root));
  store.runWatchers();
  return store;
}

/** @param {HTMLElement} element */
function hasLightText(element) {
  const [red, green, blue] = (getComputedStyle(element).color.match(/[\d.]+/g) ?? []).map(Number);
  return red + green + blue > 384;
}

/** JupyterLab, VS Code and Colab each mark their theme on <html> or <body>. @param {WeakRef<HTMLElement>} root */
function watchThemeChanges(root) {
  const colorScheme = matchMedia("(prefers-color-scheme: dark)");
  const notifyThemeChange = () => {
    const element = root.deref();
    if (element && hasLightText(element) !== element.classList.contains("dark"))
      element.dispatchEvent(new Event("themechange"));
    if (element) return;
    observer.disconnect();
    colorScheme.removeEventListener("change", notifyThemeChange);
  };
  const observer = new MutationObserver(notifyThemeChange);
  for (const element of [document.documentElement, document.body]) observer.observe(element, { attributes: true });
  colorScheme.addEventListener("change", notifyThemeChange);
}
