// JupyterLab's renderer. It draws reports in untrusted notebooks too, and writes notes into the saved output.
import { createElement } from "./dom.js";
import { NoteSynchronizer } from "./lab-notes.js";
import { getStub, parseReport, updateConfirmation, updateReport } from "./lab-outputs.js";
import { takeStashedNotes } from "./lab-rerun.js";
import { parseNotes } from "./notes.js";
import { mountViewer } from "./viewer.js";

export { stashNotes } from "./lab-rerun.js";

const VIEW_VERSIONS = [1, 2];

/** The notes of each notebook's recordings, by id. The key is the notebook's URL resolver.
 * @type {WeakMap<object, Map<string, NoteSynchronizer>>} */
const notebooks = new WeakMap();

/** One output: a report, or the confirmation of a note from Python. */
export class OutputRenderer {
  /** @type {{encodedView: string, store: Store} | undefined} */
  #current;
  /** @type {OutputModel | undefined} */
  #model;
  /** @type {NoteSynchronizer | undefined} */
  #synchronizer;
  #isDisposed = false;

  /** @param {HTMLElement} node @param {RendererOptions} options @param {() => NotebookPanel[]} getPanels @param {string} style */
  constructor(node, options, getPanels, style) {
    this.node = node;
    this.options = options;
    this.getPanels = getPanels;
    this.style = style;
  }

  /** @param {OutputModel} model */
  async render(model) {
    this.#model = model;
    try {
      await this.#renderOutput(model.data, /** @type {OutputStub} */ (getStub(model.data)));
    } catch {
      this.#current = undefined;
      const html = this.options.sanitizer.sanitize(String(model.data["text/html"] ?? ""));
      this.node.replaceChildren(createElement("div.jp-RenderedHTMLCommon"));
      /** @type {Element} */ (this.node.firstChild).innerHTML = html;
    }
  }

  dispose() {
    this.#isDisposed = true;
    this.#synchronizer?.listeners.delete(this.#writeNotes);
  }

  /** @param {OutputData} data @param {OutputStub} stub */
  async #renderOutput(data, stub) {
    const { resolver } = this.options;
    const panel = this.getPanels().find(({ content }) => resolver && content?.rendermime?.resolver === resolver);
    const recordings = notebooks.get(resolver ?? this) ?? new Map();
    this.#synchronizer?.listeners.delete(this.#writeNotes);
    /** @type {NoteSynchronizer} */
    const synchronizer = recordings.get(stub.id) ?? new NoteSynchronizer(stub.id, panel);
    this.#synchronizer = synchronizer;
    notebooks.set(resolver ?? this, recordings.set(stub.id, synchronizer));
    if (stub.notes) {
      this.node.replaceChildren(
        createElement("div.jp-RenderedText", {}, createElement("pre", {}, String(data["text/plain"]))),
      );
      if (!this.#isDisposed) synchronizer.listeners.add(this.#writeNotes);
      return synchronizer.addNotes(parseNotes(stub.notes));
    }
    if (!VIEW_VERSIONS.includes(stub.view_version ?? 0))
      throw new Error(`Unsupported view_version ${stub.view_version}.`);
    const { gpumem: encodedView = "", gpumemNotes } = parseReport(data).host.dataset;
    const savedNotes = parseNotes(gpumemNotes);
    const isNewReport = encodedView !== this.#current?.encodedView;
    if (isNewReport) {
      const host = createElement("div");
      const save = (/** @type {Note[]} */ notes) => synchronizer.addNotes(notes);
      const noteStorage = { canSave: () => this.#isSavedWithNotebook(), warning: "", save };
      const { draft = null } = this.#current?.store ?? {};
      this.#current = { encodedView, store: await mountViewer(host, encodedView, this.style, { noteStorage, draft }) };
      this.node.replaceChildren(host);
    }
    if (this.#isDisposed) return;
    synchronizer.listeners.add(this.#writeNotes);
    synchronizer.addNotes([...savedNotes, ...(isNewReport && panel ? takeStashedNotes(panel, stub) : [])], isNewReport);
  }

  /** Writes the notes to the viewer, and to the saved output for front ends without this renderer. */
  #writeNotes = () => {
    if (!this.#model || !this.#synchronizer?.hasReport) return;
    const { notes } = this.#synchronizer;
    this.#current?.store.update({ notes });
    const data = (getStub(this.#model.data)?.notes ? updateConfirmation : updateReport)(this.#model.data, notes);
    if (data) this.#model.setData({ data });
  };

  #isSavedWithNotebook() {
    if (!this.node.closest(".jp-Cell-outputArea") || this.node.closest(".jupyter-widgets")) return false;
    return this.getPanels().some(({ node, context }) => node.contains(this.node) && context?.contentsModel?.writable);
  }
}
