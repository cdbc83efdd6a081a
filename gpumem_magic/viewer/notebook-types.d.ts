// The parts of JupyterLab's notebook model that notes use.

/** The value of our MIME type. The confirmation of a note from Python has `notes`, and a report has `view_version`. */
interface OutputStub {
  id: string;
  view_version?: number;
  is_loaded?: boolean;
  notes?: string;
}

type OutputData = Record<string, unknown>;

interface CellModel {
  id: string;
  outputs?: { length: number; get(index: number): { data: OutputData } };
}

interface NotesComm {
  commsOverSubshells: string;
  onMsg(message: { content: { data: { notes?: string } } }): void;
  open(data: object): void;
  close(): void;
}

interface NotebookPanel {
  node: HTMLElement;
  content?: { rendermime?: { resolver: object | null } };
  context?: { path: string; contentsModel?: { writable: boolean } };
  model?: { cells?: Iterable<CellModel> };
  sessionContext?: {
    kernelChanged: { connect(slot: () => void): void };
    session?: { kernel?: { status: string; createComm(target: string): NotesComm } };
  };
}
