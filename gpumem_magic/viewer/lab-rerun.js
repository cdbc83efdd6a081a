// Running a cell clears its report, so the notes are stored in localStorage for the cell's next report. That survives a
// kernel restart and a reload, and unlike cell metadata it puts no invisible text into the notebook file.
import { getStub, parseReport } from "./lab-outputs.js";
import { carryOverNotes, parseNotes } from "./notes.js";

/** @typedef {{reportIndex: number, stub: OutputStub, notes: string}} StashEntry */

/** @param {NotebookPanel} panel @param {CellModel} cell @param {OutputData[]} outputs as they were before the run */
export function stashNotes(panel, cell, outputs) {
  const entries = outputs
    .filter(isReport)
    .map((data, reportIndex) => ({
      reportIndex,
      stub: /** @type {OutputStub} */ (getStub(data)),
      notes: parseReport(data).host?.dataset.gpumemNotes ?? "[]",
    }))
    .filter(({ notes }) => notes !== "[]");
  const olderEntries = readStash(panel, cell).filter((entry) => !entries.some(({ stub }) => stub.id === entry.stub.id));
  writeStash(panel, cell, [...olderEntries, ...entries]);
}

/** Removes and returns the notes that belong to the report with this stub.
 * @param {NotebookPanel} panel @param {OutputStub} stub */
export function takeStashedNotes(panel, stub) {
  const cells = [...(panel.model?.cells ?? [])].map((cell) => ({ cell, ids: getReportIds(cell) }));
  /** @type {Note[]} */
  const notes = [];
  for (const { cell, ids } of cells.filter((candidate) => candidate.ids.includes(stub.id))) {
    /** @type {StashEntry[]} */
    const remaining = [];
    for (const entry of readStash(panel, cell)) {
      const isRerun = ids[entry.reportIndex] === stub.id && !stub.is_loaded && !entry.stub.is_loaded;
      const isStillDisplayed = cells.some((candidate) => candidate.ids.includes(entry.stub.id));
      if (entry.stub.id === stub.id) notes.push(...parseNotes(entry.notes));
      else if (!isRerun) remaining.push(entry);
      else if (!isStillDisplayed) notes.push(...carryOverNotes(parseNotes(entry.notes)));
    }
    writeStash(panel, cell, remaining);
  }
  return notes;
}

/** @param {OutputData} data */
function isReport(data) {
  return Boolean(getStub(data)?.view_version);
}

/** @param {CellModel} cell */
function getReportIds({ outputs }) {
  const allData = Array.from({ length: outputs?.length ?? 0 }, (_, index) => outputs?.get(index).data ?? {});
  return allData.filter(isReport).map((data) => getStub(data)?.id);
}

/** @param {NotebookPanel} panel @param {CellModel} cell */
function getStorageKey(panel, cell) {
  return `gpumem-notes:${panel.context?.path}:${cell.id}`;
}

/** @param {NotebookPanel} panel @param {CellModel} cell @returns {StashEntry[]} */
function readStash(panel, cell) {
  try {
    return JSON.parse(localStorage.getItem(getStorageKey(panel, cell)) ?? "[]");
  } catch {
    return [];
  }
}

/** @param {NotebookPanel} panel @param {CellModel} cell @param {StashEntry[]} entries */
function writeStash(panel, cell, entries) {
  try {
    if (entries.length) localStorage.setItem(getStorageKey(panel, cell), JSON.stringify(entries));
    else localStorage.removeItem(getStorageKey(panel, cell));
  } catch (error) {
    console.warn("gpumem-magic: localStorage is unavailable, so only the kernel carries notes over a rerun.", error);
  }
}
