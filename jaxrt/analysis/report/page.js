"use strict";

const report = JSON.parse(document.getElementById("report").textContent);
const EXACT = 200; // the ratio that stands for no error
const WORST_SHOWN = 6;
const SVG_TAGS = new Set(["svg", "line", "polyline", "circle", "rect", "text", "title"]);
const byId = (id) => document.getElementById(id);

// Strings among the children become text nodes, so a name is never read as markup.
function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const orDash = (show) => (value) => (value === null ? "–" : show(value));
const plain = orDash(String);
const general = orDash((value) => {
  const isModerate = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6);
  return isModerate ? String(Number(value.toPrecision(4))) : value.toExponential(2);
});
const percent = orDash((value) => `${(100 * value).toFixed(2)}%`);
const decibels = orDash((value) => (value >= EXACT ? "exact" : value.toFixed(1)));
const cosine = orDash((value) => value.toFixed(6));
const span = orDash((range) => range.map(general).join(" to "));
const linear = (low, high, from, to) => (value) => from + ((value - low) / (high - low || 1)) * (to - from);

function ticks(low, high, count) {
  const rough = (high - low || 1) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// A column is [heading, key, how to show it, class]. Returns a function that filters the rows.
function fillTable(table, items, columns) {
  const cell = (item, [, key, show, kind = ""]) => make("td", { class: kind }, show(item[key], item));
  const rows = items.map((item) => ({ item, node: make("tr", {}, ...columns.map((c) => cell(item, c))) }));
  const body = make("tbody", {}, ...rows.map((row) => row.node));
  const headings = columns.map(([heading, key, , kind]) => {
    const button = make("button", { click: () => sort(node, key) }, heading);
    const node = make("th", { scope: "col", class: kind ? "text" : "" }, button);
    return node;
  });

  function sort(heading, key) {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const number = (value) => (Array.isArray(value) ? value[1] - value[0] : value);
    const order = (a, b) => {
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : number(a) - number(b));
    };
    body.append(...[...rows].sort((a, b) => order(a.item[key], b.item[key])).map((row) => row.node));
  }

  table.append(make("thead", {}, make("tr", {}, ...headings)), body);
  return (keeps) => rows.forEach((row) => (row.node.hidden = !keeps(row.item)));
}

function depthChart(layers) {
  const [width, height, left, top, bottom] = [1100, 300, 46, 14, 262];
  const ratios = layers.flatMap((layer) => [layer.snr, layer.snr_alone]).filter((r) => r !== null && r < EXACT);
  const [low, high] = [Math.min(10, ...ratios) - 3, Math.max(20, ...ratios) + 3];
  const deepest = Math.max(1, ...layers.map((layer) => layer.depth));
  const x = linear(0, deepest, left + 12, width - 16);
  const scale = linear(low, high, bottom, top + 18);
  const y = (ratio) => (ratio >= EXACT ? top : scale(ratio));
  const label = "Signal-to-noise ratio of each layer against its depth";
  const chart = make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label });

  for (const ratio of [...ticks(low, high, 7), EXACT]) {
    chart.append(
      make("line", { class: "grid", x1: left, x2: width, y1: y(ratio), y2: y(ratio) }),
      make("text", { x: left - 6, y: y(ratio) + 4, "text-anchor": "end" }, ratio < EXACT ? general(ratio) : "exact"),
    );
  }
  for (const depth of ticks(0, deepest, 14).filter(Number.isInteger)) {
    chart.append(make("text", { x: x(depth), y: bottom + 16, "text-anchor": "middle" }, String(depth)));
  }
  chart.append(make("text", { x: width / 2, y: height - 4, "text-anchor": "middle" }, "operators from the input"));

  const worstAt = new Map();
  for (const { depth, snr } of layers) {
    if (snr !== null) worstAt.set(depth, Math.min(snr, worstAt.get(depth) ?? EXACT));
  }
  const points = [...worstAt].sort((a, b) => a[0] - b[0]).map(([depth, snr]) => `${x(depth)},${y(snr)}`);
  chart.append(make("polyline", { class: "accumulated", points: points.join(" ") }));
  for (const [key, kind, r] of [["snr", "accumulated", 2.5], ["snr_alone", "alone", 4]]) {
    for (const layer of layers.filter((each) => each[key] !== null)) {
      const place = { class: kind, r, cx: x(layer.depth), cy: y(layer[key]), click: () => reveal(layer) };
      chart.append(make("circle", place, make("title", {}, `${layer.name}\n${figures(layer)}`)));
    }
  }
  return chart;
}

function figures(layer) {
  const alone = decibels(layer.snr_alone).replace(/\d$/, "$& dB");
  return `${layer.operator}, alone ${alone}, clipped ${percent(layer.clipped)}`;
}

