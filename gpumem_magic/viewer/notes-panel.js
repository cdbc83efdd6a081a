// The list of notes and the note editor. `Store.noteStorage` determines where notes are saved.
import { createElement, replaceChildrenKeepingFocus } from "./dom.js";
import { CARRIED_ORDER_OFFSET, isCarriedOver, mergeNotes } from "./notes.js";
import { describePosition, findEventPosition } from "./positions.js";
import { isNotebookShortcut, isSaveShortcut } from "./shortcuts.js";

const MAX_NOTE_LENGTH = 5000;
const CANNOT_SAVE_MESSAGE = "Notes cannot be saved from this page. To save the note, run this in a cell:";

/** Opens the editor for a note on the event at the cursor and the selected layer. @param {Store} store */
export function openNoteEditor(store) {
  const layer = store.grouping === "layer" ? store.selection : "";
  const device = store.view.devices.length > 1 && store.device.name;
  const locationParts = [device, describePosition(store.view, store.device, store.cursorPosition), layer].filter(
    Boolean,
  );
  const id = [...crypto.getRandomValues(new Uint16Array(4))].map((part) => part.toString(16)).join("");
  const anchor = { place: locationParts.join(" · "), device: store.device.name, event: store.cursorEvent, layer };
  // Unsaved text in the editor is kept for the new anchor.
  const text = store.draft && !store.draft.revision ? store.draft.text : "";
  const order = 1 + Math.max(0, ...store.notes.map((note) => note.order % CARRIED_ORDER_OFFSET));
  if (!store.draft?.revision) store.update({ draft: { id, revision: 0, text, ...anchor, order } });
}

/** @param {Store} store */
export function createNotesPanel(store) {
  const [list, editorContainer] = [createElement("ol.notes", { "aria-label": "Notes" }), createElement("div")];
  /** Each note as it was last displayed, for undo. It is never saved. @type {Map<string, Note>} */
  const displayed = new Map();
  // The list changes after the first click or keystroke, so a repetition would hit another control.
  list.addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), { capture: true });
  list.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
  const drawList = () => {
    const existing = store.notes.filter(({ text }) => text);
    for (const note of existing) displayed.set(note.id, note);
    const rows = store.notes.map((note) => {
      if (note.text) return createNoteRow(store, note, existing.indexOf(note) + 1);
      const deleted = displayed.get(note.id);
      const isSuperseded = deleted && isCarriedOver(deleted) && existing.some(({ text }) => text === deleted.text);
      return deleted && !isSuperseded && createUndoRow(store, deleted);
    });
    replaceChildrenKeepingFocus(list, ...rows);
  };
  store.watch(() => [store.notes], drawList);
  store.watch(
    () => [store.draft],
    () => {
      replaceChildrenKeepingFocus(editorContainer, store.draft && createEditor(store, store.draft));
      editorContainer.querySelector("textarea")?.focus({ preventScroll: true });
    },
  );
  return createElement("div", {}, editorContainer, list);
}

/** @param {Store} store @param {Note} note @param {number} number */
function createNoteRow(store, note, number) {
  const showAnchor = () => {
    const device = store.view.devices.find(({ name }) => name === note.device);
    if (device && device !== store.device) store.selectDevice(device);
    if (note.layer) store.revealLayer(note.layer);
    if (note.event !== null) store.moveCursor(findEventPosition(store.device, note.event));
  };
  const editNote = () => store.draft?.text || store.update({ draft: { ...note } });
  const deleteNote = () => (store.noteStorage?.canSave() ? saveNote(store, { ...note, text: "" }) : editNote());
  return createElement(
    "li",
    {},
    createElement(
      "button.anchor",
      { onclick: showAnchor, title: "Show this in the charts" },
      createElement("b", {}, String(number)),
      note.place,
    ),
    createElement("span.note-text", {}, note.text),
    createElement("button.muted", { onclick: editNote, "aria-label": `Edit note ${number}` }, "edit"),
    createElement(
      "button.muted",
      { onclick: deleteNote, "aria-label": `Delete note ${number}`, "data-key": note.id },
      "delete",
    ),
  );
}

/** @param {Store} store @param {Note} note as it was before its deletion */
function createUndoRow(store, note) {
  const restoreNote = () => saveNote(store, note);
  return createElement(
    "li.deleted",
    {},
    createElement("span.muted", { role: "status" }, "Deleted: ", createElement("s", {}, note.text)),
    store.noteStorage?.canSave() && createElement("button", { onclick: restoreNote, "data-key": note.id }, "undo"),
  );
}

/** Modifies `draft` in place, so that typing triggers no redraw. @param {Store} store @param {Note} draft */
function createEditor(store, draft) {
  const noteStorage = store.noteStorage?.canSave() ? store.noteStorage : null;
  const textarea = /** @type {HTMLTextAreaElement} */ (
    createElement("textarea", { rows: 2, maxlength: MAX_NOTE_LENGTH, "aria-label": "Note" }, draft.text)
  );
  const command = createElement("pre.command", {}, formatNoteCommand(store, draft));
  const closeEditor = () => store.update({ draft: null });
  const saveDraft = () => {
    if (draft.text.trim() || draft.revision) saveNote(store, { ...draft, text: draft.text.trim() });
    closeEditor();
  };
  textarea.addEventListener("input", () => {
    draft.text = textarea.value;
    command.textContent = formatNoteCommand(store, draft);
  });
  textarea.addEventListener("keydown", (event) => {
    if (!isNotebookShortcut(event)) event.stopPropagation();
    if (noteStorage && isSaveShortcut(event)) saveDraft();
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && noteStorage) {
      event.preventDefault();
      saveDraft();
    }
  });
  const warning = noteStorage ? noteStorage.warning : CANNOT_SAVE_MESSAGE;
  return createElement(
    "div.editor",
    {},
    createElement("p.muted", {}, `Note on ${draft.place || "the whole run"}`),
    textarea,
    warning && createElement("p.warning-banner", { role: "alert" }, warning),
    !noteStorage && command,
    createElement(
      "div.group",
      {},
      noteStorage && createElement("button", { onclick: saveDraft }, "Save note"),
      createElement("button", { onclick: closeEditor }, noteStorage ? "Cancel" : "Close"),
    ),
  );
}

/** @param {Store} store @param {Note} note */
function saveNote(store, note) {
  const revision = (store.notes.find(({ id }) => id === note.id)?.revision ?? 0) + 1;
  store.update({ notes: mergeNotes(store.notes, [{ ...note, revision }]) });
  store.noteStorage?.save(store.notes);
}

/** The command is a single line, so that an untrusted layer name cannot inject code.
 * @param {Store} store @param {Note} note */
function formatNoteCommand(store, note) {
  const number = store.notes.filter(({ text }) => text).findIndex(({ id }) => id === note.id) + 1;
  const device = store.view.devices.length > 1 ? `--device "${note.device}" ` : "";
  const anchor = `${device}--at ${note.event}${note.layer && ` --layer "${note.layer}"`}`;
  return `%gpumem_note --of ${store.view.id} ${number ? `--edit ${number}` : anchor} ${note.text}`.replace(/\s/g, " ");
}
