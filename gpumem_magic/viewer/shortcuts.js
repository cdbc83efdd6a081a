// Routes each keystroke to either the focused report or the notebook.

const TEXT_EDITING_KEY = /^([acvxyz]|backspace|delete|enter|home|end|insert|arrow\w+)$/;

/** Whether the notebook handles this keystroke. Unmodified keys stay in the report, because JupyterLab would read
 * them as commands on the cell, such as X for cut. @param {KeyboardEvent} event */
export function isNotebookShortcut(event) {
  const hasAccelerator = event.ctrlKey || event.metaKey;
  if (/^F\d+$/.test(event.key)) return true;
  if (event.composedPath()[0] instanceof HTMLTextAreaElement)
    return hasAccelerator && !event.altKey && !TEXT_EDITING_KEY.test(getLatinKey(event));
  return hasAccelerator || event.altKey || (event.shiftKey && event.key === "Enter");
}

/** @param {KeyboardEvent} event */
export function isSaveShortcut(event) {
  return isNotebookShortcut(event) && getLatinKey(event) === "s";
}

/** JupyterLab reads the attribute on each keydown. Version 4.0 does so before `host` gets the event, and then sees
 * the value from the modifier key's own keydown. @param {HTMLElement} host */
export function routeShortcuts(host) {
  const setSuppressed = (/** @type {boolean} */ value) => host.toggleAttribute("data-lm-suppress-shortcuts", value);
  host.addEventListener("focusin", () => setSuppressed(true));
  host.addEventListener("keydown", (event) => setSuppressed(!isNotebookShortcut(event)), { capture: true });
  host.addEventListener("keyup", (event) => setSuppressed(!event.ctrlKey && !event.metaKey), { capture: true });
}

/** In a non-Latin layout, shortcuts go by the physical key. @param {KeyboardEvent} event */
function getLatinKey({ key, code }) {
  return (/^[ -~]+$/.test(key) ? key : code.replace("Key", "")).toLowerCase();
}
