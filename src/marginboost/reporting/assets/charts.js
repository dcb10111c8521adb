// Line charts and histograms in SVG. Text is only ever set as text, never parsed as markup.

const PAD = { top: 20, right: 14, bottom: 38, left: 52 };
const HEIGHT = 220;
const PRINT_ZOOM = 150 / HEIGHT; // As in report.css.
const MIN_WIDTH = 240;
const SNAP_DISTANCE = 2; // Pixels. On a log axis, a late round is narrower than one.
let clipCount = 0;
let hoveredChart = null;

// The keys move the chart under the pointer, unless another control has the focus.
addEventListener("keydown", (event) => {
  if (!event.defaultPrevented && !event.target.matches("input")) hoveredChart?.onkeydown(event);
});

function appendSvg(parent, tag, attributes = {}, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function formatNumber(value, digits = 6) {
  const rounded = Number(value.toPrecision(digits));
  const isExtreme = rounded && (Math.abs(rounded) >= 1e5 || Math.abs(rounded) < 1e-4);
  const text = isExtreme ? rounded.toExponential() : String(rounded);
  return text.replace("+", "").replace("-", "−");
}

const formatPercent = (fraction, digits) => `${formatNumber(100 * fraction, digits)}%`;

/** Format 10 ** power, even if it is outside the range of a float. */
function formatPowerOfTen(power, digits = 3) {
  if (Math.abs(power) < 300) return formatNumber(10 ** power, digits);
  const exponent = Math.floor(power);
  return `${formatNumber(10 ** (power - exponent), digits)}e${exponent}`.replace("-", "−");
}

function computeLinearTicks([low, high], count, minStep = 0) {
  const targetStep = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(targetStep));
  const step = Math.max(minStep, power * [1, 2, 5, 10].find((mantissa) => mantissa * power >= targetStep));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, k) => (first + k) * step);
}

/** Return ticks, as base-10 logarithms, for a logarithmic axis. */
function computeLogTicks([low, high], count) {
  if (high - low < 0.7) return computeLinearTicks([10 ** low, 10 ** high], count).map(Math.log10);
  if (high - low > count / 2) return computeLinearTicks([low, high], count, 1);
  const mantissas = high - low > count / 3 ? [1, 3] : [1, 2, 5];
  return computeLinearTicks([Math.floor(low), high], count, 1)
    .flatMap((power) => mantissas.map((mantissa) => power + Math.log10(mantissa)))
    .filter((tick) => low <= tick && tick <= high);
}

