"use strict";

// Names come from the user's model. They reach the page as text nodes only, never as markup.
const { report, curves } = JSON.parse(document.getElementById("data").textContent);
const PAGE_ROWS = 200;
const LONG_FORMULA = 48;

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const element = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let unit = 0;
  for (; count >= 1023.5 && unit < units.length - 1; ++unit) count /= 1024;
  return `${count >= 100 ? Math.round(count) : Number(count.toPrecision(3))} ${units[unit]}`;
}

const timeShare = (seconds) => `${((100 * seconds) / (report.seconds || 1)).toFixed(1)}%`;

// Charts

/** Draws the grid, and returns functions from shares of the two axes to coordinates. */
function axes(svg, xTicks, yTicks) {
  const { width, height } = svg.viewBox.baseVal;
  const x = (share) => (62 + share * (width - 92)).toFixed(1);
  const y = (share) => (height - 24 - share * (height - 34)).toFixed(1);
  for (const [share, label] of yTicks) {
    svg.append(shape("line", { class: "grid", x1: x(0), x2: x(1), y1: y(share), y2: y(share) }));
    svg.append(shape("text", { x: x(0), y: y(share), dx: -8, dy: 4, "text-anchor": "end" }, label));
  }
  for (const [share, label] of xTicks) {
    svg.append(shape("text", { x: x(share), y: height - 6, "text-anchor": "middle" }, label));
  }
  return { x, y };
}

/** At most five ticks from 0 to `top`, a power of two apart. */
function ticks(top, label) {
  const step = 2 ** Math.ceil(Math.log2(top / 4.99));
  return [0, 1, 2, 3, 4].filter((i) => i * step <= top).map((i) => [(i * step) / top, label(i * step)]);
}

function drawMemory() {
  const svg = byId("memory");
  const highest = Math.max(report.peak_bytes, most(curves.unchunked.map((s) => s.live_bytes)));
  // A budget far above the need would flatten both curves.
  const showBudget = report.budget_bytes <= 4 * highest;
  const top = 1.04 * Math.max(highest, showBudget ? report.budget_bytes : 0);
  const percents = [0, 0.25, 0.5, 0.75, 1].map((share) => [share, `${100 * share}%`]);
  const { x, y } = axes(svg, percents, ticks(top, bytes));
  for (const [name, steps] of [["unchunked", curves.unchunked], ["planned", report.nodes]]) {
    const total = sum(steps.map((step) => step.seconds)) || 1;
    let elapsed = 0;
    const stairs = steps.map((s) => `V${y(s.live_bytes / top)}H${x((elapsed += s.seconds) / total)}`);
    svg.append(shape("path", { class: `area ${name}`, d: `M${x(0)} ${y(0)}${stairs.join("")}V${y(0)}` }));
  }
  if (showBudget) {
    svg.append(shape("path", { class: "budget", d: `M${x(0)} ${y(report.budget_bytes / top)}H${x(1)}` }));
  } else {
    document.querySelector(".legend .budget").append(", far above the chart");
  }
}

function drawTradeoff() {
  const svg = byId("tradeoff");
  const points = curves.tradeoff;
  const low = points[0].budget_bytes;
  const range = Math.max(points.at(-1).budget_bytes / low, 1.1);
  const fastest = Math.min(...points.map((point) => point.seconds)) || 1;
  const top = 1.1 * Math.max(1, most(points.map((point) => point.seconds / fastest)));
  const budgets = [0, 1 / 3, 2 / 3, 1].map((share) => [share, bytes(low * range ** share)]);
  const { x, y } = axes(svg, budgets, ticks(top, (times) => `${times}×`));
  const places = points.map((point) => ({
    cx: x(Math.log(point.budget_bytes / low) / Math.log(range)),
    cy: y(point.seconds / fastest / top),
  }));
  svg.append(shape("path", { class: "planned", d: `M${places.map((p) => `${p.cx} ${p.cy}`).join("L")}` }));
  points.forEach((point, i) => {
    const look = point.budget_bytes === report.budget_bytes ? { class: "budget", r: 5 } : { class: "planned", r: 2.5 };
    const title = `${bytes(point.budget_bytes)}: ${(point.seconds / fastest).toFixed(2)}×`;
    svg.append(shape("circle", { ...places[i], ...look }, shape("title", {}, title)));
  });
}

// Tables. A column has a title, the key of its value, a class, and a way to show the value.

const column = (title, key, kind = "", show = (value) => String(value ?? "")) => ({ title, key, kind, show });
const sizeColumn = (title, key) => column(title, key, "number", bytes);

