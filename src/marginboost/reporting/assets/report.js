// Draws the page's charts and updates them with the slider. All statistics are precomputed.

const data = JSON.parse(document.getElementById("data").textContent);
const [slider, numberInput, hold] = ["round", "round-number", "hold"].map((id) =>
  document.getElementById(id));

function decodeArray(text, Type = Float32Array) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return new Type(bytes.buffer);
}

const [starts, widths, heightUnits] = [data.start, data.width, data.heightUnit].map((text) =>
  decodeArray(text));
const samples = data.samples.map((sample, index) => ({
  ...sample,
  heights: decodeArray(sample.heights, Uint16Array),
  tableColumns: sample.tableColumns.map((column) => column.split("|")),
  series: Object.fromEntries(
    Object.entries(sample.series).map(([name, text]) => [name, decodeArray(text)])),
  figure: document.querySelectorAll(".sample")[index],
}));

/** Return a line for each sample that has the series `name`. */
function selectLines(name) {
  return samples
    .filter(({ series }) => name in series)
    .map((sample) => ({ ...sample, values: sample.series[name] }));
}

// For each kind of chart, its lines and its vertical axis.
const CHARTS = {
  fraction(key) {
    const lines = samples.map(({ label, colour, lineWidth, series }) => {
      const [values, low, high] = ["fraction", "low", "high"].map((name) => series[name + key]);
      return { label, colour, lineWidth, values, low, high };
    });
    const top = computeExtent(lines.map((line) => line.high), 0)[1];
    return { lines, yAxis: { range: [-0.01 * top, 1.06 * top], ticks: computeLinearTicks, format: formatPercent } };
  },
  bound(key) {
    const { colour, series } = samples[key];
    const lines = [
      { label: "exponential loss", colour, values: series.logExpLoss.map((log) => log / Math.LN10) },
      { label: "error", colour: "currentColor", values: series.fraction0.map(Math.log10) },
    ];
    const range = padRange(computeExtent(lines.map((line) => line.values), 0), 0.04);
    const format = (power, digits) => (power === -Infinity ? "0" : formatPowerOfTen(power, digits));
    return { lines, reference: 0, yAxis: { range, ticks: computeLogTicks, format } };
  },
  metric(key) {
    const lines = selectLines(key);
    const range = padRange(computeExtent(lines.map((line) => line.values), lines[0].values[0]), 0.04);
    return { lines, yAxis: { range, ticks: computeLinearTicks, format: key === "cost" ? formatPercent : formatNumber } };
  },
  mean(key) {
    const lines = selectLines(key);
    const range = padRange(computeExtent(lines.map((line) => line.values), 0), 0.03);
    return { lines, yAxis: { range, ticks: computeLinearTicks, format: formatNumber } };
  },
};

function drawCurves() {
  for (const container of document.querySelectorAll("[data-chart]")) {
    const { rounds, logRounds, marked, deployed } = data;
    const description = `${container.previousElementSibling.textContent}, by round`;
    const chart = CHARTS[container.dataset.chart](container.dataset.series);
    drawLineChart(container, { ...chart, rounds, logRounds, marked, deployed, description });
  }
}

/** Return the range of the margins, 0, and each threshold that does not widen it too much. */
function computeMarginRange(edges, heights) {
  const isUsed = (_, bar) => heights.some((values) => values[bar] > 0);
  const [low, high] = computeExtent([edges.slice(0, -1).filter(isUsed), edges.slice(1).filter(isUsed)], 0);
  const near = data.thresholds.filter((threshold) => Math.max(threshold - low, high - threshold) <= 2 * (high - low));
  return padRange([Math.min(low, ...near), Math.max(high, ...near)], 0.03);
}

function getOpacity(rightEdge) {
  const maxThreshold = data.thresholds.at(-1) ?? 0;
  return data.opacities[rightEdge <= 0 ? 0 : rightEdge <= maxThreshold ? 1 : 2];
}

const MIN_FILL = 0.3; // Of a fixed vertical axis, by the tallest bar.
let view = null;

function drawRound() {
  const round = slider.valueAsNumber;
  const [start, width, unit] = [starts, widths, heightUnits].map((values) => values[round - 1]);
  const binEdges = Array.from({ length: data.bins + 1 }, (_, k) => start + k * width);
  const edges = [...binEdges, ...data.cuts].sort((a, b) => a - b);
  const bars = edges.length - 1;
  // Fixed axes also keep their bin width, so that areas stay comparable as the bins change.
  const isFixed = hold.checked && view;
  const stretch = isFixed ? view.width / width : 1;
  const heights = samples.map((sample) =>
    Array.from(sample.heights.subarray((round - 1) * bars, round * bars), (h) => h * unit * stretch));
  const range = computeMarginRange(edges, heights);
  const maxHeight = 1.04 * computeExtent(heights, 0)[1];
  if (!isFixed) view = { width, x: range, y: [0, maxHeight] };
  // Fixed axes change only to show every bar whole, and the tallest at a legible height.
  if (maxHeight > view.y[1] || maxHeight < MIN_FILL * view.y[1]) view.y = [0, maxHeight];
  view.x = [Math.min(view.x[0], range[0]), Math.max(view.x[1], range[1])];

  document.getElementById("shown-round").textContent = round;
  samples.forEach(({ figure, tableColumns, colour, label }, index) => {
    figure.querySelectorAll("tbody td").forEach((cell, column) => {
      cell.textContent = tableColumns[column][round - 1] ?? tableColumns[column].at(-1);
    });
    const title = `${data.scale} margin; share per bin of ${formatNumber(view.width, 3)}`;
    drawHistogram(figure.querySelector(".chart"), {
      edges,
      heights: heights[index],
      colour,
      getOpacity,
      thresholds: data.thresholds,
      xAxis: { range: view.x, ticks: computeLinearTicks, format: formatNumber, title },
      yAxis: { range: view.y, ticks: computeLinearTicks, format: formatPercent },
      description: `Histogram of the margins of ${label} after round ${round}`,
    });
  });
}

function drawAll() {
  drawRound();
  drawCurves();
}

slider.addEventListener("input", () => {
  numberInput.value = slider.value;
  drawRound();
});
numberInput.addEventListener("input", () => {
  if (!(numberInput.valueAsNumber >= 1)) return;
  slider.value = numberInput.value; // The slider stops at the last round.
  drawRound();
});
numberInput.addEventListener("change", () => (numberInput.value = slider.value));
hold.addEventListener("change", drawRound);
addEventListener("resize", drawAll);
document.addEventListener("toggle", drawCurves, true);
matchMedia("print").addEventListener("change", drawAll);
drawAll();
