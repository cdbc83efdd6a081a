// The tooltip that all charts share.
import { createElement } from "./dom.js";

export class Tooltip {
  element = createElement("div.tooltip", { role: "status", hidden: "" });

  /** @param {HTMLElement} target @param {(x: number, y: number) => (Node | string)[] | null} getLines */
  attachTo(target, getLines) {
    target.addEventListener("pointermove", (event) => {
      const lines = event.buttons ? null : getLines(event.offsetX, event.offsetY);
      this.element.hidden = !lines;
      if (lines) this.#show(lines, event);
    });
    target.addEventListener("pointerleave", () => {
      this.element.hidden = true;
    });
  }

  /** @param {(Node | string)[]} lines @param {PointerEvent} event */
  #show(lines, event) {
    const { element } = this;
    element.replaceChildren(...lines.map((line) => createElement("div", {}, line)));
    const bounds = /** @type {HTMLElement} */ (element.parentElement).getBoundingClientRect();
    const [x, y] = [event.clientX - bounds.left, event.clientY - bounds.top];
    const left = x + 14 + element.offsetWidth < bounds.width ? x + 14 : x - 14 - element.offsetWidth;
    const top = y + 14 + element.offsetHeight < bounds.height ? y + 14 : y - 14 - element.offsetHeight;
    element.style.transform = `translate(${Math.max(0, left)}px, ${top}px)`;
  }
}
