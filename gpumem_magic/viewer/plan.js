// The plans that make a failed step fit, and the assumptions of its projection.
import { createElement } from "./dom.js";

const FEEDBACK_MS = 2000;

/** @param {PlanSection} section */
export function createPlanSection({ plans, message, assumptions }) {
  const [best, ...others] = plans;
  const title = best ? `Use ${best.changes}` : message;
  return createElement(
    title ? "li.plan" : "li.assumptions",
    {},
    title &&
      createElement(
        "div.row",
        {},
        createElement("span.severity", {}, best ? "Plan" : "No plan"),
        createElement("span.title", {}, title),
      ),
    best && createElement("p", {}, best.description),
    best && createCodeBlock(best.code),
    ...others.map(({ changes, description, code }) =>
      createElement(
        "details",
        {},
        createElement("summary", {}, `Alternative: ${changes}. `, createElement("span.muted", {}, description)),
        createCodeBlock(code),
      ),
    ),
    assumptions.length > 0 && createElement("p.muted", {}, assumptions.join(" ")),
  );
}

/** @param {string} code */
function createCodeBlock(code) {
  if (!code) return null;
  const block = createElement("pre", { tabindex: 0 }, code);
  const onclick = async () => {
    button.textContent = (await copyText(block)) ? "copied" : "press Ctrl+C";
    setTimeout(() => button.replaceChildren("copy"), FEEDBACK_MS);
  };
  const button = createElement("button", { onclick, title: "Copy this code", "aria-live": "polite" }, "copy");
  return createElement("div.code-block", {}, block, button);
}

/** The Clipboard API is missing on plain HTTP and denied in some frames. The fallback leaves the text selected.
 * @param {HTMLElement} element */
async function copyText(element) {
  try {
    await navigator.clipboard.writeText(element.textContent);
    return true;
  } catch {
    getSelection()?.selectAllChildren(element);
    return document.execCommand("copy");
  }
}
