// Parses and merges notes. Python has the same logic, and a test compares the two.

/** Added to the `order` of a note that is carried over from an earlier run. */
export const CARRIED_ORDER_OFFSET = 1_000_000;

/** Keeps the highest revision of each note, as trace/notes.py does. @param {Note[][]} noteLists */
export function mergeNotes(...noteLists) {
  /** @type {Map<string, Note>} */
  const newest = new Map();
  for (const note of noteLists.flat())
    if (note.revision > (newest.get(note.id)?.revision ?? 0)) newest.set(note.id, note);
  const sorted = [...newest.values()].sort((a, b) => a.order - b.order || (a.id < b.id ? -1 : 1));
  const currentTexts = new Set(sorted.filter((note) => note.text && !isCarriedOver(note)).map(({ text }) => text));
  return sorted.map((note) =>
    isCarriedOver(note) && currentTexts.has(note.text) ? { ...note, text: "", revision: note.revision + 1 } : note,
  );
}

/** Copies notes for a rerun's recording, as in trace/notes.py. @param {Note[]} earlierNotes */
export function carryOverNotes(earlierNotes) {
  return earlierNotes.map((note) => {
    if (isCarriedOver(note)) return note;
    const location = ["earlier run", note.place].filter(Boolean).join(" · ");
    return { ...note, place: location, device: "", event: null, layer: "", order: note.order + CARRIED_ORDER_OFFSET };
  });
}

/** @param {Note} note */
export function isCarriedOver(note) {
  return note.order >= CARRIED_ORDER_OFFSET;
}

/** Parses untrusted JSON, and coerces every field to its type. @param {string | undefined} json @returns {Note[]} */
export function parseNotes(json) {
  return [JSON.parse(json || "[]")].flat().map((note) => ({
    id: String(note.id),
    revision: Math.trunc(Number(note.revision)) || 1,
    text: String(note.text ?? ""),
    place: String(note.place ?? ""),
    device: String(note.device ?? ""),
    event: Number.isInteger(note.event) ? note.event : null,
    layer: String(note.layer ?? ""),
    order: Math.trunc(Number(note.order)) || 0,
  }));
}
