// Selects a step by its number or from the keyboard.
import { findRow } from "./columns.js";
import { createElement } from "./dom.js";

const LARGE_MOVES_PER_RUN = 40;

/** Typing a number selects that step and zooms to it. @param {Store} store */
export function createStepInput(store) {
  const style = {
    border: "0",
    padding: "2px 4px",
    background: "none",
    color: "inherit",
    font: "inherit",
  };
  const input = /** @type {HTMLInputElement} */ (
    createElement("input", { type: "number", min: 1, "aria-label": "Go to step", "data-key": "step", style })
  );
  const showStep = () => {
    input.value = store.cursorStep < 0 ? "" : String(store.cursorStep + 1);
  };
  const goToTypedStep = () => {
    if (Number.isFinite(input.valueAsNumber)) {
      store.selectStep(Math.round(input.valueAsNumber) - 1);
      store.zoomToStep();
    }
    showStep();
  };
  input.addEventListener("change", goToTypedStep);
  input.addEventListener("keydown", (event) => event.key === "Enter" && goToTypedStep());
  store.watch(
    () => [store.device, store.cursorStep],
    () => {
      input.max = String(store.device.steps.start.length);
      input.style.width = `${input.max.length + 4}ch`;
      showStep();
    },
  );
  return createElement(
    "label.group",
    {},
    createElement("span.muted", { style: { padding: "2px 0 2px 9px" } }, "step"),
    input,
  );
}

/** @param {Store} store @param {HTMLElement} target
 * @param {Record<string, (isLargeMove: boolean) => void>} [otherActions] by lower-case key */
export function listenForStepKeys(store, target, otherActions = {}) {
  /** @type {Record<string, ((isLargeMove: boolean) => void) | undefined>} */
  const actions = {
    pageup: (isLargeMove) => moveBySteps(store, -1, isLargeMove),
    pagedown: (isLargeMove) => moveBySteps(store, 1, isLargeMove),
    z: () => store.zoomToStep(),
    ...otherActions,
  };
  target.addEventListener("keydown", (event) => {
    const action = actions[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    action(event.shiftKey);
  });
}

/** @param {Store} store @param {number} direction 1 or -1 @param {boolean} isLargeMove */
export function moveBySteps(store, direction, isLargeMove) {
  const { start } = store.device.steps;
  const stride = isLargeMove ? Math.ceil(start.length / LARGE_MOVES_PER_RUN) : 1;
  const betweenSteps = findRow(start, store.cursorPosition) + (direction < 0 ? 1 : 0);
  store.selectStep((store.cursorStep < 0 ? betweenSteps : store.cursorStep) + direction * stride);
}
