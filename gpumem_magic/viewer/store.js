// The UI state, and the watchers that redraw when it changes.
import { findRow } from "./columns.js";
import { findEventPosition, findStep, getRowCenter } from "./positions.js";

const MIN_RANGE_LENGTH = 30;

export class Store {
  /** @type {{getInputs: () => unknown[], draw: () => void, previous: unknown[] | null}[]} */
  #watchers = [];
  #isScheduled = false;
  /** A step with no events has no row of its own, so the cursor alone cannot select it.
   * @type {{device: Device, cursor: number, step: number} | null} */
  #selectedStep = null;

  /** @param {View} view */
  constructor(view) {
    this.view = view;
    this.device = view.devices[view.first_device];
    /** A row index of `device.moments`. */
    this.cursor = 0;
    /** The visible positions, as a half-open range. */
    this.range = this.device.first_range;
    this.grouping = "layer";
    this.isFolded = true;
    /** For each of the device's trees, which nodes are expanded. @type {boolean[][]} */
    this.expandedByTree = [];
    this.selection = "";
    this.tab = "Layers";
    /** Index of the expanded finding, or -1. Initially the first error or warning. */
    this.expandedFinding = view.findings.findIndex(({ severity }) => severity !== "info");
    /** Index of the finding whose evidence the charts last showed, or -1. */
    this.focusedFinding = -1;
    /** A deleted note remains, with empty text. @type {Note[]} */
    this.notes = [];
    /** The note in the editor. @type {Note | null} */
    this.draft = null;
    /** @type {NoteStorage | null} */
    this.noteStorage = null;
    /** Incremented on each change of size or theme. */
    this.layoutVersion = 0;
    this.selectDevice(this.device);
  }

  get tree() {
    return this.device.trees[this.isFolded ? 0 : 1];
  }

  get isExpanded() {
    return this.expandedByTree[this.isFolded ? 0 : 1];
  }

  get cursorEvent() {
    return this.device.moments.event[this.cursor];
  }

  get cursorPosition() {
    return this.device.moments.position[this.cursor];
  }

  /** The index of the step at the cursor, or -1. */
  get cursorStep() {
    const selected = this.#selectedStep;
    const isCurrent = selected?.device === this.device && selected.cursor === this.cursor;
    return isCurrent ? selected.step : findStep(this.device, this.cursorPosition);
  }

  get isCursorVisible() {
    const center = getRowCenter(this.device, this.cursorPosition);
    return this.range[0] <= center && center < this.range[1];
  }

  /** @returns {[number, number]} */
  get fullRange() {
    return [0, this.device.end];
  }

  /** Calls `draw` on the next frame whenever an element of `getInputs()` has changed.
   * @param {() => unknown[]} getInputs @param {() => void} draw */
  watch(getInputs, draw) {
    this.#watchers.push({ getInputs, draw, previous: null });
  }

  /** @param {Partial<Store>} changes */
  update(changes) {
    Object.assign(this, changes);
    if (this.#isScheduled) return;
    this.#isScheduled = true;
    requestAnimationFrame(() => this.runWatchers());
  }

  runWatchers() {
    this.#isScheduled = false;
    for (const watcher of this.#watchers) {
      const inputs = watcher.getInputs();
      if (watcher.previous?.every((value, index) => value === inputs[index])) continue;
      watcher.previous = inputs;
      watcher.draw();
    }
  }

  /** @param {Device} device */
  selectDevice(device) {
    const cursor = findRow(device.moments.position, device.focus_position);
    this.update({
      device,
      cursor,
      range: device.first_range,
      expandedByTree: device.trees.map((tree) => tree.is_open),
    });
  }

  /** Moves the cursor, and pans the range if the cursor would not be visible. @param {number} position */
  moveCursor(position) {
    this.update({ cursor: Math.max(0, findRow(this.device.moments.position, position)) });
    const length = this.range[1] - this.range[0];
    if (!this.isCursorVisible) this.setRange(getRowCenter(this.device, this.cursorPosition) - length / 2, length);
  }

  /** Moves the cursor to the step's peak, or to its end if that is unknown.
   * @param {number} index clamped to the steps */
  selectStep(index) {
    const { peak_event } = this.device.steps;
    if (!peak_event.length) return;
    const step = Math.max(0, Math.min(peak_event.length - 1, index));
    this.moveCursor(findEventPosition(this.device, peak_event[step]));
    this.#selectedStep = { device: this.device, cursor: this.cursor, step };
  }

  /** Shows the step at the cursor, with a margin of half a step on each side. */
  zoomToStep() {
    if (this.cursorStep < 0) return;
    const [start, end] = [this.device.steps.start[this.cursorStep], this.device.steps.end[this.cursorStep]];
    const length = Math.max(MIN_RANGE_LENGTH, 2 * (end - start));
    this.setRange((start + end - length) / 2, length);
  }

  /** @param {number} requestedStart @param {number} length */
  setRange(requestedStart, length) {
    const { end } = this.device;
    const clampedLength = Math.min(end, Math.max(MIN_RANGE_LENGTH, length));
    const start = Math.max(0, Math.min(end - clampedLength, requestedStart));
    this.update({ range: [start, start + clampedLength] });
  }

  /** @param {number} factor above 1 zooms in @param {number} [anchorPosition] */
  zoom(factor, anchorPosition) {
    const [start, end] = this.range;
    const anchor =
      anchorPosition ?? (this.isCursorVisible ? getRowCenter(this.device, this.cursorPosition) : (start + end) / 2);
    const clampedLength = Math.max(MIN_RANGE_LENGTH, (end - start) / factor);
    this.setRange(anchor - ((anchor - start) / (end - start)) * clampedLength, clampedLength);
  }

  /** @param {number} node @param {boolean} isExpanded */
  setExpanded(node, isExpanded) {
    const changed = this.isExpanded.map((wasExpanded, index) => (index === node ? isExpanded : wasExpanded));
    this.update({ expandedByTree: this.expandedByTree.map((flags) => (flags === this.isExpanded ? changed : flags)) });
  }

  /** Selects a layer by name, and expands its ancestors. @param {string} name */
  revealLayer(name) {
    this.update({ selection: name });
    const isInFoldedTree = [this.isFolded, !this.isFolded].find((folded) =>
      this.device.trees[folded ? 0 : 1].name.includes(name),
    );
    if (isInFoldedTree === undefined) return;
    this.update({ isFolded: isInFoldedTree, grouping: "layer" });
    const parents = this.tree.parent;
    for (let node = parents[this.tree.name.indexOf(name)]; node >= 0; node = parents[node])
      this.setExpanded(node, true);
  }

  /** @param {string} key */
  toggleSelection(key) {
    this.update({ selection: this.selection === key ? "" : key });
  }
}

/**
 * Caches the result of `compute` until an element of `getInputs()` changes.
 * @template T @param {() => unknown[]} getInputs @param {() => T} compute @returns {() => T}
 */
export function memoize(getInputs, compute) {
  /** @type {{inputs: unknown[], value: T} | undefined} */
  let previous;
  return () => {
    const currentInputs = getInputs();
    if (!previous?.inputs.every((value, index) => value === currentInputs[index]))
      previous = { inputs: currentInputs, value: compute() };
    return previous.value;
  };
}
