// JupyterLab's entry point: a minimal module-federation container that imports the viewer's ES modules.
(() => {
  const MIME_TYPE = "application/vnd.gpumem+json";
  const baseUrl = new URL(".", /** @type {HTMLScriptElement} */ (document.currentScript).src);
  /** @type {any} */
  let sharedScope;
  /** @type {any} */
  let app;
  /** @type {Promise<[typeof import("./lab.js"), string]> | undefined} */
  let viewerPromise;

  // The viewer is fetched when the first report shows.
  const loadViewer = () => {
    const fetchStyle = () => fetch(new URL("style.css", baseUrl)).then((response) => response.text());
    viewerPromise ??= Promise.all([import(new URL("lab.js", baseUrl).href), fetchStyle()]);
    return viewerPromise;
  };

  const importShared = async (/** @type {string} */ name) => (await Object.values(sharedScope[name])[0].get())();
  /** @returns {NotebookPanel[]} */
  const getPanels = () => [...app.shell.widgets("main")];

  async function createMimeExtension() {
    const { Widget } = await importShared("@lumino/widgets");
    /** @param {RendererOptions} options */
    const createRenderer = (options) => {
      const widget = new Widget();
      const renderer = loadViewer().then(
        ([{ OutputRenderer }, style]) => new OutputRenderer(widget.node, options, getPanels, style),
      );
      widget.renderModel = async (/** @type {OutputModel} */ model) => (await renderer).render(model);
      widget.disposed.connect(async () => (await renderer).dispose());
      return widget;
    };
    // Safe, since the viewer treats all of an output as data.
    const rendererFactory = { safe: true, mimeTypes: [MIME_TYPE], createRenderer };
    return { id: "gpumem-magic:renderer", rendererFactory, rank: 0, dataType: "json" };
  }

  /** @param {unknown} _sender @param {{notebook: object, cell: {model: CellModel}}} execution */
  function stashBeforeRun(_sender, { notebook, cell: { model } }) {
    // JupyterLab clears the outputs as soon as this returns.
    const outputs = Array.from({ length: model.outputs?.length ?? 0 }, (_, i) => model.outputs?.get(i).data ?? {});
    const panel = getPanels().find(({ content }) => content === notebook);
    if (panel && outputs.some((data) => MIME_TYPE in data))
      loadViewer().then(([{ stashNotes }]) => stashNotes(panel, model, outputs));
  }

  /** @param {unknown} application */
  const activate = async (application) => {
    app = application;
    (await importShared("@jupyterlab/notebook")).NotebookActions.executionScheduled.connect(stashBeforeRun);
  };
  const containers = /** @type {any} */ (window)._JUPYTERLAB ?? {};
  containers["gpumem-magic"] = {
    init: (/** @type {unknown} */ scope) => {
      sharedScope = scope;
    },
    get: async (/** @type {string} */ name) => {
      const plugin =
        name === "./extension" ? { id: "gpumem-magic:app", autoStart: true, activate } : await createMimeExtension();
      return () => ({ __esModule: true, default: plugin });
    },
  };
  Object.assign(window, { _JUPYTERLAB: containers });
})();
