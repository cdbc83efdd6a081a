// Entry points of the bundle: HTML outputs and ipywidgets. The JupyterLab renderer is in lab.js.
import { createElement } from "./dom.js";
import { mergeNotes, parseNotes } from "./notes.js";
import { findEventPosition } from "./positions.js";
import style from "./style.css";
import { mountViewer } from "./viewer.js";

/** Front ends differ in whether a script can find its own element, so this mounts every unmounted output. */
export function mountOutputs() {
  const scopes = [document.currentScript?.parentElement ?? document, document];
  for (const element of scopes.flatMap((scope) => [...scope.querySelectorAll("[data-gpumem]")])) {
    const host = /** @type {HTMLElement & {gpumem?: unknown}} */ (element);
    host.gpumem ??= mountViewer(host, host.dataset.gpumem ?? "", style, {
      notes: parseNotes(host.dataset.gpumemNotes),
    });
  }
}

/** The what-if panel's charts. Each replay replaces the previous one.
 * @param {{model: WidgetModel, el: HTMLElement}} context */
export async function renderReplay({ model, el: parent }) {
  /** @type {Partial<Store>} */
  let current = { tab: "Fragmentation" };
  const renderLatest = async () => {
    const [host, encodedView] = [createElement("div"), model.get("_packed")];
    const store = await mountViewer(host, encodedView, style, {
      tab: current.tab,
      grouping: current.grouping ?? "layer",
    });
    if (encodedView !== model.get("_packed")) return;
    current = store;
    parent.replaceChildren(host);
  };
  model.on("change:_packed", renderLatest);
  await renderLatest();
  return () => model.off("change:_packed", renderLatest);
}

/** @param {{model: WidgetModel, el: HTMLElement}} context */
export async function renderWidget({ model, el: parent }) {
  const noteStorage = {
    canSave: () => model.widget_manager?.kernel?.status !== "dead" && model.widget_manager?.kernel !== null,
    warning: "A widget's notes are stored in the kernel's recording. Save or share it before the kernel stops.",
    save: (/** @type {Note[]} */ notes) => {
      model.set("_notes", JSON.stringify(notes));
      model.save_changes();
    },
  };
  const store = await mountViewer(parent.appendChild(createElement("div")), model.get("_packed"), style, {
    noteStorage,
  });
  /** @type {Record<string, () => void>} */
  const listeners = {
    "change:device": () => {
      const device = store.view.devices.find(({ name }) => name === model.get("device"));
      if (device && device !== store.device) store.selectDevice(device);
    },
    "change:cursor": () =>
      model.get("cursor") !== store.cursorEvent &&
      store.moveCursor(findEventPosition(store.device, model.get("cursor"))),
    "change:_notes": () => store.update({ notes: mergeNotes(parseNotes(model.get("_notes")), store.notes) }),
    "change:selection": () => model.get("selection") !== store.selection && store.revealLayer(model.get("selection")),
  };
  for (const [event, listener] of Object.entries(listeners)) {
    listener();
    model.on(event, listener);
  }
  store.watch(
    () => [store.device, store.cursor, store.selection],
    () => {
      model.set("device", store.device.name);
      model.set("cursor", store.cursorEvent);
      model.set("selection", store.selection);
      model.save_changes();
    },
  );
  return () => {
    for (const [event, listener] of Object.entries(listeners)) model.off(event, listener);
  };
}
