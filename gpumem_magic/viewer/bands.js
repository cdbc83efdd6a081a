// Groups allocations into the bands of the stacked chart, and samples them for each pixel column.
import { findRow, UNKNOWN } from "./columns.js";
import { findLiveRows, isSampledEvent } from "./positions.js";
import { memoize } from "./store.js";

const MAX_BAND_COUNT = 64;
const MAX_BRIDGED_COLUMNS = 6;
const MERGED_BAND_COLOR = "#6b7480";

/** Memoized values that several components share. */
export class DerivedState {
  /** @param {Store} store */
  constructor(store) {
    this.store = store;
    this.getBands = memoize(
      () => [store.device, store.grouping, store.isExpanded],
      () => computeBands(store),
    );
    /** The allocations at the cursor. An interval has none. */
    this.getLiveAllocations = memoize(
      () => [store.device, store.cursor],
      () =>
        isSampledEvent(store.device, store.cursor)
          ? findLiveRows(store.device.allocations.born, store.device.allocations.freed, store.cursor)
          : [],
    );
    /** For each band, whether it is dimmed because another band is selected. */
    this.getDimmedBands = memoize(
      () => [this.getBands(), store.selection],
      () => {
        const matches = this.getBands().list.map((band) => isSelected(store, band));
        return matches.map((isMatch) => !isMatch && matches.includes(true));
      },
    );
  }
}

/** @param {Store} store @param {Band} band */
function isSelected(store, { key, node }) {
  const { selection } = store;
  if (!selection || node === undefined) return Boolean(selection) && key === selection;
  return (
    key === selection || key.startsWith(`${selection}.`) || (!store.isExpanded[node] && selection.startsWith(`${key}.`))
  );
}

/** @param {Store} store @returns {Bands} */
function computeBands(store) {
  const { view, device } = store;
  const { layer, category, stack } = device.allocations;
  if (store.grouping === "category") {
    const categories = view.categories.map((entry) => ({ ...entry, key: entry.label }));
    return selectLargestGroups(device, categories, Int32Array.from(category));
  }
  if (store.grouping === "line") {
    const lines = view.line_labels.map((label, line) => ({ label, key: label, colour: device.line_colours[line] }));
    const lineByAllocation = Int32Array.from(stack, (index) => view.stacks[index][0] ?? view.lines.length);
    return selectLargestGroups(device, lines, lineByAllocation);
  }
  const { tree, isExpanded } = store;
  /** @type {number[]} */
  const visibleNodes = [];
  for (const [node, parent] of tree.parent.entries()) {
    visibleNodes.push(
      parent < 0 || (isExpanded[parent] && visibleNodes[parent] === parent) ? node : visibleNodes[parent],
    );
  }
  const nodes = tree.name.map((key, node) => {
    const suffix = isExpanded[node] ? " (own)" : tree.repeats[node] > 1 ? ` ×${tree.repeats[node]}` : "";
    return { key, node, label: key + suffix, colour: tree.colour[node] };
  });
  const nodeByAllocation = Int32Array.from(layer, (index) => visibleNodes[tree.node_of_layer[index]]);
  return selectLargestGroups(device, nodes, nodeByAllocation);
}

/** Drops the groups that never allocate, and merges the smallest (by size × lifetime) beyond MAX_BAND_COUNT.
 * @param {Device} device @param {Band[]} groups @param {Int32Array} groupByAllocation */
function selectLargestGroups(device, groups, groupByAllocation) {
  const { born, freed, size_bytes } = device.allocations;
  const weights = new Float64Array(groups.length);
  for (let row = 0; row < groupByAllocation.length; row++)
    weights[groupByAllocation[row]] += size_bytes[row] * (1 + freed[row] - born[row]);
  const usedGroups = [...groups.keys()].filter((group) => weights[group]);
  const selectedGroups = usedGroups
    .sort((a, b) => weights[b] - weights[a])
    .slice(0, MAX_BAND_COUNT)
    .sort((a, b) => Number(groups[a].node === 0) - Number(groups[b].node === 0) || a - b);
  const list = selectedGroups.map((group) => groups[group]);
  const bandByGroup = new Int32Array(groups.length).fill(Math.min(list.length, usedGroups.length - 1));
  for (const [band, group] of selectedGroups.entries()) bandByGroup[group] = band;
  if (usedGroups.length > list.length)
    list.push({ key: "more", label: `${usedGroups.length - list.length} more`, colour: MERGED_BAND_COLOR });
  return { list, bandByAllocation: groupByAllocation.map((group) => bandByGroup[group]) };
}

/** For each pixel column, the row with the highest of `values`, so that no peak falls between two columns.
 * @param {Device} device @param {[number, number]} range @param {number} columnCount */
export function sampleRows(device, [start, end], columnCount, values = device.moments.top_bytes) {
  const { position } = device.moments;
  const rows = new Int32Array(columnCount);
  let row = Math.max(0, findRow(position, start));
  for (let column = 0; column < columnCount; column++) {
    const columnEnd = start + ((end - start) * (column + 1)) / columnCount;
    let maxRow = row;
    for (let isFirst = column > 0 || position[row] < start; position[row + 1] < columnEnd; isFirst = false) {
      row++;
      const winsTie = values[row] === values[maxRow] && !isSampledEvent(device, maxRow) && isSampledEvent(device, row);
      if (isFirst || winsTie || values[row] > values[maxRow]) maxRow = row;
    }
    rows[column] = maxRow;
  }
  return rows;
}

/** Downsampling keeps the peak of each bucket of events. Where buckets are a few pixels wide, that event replaces
 * the adjacent intervals, as it would within one pixel. Modifies `rows` in place.
 * @param {Device} device @param {Int32Array} rows one per pixel column */
export function bridgeNarrowIntervals(device, rows) {
  const { peak_bytes } = device.moments;
  for (let left = 0, right = 1; right < rows.length; right++) {
    if (!isSampledEvent(device, rows[right])) continue;
    const gapRows = rows.subarray(left + 1, right);
    const higherRow = peak_bytes[rows[left]] >= peak_bytes[rows[right]] ? rows[left] : rows[right];
    const isCovered = (/** @type {number} */ row) =>
      peak_bytes[row] !== UNKNOWN && peak_bytes[row] <= peak_bytes[higherRow];
    if (gapRows.length <= MAX_BRIDGED_COLUMNS && isSampledEvent(device, higherRow) && gapRows.every(isCovered))
      gapRows.fill(higherRow);
    left = right;
  }
  return rows;
}

/** For each band, the height of its top edge in each column.
 * @param {Device} device @param {Bands} bands @param {Int32Array} rows */
export function computeStackedTops(device, bands, rows) {
  const { born, freed, size_bytes } = device.allocations;
  const firstColumnByRow = new Int32Array(device.moments.position.length + 1);
  for (let row = 0, column = 0; row < firstColumnByRow.length; row++) {
    while (rows[column] < row) column++;
    firstColumnByRow[row] = column;
  }
  const tops = bands.list.map(() => new Float64Array(rows.length + 1));
  for (let row = 0; row < born.length; row++) {
    const deltas = tops[bands.bandByAllocation[row]];
    deltas[firstColumnByRow[born[row]]] += size_bytes[row];
    deltas[firstColumnByRow[freed[row]]] -= size_bytes[row];
  }
  for (const [band, top] of tops.entries()) {
    for (let column = 0, sum = 0; column < rows.length; column++) {
      sum += top[column];
      top[column] = isSampledEvent(device, rows[column]) ? sum + (band ? tops[band - 1][column] : 0) : 0;
    }
  }
  return tops;
}