function histogramChart({ histogram, range }) {
  if (!histogram) return make("p", { class: "hint" }, "No finite values.");
  const [width, top, bottom] = [340, 6, 120];
  const ends = [histogram.low, histogram.high, ...(range ?? [])];
  const [low, high] = [Math.min(...ends), Math.max(...ends)];
  const x = linear(low, high, 18, width - 18);
  const y = linear(0, Math.log1p(Math.max(...histogram.counts)), bottom, top + 6);
  const chart = make("svg", { viewBox: `0 0 ${width} 138`, role: "img", "aria-label": "Histogram" });
  const box = (kind, from, to, upper) =>
    make("rect", { class: kind, x: x(from), width: Math.max(1, x(to) - x(from)), y: upper, height: bottom - upper });

  if (range) chart.append(box("range", range[0], range[1], top));
  const step = (histogram.high - histogram.low) / histogram.counts.length;
  histogram.counts.forEach((count, i) => {
    const [from, to] = [histogram.low + i * step, histogram.low + (i + 1) * step];
    const isOutside = range && (to < range[0] || from > range[1]);
    if (count) chart.append(box(isOutside ? "outside" : "inside", from, to, y(Math.log1p(count))));
  });
  for (const value of ticks(low, high, 5)) {
    chart.append(make("text", { x: x(value), y: bottom + 14, "text-anchor": "middle" }, general(value)));
  }
  return chart;
}

const cards = new Map();

function cardOf(layer) {
  if (!cards.has(layer)) {
    const caption = make(
      "figcaption",
      {},
      make("b", { class: "name", title: layer.name }, layer.name),
      make("small", {}, figures(layer)),
      make("small", {}, layer.range ? `${layer.type} from ${span(layer.range)}` : `${layer.type}, not rounded`),
    );
    cards.set(layer, make("figure", { tabindex: -1 }, caption, histogramChart(layer)));
    byId("histograms").append(cards.get(layer));
  }
  return cards.get(layer);
}

function reveal(layer) {
  cardOf(layer).focus();
}

function showOutputs() {
  const hasLabels = report.outputs.some((output) => output.first_accuracy !== null);
  const accuracies = [["Accuracy, first", "first_accuracy", percent], ["Accuracy, second", "second_accuracy", percent]];
  const hasTokens = report.outputs.some((output) => output.kl_divergence !== null);
  const predictions = [["KL divergence", "kl_divergence", general], ["Next token agrees", "next_token_agreement", percent]];
  fillTable(byId("outputs"), report.outputs, [
    ["Output", "name", plain, "name"],
    ["MAE", "mae", general],
    ["MSE", "mse", general],
    ["MPEIR", "mpeir", general],
    ["SNR dB", "snr", decibels],
    ["Top-1 agrees", "top1_agreement", percent],
    ["Top-5 agrees", "top5_agreement", percent],
    ...(hasLabels ? accuracies : []),
    ...(hasTokens ? predictions : []),
  ]);
}

function showLayers() {
  byId("depth").append(depthChart(report.layers));
  report.layers.slice(0, WORST_SHOWN).forEach(cardOf);
  const filter = fillTable(byId("layers"), report.layers, [
    ["Layer", "name", (name, layer) => make("button", { title: name, click: () => reveal(layer) }, name), "name"],
    ["Operator", "operator", plain, "text"],
    ["Op", "position", plain],
    ["Depth", "depth", plain],
    ["Type", "type", plain, "text"],
    ["Alone dB", "snr_alone", decibels],
    ["Accumulated dB", "snr", decibels],
    ["Cosine", "cosine", cosine],
    ["Clipped", "clipped", percent],
    ["Range", "range", span],
  ]);
  byId("filter").addEventListener("input", (event) => {
    const wanted = event.target.value.toLowerCase();
    filter((layer) => `${layer.name} ${layer.operator}`.toLowerCase().includes(wanted));
  });
}

function showSummary() {
  document.title = `${report.second} against ${report.first}`;
  const facts = [["First", report.first], ["Second", report.second], ["Records", report.records.toLocaleString("en")]];
  if (report.layers.length) facts.push(["Worst layer", `${report.layers[0].name} (${figures(report.layers[0])})`]);
  byId("summary").append(...facts.flatMap(([term, text]) => [make("dt", {}, term), make("dd", {}, text)]));
  byId("warnings").append(...report.warnings.map((text) => make("li", {}, `Warning: ${text}`)));
  for (const side of ["first", "second"]) {
    const names = report[`only_in_${side}`];
    const heading = make("summary", {}, `Layers only in the ${side} model: ${names.length}`);
    const list = make("ul", {}, ...names.map((name) => make("li", {}, name)));
    if (names.length) byId("unmatched").append(make("details", {}, heading, list));
  }
}

showSummary();
showOutputs();
if (report.layers.length) showLayers();
else byId("by-layer").hidden = true;