function computeExtent(arrays, initial) {
  let [low, high] = [initial, initial];
  for (const values of arrays) {
    for (const value of values) {
      if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  return [low, high];
}

function padRange([low, high], fraction) {
  const padding = fraction * (high - low) || 1;
  return [low - padding, high + padding];
}

/** Replace the content of `container` with axes, each with a range, ticks(), a format and a title. */
function drawAxes(container, xAxis, yAxis, description) {
  const zoom = matchMedia("print").matches ? PRINT_ZOOM : 1;
  const [width, height] = [Math.max(container.clientWidth / zoom, MIN_WIDTH), HEIGHT];
  const yTicks = yAxis.ticks(yAxis.range, 6);
  const left = Math.max(PAD.left, ...yTicks.map((tick) => 10 + 7.5 * yAxis.format(tick).length));
  const [right, top, bottom] = [width - PAD.right, PAD.top, height - PAD.bottom];
  const scale = ([low, high], from, to) => (value) =>
    from + ((value - low) / (high - low)) * (to - from);
  const [x, y] = [scale(xAxis.range, left, right), scale(yAxis.range, bottom, top)];

  container.replaceChildren();
  const svg = appendSvg(container, "svg", { viewBox: `0 0 ${width} ${height}`, role: "img" });
  svg.setAttribute("aria-label", description);
  for (const tick of yTicks) {
    appendSvg(svg, "line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) });
    appendSvg(svg, "text", { x: left - 7, y: y(tick) + 4, "text-anchor": "end" }, yAxis.format(tick));
  }
  for (const tick of xAxis.ticks(xAxis.range, (right - left) / 48)) {
    appendSvg(svg, "line", { class: "pointer", x1: x(tick), x2: x(tick), y1: bottom, y2: bottom + 4 });
    appendSvg(svg, "text", { x: x(tick), y: bottom + 17, "text-anchor": "middle" }, xAxis.format(tick));
  }
  appendSvg(svg, "line", { class: "pointer", x1: left, x2: right, y1: bottom, y2: bottom });
  const middle = { x: (left + right) / 2, y: height - 5, "text-anchor": "middle" };
  const title = appendSvg(svg, "text", middle, xAxis.title);

  const id = `clip-${clipCount++}`;
  const area = { x: left, y: top, width: right - left, height: bottom - top };
  appendSvg(appendSvg(svg, "clipPath", { id }), "rect", area);
  const plot = appendSvg(svg, "g", { "clip-path": `url(#${id})` });
  return { svg, plot, title, x, y, left, right, top, bottom, width };
}

/** Draw lines by round. Each has values, a colour, a label, and optionally a low-high band. */
function drawLineChart(container, { lines, rounds, logRounds, marked, deployed, yAxis, reference, description }) {
  const toAxis = logRounds ? Math.log10 : (round) => round;
  const xAxis = {
    range: rounds > 12 ? [toAxis(1), toAxis(rounds)] : [0.7, rounds + 0.3],
    ticks: logRounds ? computeLogTicks : (range, count) => computeLinearTicks(range, count, 1),
    format: (tick) => Math.round(logRounds ? 10 ** tick : tick).toLocaleString("en"),
    title: logRounds ? "round (log scale)" : "round",
  };
  const view = drawAxes(container, xAxis, yAxis, description);
  const { plot, y, left, right, top, bottom } = view;
  const x = (index) => view.x(toAxis(index + 1));
  const toPoints = (values) =>
    Array.from(values, (value, index) =>
      Number.isFinite(value) ? `${x(index).toFixed(1)},${y(value).toFixed(1)}` : null);

  if (reference !== undefined) {
    const referenceY = y(reference);
    appendSvg(plot, "line", { class: "mark threshold", x1: left, x2: right, y1: referenceY, y2: referenceY });
  }
  if (deployed < rounds) {
    const deployedX = x(deployed - 1);
    appendSvg(plot, "line", { class: "mark threshold", x1: deployedX, x2: deployedX, y1: top, y2: bottom });
  }
  for (const { low, high, colour } of lines.filter((line) => line.low)) {
    const outline = [...toPoints(low), ...toPoints(high).reverse()].join(" ");
    const stroke = low.length === 1 ? { stroke: colour, "stroke-width": 14 } : {};
    appendSvg(plot, "polyline", { points: outline, fill: colour, opacity: 0.18, ...stroke });
  }
  const legend = container.appendChild(document.createElement("div"));
  legend.className = "legend";
  legend.setAttribute("aria-live", "polite");
  const readouts = lines.map(({ values, colour, label, lineWidth = 1.6 }, nth) => {
    const style = { class: `line nth-${nth % 4}`, stroke: colour, "stroke-width": lineWidth };
    const path = toPoints(values).map((point, index, all) =>
      point ? `${all[index - 1] ? "L" : "M"}${point}` : "");
    appendSvg(plot, "path", { d: path.join(""), ...style });
    values.forEach((value, index) => {
      const isIsolated = !Number.isFinite(values[index - 1]) && !Number.isFinite(values[index + 1]);
      if (Number.isFinite(value) && (rounds <= 12 || isIsolated)) {
        appendSvg(view.svg, "circle", { cx: x(index), cy: y(value), r: rounds <= 12 ? 3 : 1, fill: colour });
      }
    });
    const entry = legend.appendChild(document.createElement("span"));
    appendSvg(appendSvg(entry, "svg", { viewBox: "0 0 22 6" }), "path", { d: "M0,3H22", ...style });
    entry.append(label);
    return entry.appendChild(document.createElement("b"));
  });

  const pointer = appendSvg(plot, "line", { class: "pointer", y1: top, y2: bottom, x1: -9, x2: -9 });
  let current = null;
  const showRound = (round) => {
    current = round;
    for (const end of ["x1", "x2"]) pointer.setAttribute(end, round ? x(round - 1) : -9);
    view.title.textContent = round ? `round ${round.toLocaleString("en")}` : xAxis.title;
    lines.forEach(({ values }, nth) => {
      const hasValue = round && round <= values.length;
      readouts[nth].textContent = hasValue ? ` ${yAxis.format(values[round - 1], 4)}` : "";
    });
  };
  const clampRound = (round) => Math.min(rounds, Math.max(1, Math.round(round)));
  view.svg.onpointerdown = view.svg.onpointermove = ({ clientX }) => {
    hoveredChart = container;
    const bounds = view.svg.getBoundingClientRect();
    const pointerX = ((clientX - bounds.left) * view.width) / bounds.width;
    const value = xAxis.range[0] + ((pointerX - left) / (right - left)) * (xAxis.range[1] - xAxis.range[0]);
    const getDistance = (round) => Math.abs(x(round - 1) - pointerX);
    const nearest = marked.reduce((best, round) => (getDistance(round) < getDistance(best) ? round : best));
    showRound(getDistance(nearest) <= SNAP_DISTANCE ? nearest : clampRound(logRounds ? 10 ** value : value));
  };
  // Keep the readout after a touch ends.
  view.svg.onpointerleave = ({ pointerType }) => {
    hoveredChart = null;
    if (pointerType !== "touch") showRound(null);
  };
  container.tabIndex = 0;
  container.role = "group";
  container.ariaLabel = description;
  container.onfocus = () => showRound(current ?? clampRound(deployed));
  container.onblur = () => showRound(null);
  container.onkeydown = (event) => {
    const from = current ?? deployed;
    const target = {
      ArrowLeft: from - 1,
      ArrowRight: from + 1,
      PageDown: marked.findLast((round) => round < from) ?? 1,
      PageUp: marked.find((round) => round > from) ?? rounds,
      Home: 1,
      End: rounds,
    }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    showRound(clampRound(target));
  };
}

/** Draw bars between edges, with lines at 0 and at the thresholds. */
function drawHistogram(container, { edges, heights, colour, getOpacity, thresholds, xAxis, yAxis, description }) {
  const { svg, plot, x, y, right, top, bottom } = drawAxes(container, xAxis, yAxis, description);
  heights.forEach((height, bar) => {
    if (!height) return;
    const [from, to] = [x(edges[bar]), x(edges[bar + 1])];
    const size = Math.max(bottom - y(height), 1.5); // Keep even one row in a million visible.
    const shape = { x: from, y: bottom - size, width: Math.max(to - from - 0.5, 1), height: size };
    appendSvg(plot, "rect", { class: "bar", ...shape, fill: colour, opacity: getOpacity(edges[bar + 1]) });
  });
  const offscreen = thresholds.filter((threshold) => threshold > xAxis.range[1]);
  let labelEnd = -Infinity;
  for (const threshold of new Set([0, ...thresholds])) {
    if (offscreen.includes(threshold) || threshold < xAxis.range[0]) continue;
    const line = { x1: x(threshold), x2: x(threshold), y1: top - 3, y2: bottom };
    appendSvg(svg, "line", { class: threshold ? "mark threshold" : "mark", ...line });
    const halfWidth = 4 * formatNumber(threshold).length;
    if (!threshold || x(threshold) - halfWidth < labelEnd) continue;
    appendSvg(svg, "text", { x: x(threshold), y: top - 7, "text-anchor": "middle" }, formatNumber(threshold));
    labelEnd = x(threshold) + halfWidth;
  }
  if (offscreen.length && labelEnd < right - 50) {
    appendSvg(svg, "text", { x: right, y: top - 7, "text-anchor": "end" }, `${formatNumber(offscreen[0])} →`);
  }
}
