// Synchronizes one recording's notes between its outputs in a notebook and the kernel.
import { mergeNotes, parseNotes } from "./notes.js";

export class NoteSynchronizer {
  /** @type {Note[]} */
  notes = [];
  /** Each output's update function. @type {Set<() => void>} */
  listeners = new Set();
  /** Confirmations alone do not list all notes, so they cannot be numbered until a report is rendered. */
  hasReport = false;
  #id;
  #panel;
  /** The notes that the kernel is known to have, as JSON. */
  #sentJson = "";

  /** @param {string} id @param {NotebookPanel | undefined} panel */
  constructor(id, panel) {
    this.#id = id;
    this.#panel = panel;
    // After a reload, the kernel connects later than the outputs render.
    panel?.sessionContext?.kernelChanged.connect(() => this.listeners.size && this.#synchronize());
  }

  /** @param {Note[]} notes @param {boolean} [isNewReport] its recording may be a new object in the kernel */
  addNotes(notes, isNewReport = false) {
    this.hasReport ||= isNewReport;
    this.#setNotes(mergeNotes(this.notes, notes));
    if (isNewReport || JSON.stringify(this.notes) !== this.#sentJson) this.#synchronize();
  }

  /** @param {Note[]} notes */
  #setNotes(notes) {
    this.notes = notes;
    for (const listener of this.listeners) listener();
  }

  /** Python registers the comm target. The message is queued while the kernel is busy, and the notebook has
   * the notes whether or not it arrives. */
  #synchronize() {
    const kernel = this.#panel?.sessionContext?.session?.kernel;
    if (!this.hasReport || !kernel || kernel.status === "dead") return;
    const comm = kernel.createComm("gpumem_notes");
    comm.commsOverSubshells = "disabled"; // otherwise the next cell could run before this message is handled
    comm.onMsg = ({ content }) => {
      const notes = mergeNotes(this.notes, parseNotes(content.data.notes));
      this.#sentJson = JSON.stringify(notes);
      this.#setNotes(notes);
      comm.close();
    };
    this.#sentJson = JSON.stringify(this.notes);
    comm.open({ id: this.#id, notes: this.#sentJson });
  }
}