const rowOf = (columns, row) =>
  element("tr", {}, ...columns.map((c) => element("td", { class: c.kind }, c.show(row[c.key], row))));

function fillTable(id, columns, rows, heading = (c) => c.title) {
  const head = element("tr", {}, ...columns.map((c) => element("th", { class: c.kind }, heading(c))));
  const body = element("tbody", {});
  for (const row of rows) body.append(rowOf(columns, row));
  byId(id).replaceChildren(element("thead", {}, head), body);
}

function fillShares(id, title, key, rows) {
  const bar = (count) => element("div", { style: `width: ${(100 * count) / report.peak_bytes}%` });
  const name = column(title, key, "name", (text) => text || "(top level)");
  fillTable(id, [name, sizeColumn("Memory", "bytes"), column("", "bytes", "share", bar)], rows);
}

function fillSweeps() {
  const columns = [
    column("Sweep", "id"),
    column("Index", "index", "name", (text, row) => "↳ ".repeat(row.depth) + text),
    column("Size", "extent", "number"),
    column("Chunk", "chunk", "number"),
    column("Chunks", "chunks", "number"),
    sizeColumn("Peak", "peak_bytes"),
    column("Time", "seconds", "number", timeShare),
    column("Barrier", "barrier", "name"),
  ];
  fillTable("sweeps", columns, report.sweeps);
  if (report.sweeps.length === 0) byId("sweeps").replaceWith("None: the step runs whole.");
}

function fillNodes() {
  const nodes = report.nodes.map((node, order) => ({ ...node, order }));
  const formula = (text) =>
    text.length > LONG_FORMULA ? element("details", {}, element("summary", {}, text)) : text;
  const columns = [
    column("Order", "order", "number"),
    column("Name", "name", "name"),
    column("Kernel", "op"),
    column("Sweep", "sweep", "number"),
    sizeColumn("Footprint", "bytes"),
    sizeColumn("All live", "live_bytes"),
    column("Time", "seconds", "number", timeShare),
    column("Footprint in bytes", "formula", "name", formula),
  ];
  let limit = PAGE_ROWS;

  function refresh() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    const found = nodes.filter((n) => words.every((w) => `${n.name} ${n.op}`.toLowerCase().includes(w)));
    const shown = found.slice(0, limit);
    byId("nodes").tBodies[0].replaceChildren(...shown.map((node) => rowOf(columns, node)));
    byId("count").textContent = `${shown.length} shown of ${found.length} found`;
    byId("more").hidden = shown.length === found.length;
  }

  function sortBy({ key, kind }, cell) {
    const before = cell.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : kind === "number";
    for (const other of cell.parentNode.children) other.removeAttribute("aria-sort");
    cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const collator = new Intl.Collator("en", { numeric: true });
    const compare = kind === "number" ? (a, b) => (a ?? -1) - (b ?? -1) : collator.compare;
    nodes.sort((a, b) => (descending ? -1 : 1) * compare(a[key], b[key]) || a.order - b.order);
    refresh();
  }

  fillTable("nodes", columns, [], (c) => {
    const button = element("button", { type: "button" }, c.title);
    button.addEventListener("click", () => sortBy(c, button.parentNode));
    return button;
  });
  byId("search").addEventListener("input", () => {
    limit = PAGE_ROWS;
    refresh();
  });
  byId("more").addEventListener("click", () => {
    limit += 5 * PAGE_ROWS;
    refresh();
  });
  refresh();
}

function fillHeader() {
  document.title = `${report.model} - Koila plan`;
  byId("model").textContent = report.model;
  const sizes = Object.entries(report.sizes).map(([name, size]) => `${name} = ${size}`);
  byId("sizes").textContent = [report.device, ...sizes].join(", ");
  const figures = {
    Budget: report.budget_bytes,
    Peak: report.peak_bytes,
    "Without chunking": report.unchunked_peak_bytes,
    Floor: report.floor_bytes,
  };
  for (const [name, count] of Object.entries(figures)) {
    byId("figures").append(element("div", {}, element("dt", {}, name), element("dd", {}, bytes(count))));
  }
}

fillHeader();
drawMemory();
drawTradeoff();
fillShares("kinds", "Kind", "kind", report.memory_by_kind);
fillShares("modules", "Module", "module", report.memory_by_module);
fillSweeps();
fillTable(
  "largest",
  [column("Name", "name", "name"), sizeColumn("Memory", "bytes"), column("Kind", "kind"), column("Why it is whole", "reason", "name")],
  report.largest_values,
);
byId("notes").hidden = report.notes.length === 0;
for (const note of report.notes) byId("notes").lastChild.append(element("li", {}, note));
fillNodes();
