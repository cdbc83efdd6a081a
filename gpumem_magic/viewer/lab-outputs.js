// Reads and updates gpumem outputs in JupyterLab's notebook model, in the same formats that Python writes.
import { createElement } from "./dom.js";
import { parseNotes } from "./notes.js";

const MIME_TYPE = "application/vnd.gpumem+json";
const NOTES_HEADING = "\n\nNotes:";

/** @param {OutputData} data */
export function getStub(data) {
  return /** @type {OutputStub | undefined} */ (data[MIME_TYPE]);
}

/** A parsed document is inert: it runs and loads nothing. @param {OutputData} data */
export function parseReport(data) {
  const parsedDocument = new DOMParser().parseFromString(String(data["text/html"]), "text/html");
  return { parsedDocument, host: /** @type {HTMLElement} */ (parsedDocument.querySelector("[data-gpumem]")) };
}

/** Returns `data` with `notes` in its HTML and text, or null if it is up to date.
 * @param {OutputData} data @param {Note[]} notes */
export function updateReport(data, notes) {
  const { parsedDocument, host } = parseReport(data);
  if (JSON.stringify(parseNotes(host.dataset.gpumemNotes)) === JSON.stringify(notes)) return null;
  const entries = notes.filter(({ text }) => text).map(formatNote);
  const items = entries.map((entry) =>
    createElement("li", {}, ...entry.split("\n").flatMap((line, row) => [row > 0 && createElement("br"), line])),
  );
  const listElements = entries.length
    ? [createElement("p", {}, createElement("b", {}, "Notes")), createElement("ol", {}, ...items)]
    : [];
  host.dataset.gpumemNotes = JSON.stringify(notes);
  host.querySelector(".gpumem-notes")?.replaceChildren(...listElements);
  const [reportText] = String(data["text/plain"]).split(NOTES_HEADING);
  const lines = entries.map((entry, index) => `\n  ${index + 1}. ${entry.replaceAll("\n", "\n     ")}`);
  const text = reportText + (entries.length ? NOTES_HEADING + lines.join("") : "");
  return { ...data, "text/html": parsedDocument.body.innerHTML, "text/plain": text };
}

/** Returns the confirmation output of a note with its current number and text, or null if it is up to date.
 * @param {OutputData} data @param {Note[]} notes */
export function updateConfirmation(data, notes) {
  const stub = getStub(data);
  const [original] = parseNotes(stub?.notes);
  const note = notes.find(({ id }) => id === original?.id);
  if (!note) return null;
  const number = notes.filter(({ text }) => text).indexOf(note) + 1;
  const oldText = String(data["text/plain"]);
  const deletionText = original.text ? "Note deleted." : oldText.split(NOTES_HEADING)[0];
  const recordingName = /^Note \d+( on .*)\. $/.exec(oldText.slice(0, -formatNote(original).length))?.[1] ?? "";
  const text = number ? `Note ${number}${recordingName}. ${formatNote(note)}` : deletionText;
  if (text === oldText) return null;
  return { ...data, "text/plain": text, [MIME_TYPE]: { ...stub, notes: JSON.stringify([note]) } };
}

/** @param {Note} note */
function formatNote({ place, text }) {
  return place ? `${place}: ${text}` : text;
}
