// DOM helpers. Text is always inserted as text nodes, because it can contain the user's code.

/**
 * @param {string} selector a tag and its classes, such as "span.size.muted"
 * @param {Record<string, unknown>} [attributes] names that start with "on" are listeners, and `style` is an object
 * @param {(Node | string | false | null | undefined)[]} children
 */
export function createElement(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), /** @type {EventListener} */ (value));
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== undefined) element.setAttribute(name, String(value));
  }
  element.append(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
  return element;
}

/** @param {string} color */
export function createSwatch(color) {
  return createElement("span.swatch", { style: { backgroundColor: color } });
}

/** Text that is truncated at its start, because the end of a layer path is the informative part.
 * @param {string} text */
export function createStartTruncatedText(text) {
  return createElement("span.truncate-start", {}, createElement("bdi", {}, text));
}

/** @param {{colour: string, size_bytes: number}[]} parts @param {number} totalBytes */
export function createStackedBar(parts, totalBytes) {
  const spans = parts
    .filter((part) => part.size_bytes)
    .map((part) =>
      createElement("span", {
        style: { width: `${(100 * part.size_bytes) / totalBytes}%`, backgroundColor: part.colour },
      }),
    );
  return createElement("div.stacked-bar", {}, ...spans);
}

/**
 * Replaces the children of `parent`, and restores the focus to the control with the same `data-key`.
 * @param {HTMLElement} parent @param {(Node | false | null | undefined)[]} children
 */
export function replaceChildrenKeepingFocus(parent, ...children) {
  const key = parent.querySelector(":focus")?.getAttribute("data-key");
  parent.replaceChildren(.../** @type {Node[]} */ (children.filter(Boolean)));
  if (!key) return;
  const controls = [...parent.querySelectorAll("button, input")].filter((control) => control instanceof HTMLElement);
  (controls.find((control) => control.dataset.key === key) ?? controls[0])?.focus({ preventScroll: true });
}
