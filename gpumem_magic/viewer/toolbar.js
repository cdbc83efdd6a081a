// The controls above the timeline.
import { createElement, replaceChildrenKeepingFocus } from "./dom.js";
import { openNoteEditor } from "./notes-panel.js";
import { createStepInput } from "./step-navigation.js";

/** Up to this step count, the initial range shows and labels every step. */
const MAX_LABELED_STEPS = 8;
const HELP_TEXT = `Click: move the cursor. Double-click: expand a layer.
Drag: zoom to a range. Shift+drag, or drag the overview below: pan. Ctrl+wheel: zoom.
Keys: ←/→ cursor, Shift+←/→ larger moves, +/− zoom, 0 whole run, P peak, F OOM, N note, Esc clear.
Steps: type a number, Page Up/Down previous/next, Z zoom to the step at the cursor.`;

/** @param {Store} store */
export function createToolbar(store) {
  const element = createElement("div.toolbar");
  /** @param {string} label @param {() => void} onclick @param {Record<string, unknown>} [attributes] */
  const createButton = (label, onclick, attributes) =>
    createElement("button", { onclick, "data-key": label, ...attributes }, label);
  /** @param {string} label @param {(HTMLElement | false)[]} buttons */
  const createGroup = (label, ...buttons) =>
    createElement("div.group", { role: "group", "aria-label": label }, ...buttons);
  const stepInput = createStepInput(store);
  let isHelpVisible = false;
  const draw = () => {
    const { device } = store;
    const oomEvent = device.failures.at(-1);
    const groupings = ["layer", "category", "line"].map((grouping) =>
      createButton(grouping, () => store.update({ grouping }), { "aria-pressed": store.grouping === grouping }),
    );
    const toggleFold = () => store.update({ isFolded: !store.isFolded });
    const toggleHelp = () => {
      isHelpVisible = !isHelpVisible;
      draw();
    };
    replaceChildrenKeepingFocus(
      element,
      createElement("span.muted", {}, "Stack by"),
      createGroup("Stack by", ...groupings),
      device.trees[0].repeats.some((count) => count > 1) &&
        createGroup("Repeated blocks", createButton("fold repeats", toggleFold, { "aria-pressed": store.isFolded })),
      createElement("span.spacer"),
      device.steps.start.length > MAX_LABELED_STEPS && stepInput,
      createGroup(
        "Go to",
        createButton("peak", () => store.moveCursor(device.peak_position)),
        oomEvent !== undefined && createButton("OOM", () => store.moveCursor(oomEvent.position)),
      ),
      createGroup(
        "Zoom",
        createButton("−", () => store.zoom(0.5), { "aria-label": "Zoom out" }),
        createButton("+", () => store.zoom(2), { "aria-label": "Zoom in" }),
        createButton("whole run", () => store.update({ range: store.fullRange })),
      ),
      device.cards !== null && // null for a replay, which cannot have notes
        createGroup(
          "Notes",
          createButton("add note", () => openNoteEditor(store), {
            title: "Add a note on the event at the cursor and the selected layer",
          }),
        ),
      createGroup("Help", createButton("?", toggleHelp, { "aria-label": "Help", "aria-pressed": isHelpVisible })),
      isHelpVisible && createElement("p.help", {}, HELP_TEXT),
    );
  };
  store.watch(() => [store.device, store.grouping, store.isFolded], draw);
  return element;
}
