"use strict";
/** `timings` is null without a profile. Its `steps` have the figures of each of the dump's steps, or null. */
const [about, dump, timings] = JSON.parse(document.getElementById("data").textContent);
const steps = dump.nodes;
const [list, detail, search] = ["steps", "detail", "search"].map((id) => document.getElementById(id));
const ROW_HEIGHT = 26;
const GUTTER = 64;
const MOST_MATCHES = 300;
const WORST_STEPS = 8;
let chosen = 0;

/** Strings among the children become text nodes, so a name is never read as markup. */
function make(tag, attributes, ...children) {
  const isDrawn = tag === "svg" || tag === "path";
  const node = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  node.append(...children.flat());
  return node;
}

/** For each step, where each value that it reads was last written. */
const written = new Map();
const origins = steps.map((step, at) => {
  const found = step.reads.filter((name) => written.has(name)).map((name) => written.get(name));
  step.writes.forEach((value) => written.set(value.name, { at, value }));
  return found;
});

/** Runs of steps of one layer. Those that differ only in their layer's number share a fold. */
const runs = [];
steps.forEach(({ layer, drafting }, at) => {
  const last = runs.at(-1);
  if (!last || last.layer !== layer || last.drafting !== drafting) runs.push({ layer, drafting, steps: [] });
  runs.at(-1).steps.push(at);
});
const folds = new Map();
for (const run of runs) {
  const describe = ({ op, name, device, kernel, launches, fused, operands, writes }) =>
    [op, name, device, kernel, launches, fused.length, operands.map((line) => line.split(" = ")[1]), writes.map((it) => it.type)];
  const likeness = JSON.stringify([run.drafting, run.steps.map((at) => describe(steps[at]))]).replace(/\.\d+\./g, ".");
  const key = run.layer === null ? run : likeness;
  if (!folds.has(key)) folds.set(key, { runs: [], shown: run, isOpen: folds.size < 4 });
  folds.get(key).runs.push(run);
  run.fold = folds.get(key);
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const timingOf = (at) => timings?.steps[at];
const timed = [...steps.keys()].filter(timingOf);
const longestSeconds = timed.reduce((longest, at) => Math.max(longest, timingOf(at).seconds), 0);
const lostSeconds = (at) => timingOf(at).seconds - timingOf(at).ideal_seconds;
const worst = { steps: timed.toSorted((a, b) => lostSeconds(b) - lostSeconds(a)).slice(0, WORST_STEPS), isOpen: true };
const percent = (part, whole) => `${(whole > 0 ? (100 * part) / whole : 0).toFixed(1)}%`;
const duration = (seconds) => (Math.abs(seconds) < 1e-3 ? `${(1e6 * seconds).toFixed(1)} µs` : `${(1e3 * seconds).toFixed(2)} ms`);
const withShare = (seconds) => `${duration(seconds)}, ${percent(seconds, timings.wall_seconds)} of the pass`;

/** A step's time, and a bar of it against the longest step's, in which its ideal time is set apart from what it loses. */
function timeCells(at) {
  const { seconds, ideal_seconds } = timingOf(at);
  const part = (kind, length) => make("i", { class: kind, style: `width: ${percent(length, longestSeconds)}` });
  const bar = make("div", { class: "extent" }, part("lost", seconds), part("ideal", Math.min(seconds, ideal_seconds)));
  return [make("small", { class: "time" }, duration(seconds)), bar];
}

function timingRows(at) {
  if (!timingOf(at)) return [];
  const { seconds, ideal_seconds, bytes, operations, barriers, serial_seconds } = timingOf(at);
  const rate = (amount, unit) => (seconds > 0 ? `, at ${(amount / seconds / 1e9).toFixed(1)} ${unit}` : "");
  const figures = [
    ["time", withShare(seconds)],
    ["ideal", `${duration(ideal_seconds)}, so it runs at ${percent(ideal_seconds, seconds)} of its ceiling`],
    ["lost", duration(lostSeconds(at))],
    ["moves", counted(bytes, "byte") + rate(bytes, "GB/s")],
    ["computes", counted(operations, "operation") + rate(operations, "Gop/s")],
    ...(barriers ? [["threads", `${counted(barriers, "barrier")}, and one works alone for ${duration(serial_seconds)}`]] : []),
  ];
  return figures.map((cells) => make("tr", {}, cells.map((cell) => make("td", {}, cell))));
}

function typeText({ rows, shape, dtype }) {
  const element = dtype.int8 ? `int8/${dtype.int8.group}` : dtype;
  return `${element}[${[...(rows === "shared" ? [] : [rows]), ...shape].join(", ")}]`;
}

function opLabel({ op }) {
  const kind = { matmul: "matmul", products: "matmul", linear: "matmul", row_program: "rows" }[op] ?? "";
  return make("span", { class: `op ${kind}` }, op);
}

function row(at) {
  const step = steps[at];
  const size = make("small", {}, step.fused.length > 1 ? counted(step.fused.length, "node") : "");
  return make("a", { class: at === chosen ? "step chosen" : "step", href: `#${at}` }, opLabel(step), make("span", {}, step.name), timingOf(at) ? timeCells(at) : size);
}

/** A run's steps, with an arc for each value that passes between two of them. */
function flow(run) {
  const height = (at) => (at - run.steps[0] + 0.5) * ROW_HEIGHT;
  const arcs = run.steps.flatMap((to) =>
    origins[to].filter(({ at }) => at >= run.steps[0]).map(({ at }) => {
      const bend = GUTTER - Math.min(78, 6 + 10 * (to - at));
      const d = `M${GUTTER} ${height(at)}C${bend} ${height(at)} ${bend} ${height(to)} ${GUTTER} ${height(to)}`;
      return make("path", { d, class: at === chosen || to === chosen ? "chosen" : "" });
    }));
  return make("div", { class: "flow" }, make("svg", { width: GUTTER, height: run.steps.length * ROW_HEIGHT }, arcs), run.steps.map(row));
}

function drawFold(fold) {
  const { layer, drafting, steps: own } = fold.shown;
  const name = fold.runs.length > 1 ? `${fold.runs.length} layers alike` : layer === null ? "Outside the layers" : `Layer ${layer}`;
  const note = ` ${counted(own.length, "step")}${fold.runs.length > 1 ? " each" : ""}${drafting ? ", only when drafting" : ""}`;
  const seconds = fold.runs.flatMap((run) => run.steps).reduce((sum, at) => sum + (timingOf(at)?.seconds ?? 0), 0);
  const heading = make("summary", {}, make("b", {}, name), make("small", {}, note, seconds ? `; ${duration(seconds)}, ${percent(seconds, timings.wall_seconds)}` : ""));
  if (fold.runs.length > 1) {
    const picker = make("select", { "aria-label": "Layer to show" }, fold.runs.map((run) => make("option", {}, `layer ${run.layer}`)));
    picker.selectedIndex = fold.runs.indexOf(fold.shown);
    picker.onchange = () => (location.hash = fold.runs[picker.selectedIndex].steps[Math.max(0, own.indexOf(chosen))]);
    heading.append(picker);
  }
  return foldable(fold, heading, flow(fold.shown));
}

/** A box that keeps in `state` whether it is open. */
function foldable(state, ...children) {
  const box = make("details", state.isOpen ? { open: "" } : {}, ...children);
  box.ontoggle = () => (state.isOpen = box.open);
  return box;
}

function drawWorst() {
  if (!timings) return [];
  const legend = make("small", {}, make("i", { class: "ideal key" }), "ideal", make("i", { class: "lost key" }), "lost");
  return [foldable(worst, make("summary", {}, make("b", {}, "Steps that lose the most time"), legend), worst.steps.map(row))];
}

function drawList() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return list.replaceChildren(...drawWorst(), ...[...folds.values()].map(drawFold));
  const matches = [...steps.keys()].filter((at) => {
    const { name, op, fused, operands } = steps[at];
    const text = [name, op, ...fused, ...operands].join("\n").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const more = matches.length > MOST_MATCHES ? `; the first ${MOST_MATCHES} are shown` : "";
  list.replaceChildren(make("h3", {}, `${counted(matches.length, "step")} found${more}`), ...matches.slice(0, MOST_MATCHES).map(row));
}

function buffer(role, { name, type, bytes }, at) {
  const arena = dump.arena_bytes ?? dump.devices?.[steps[at].device]?.arena_bytes;
  const cells = [role, at === chosen ? name : make("a", { href: `#${at}` }, name), typeText(type), "", ""];
  if (bytes) {
    const bar = make("i", { style: `left: ${(100 * bytes[0]) / arena}%; width: ${(100 * (bytes[1] - bytes[0])) / arena}%` });
    cells.splice(3, 2, counted(bytes[1] - bytes[0], "byte"), make("div", { class: "extent", title: `bytes ${bytes.join(" to ")} of the arena` }, bar));
  }
  return make("tr", {}, cells.map((cell) => make("td", {}, cell)));
}

function drawDetail() {
  const step = steps[chosen];
  const section = (title, items, wrap) => (items.length ? [make("h3", {}, title), wrap(items)] : []);
  const lines = (items) => make("pre", {}, items.join("\n"));
  const source = (name, at) =>
    make("details", at === step.sources.length - 1 ? { open: "" } : {}, make("summary", {}, name), make("pre", {}, dump.sources[name] ?? ""));
  const place = step.device === undefined ? "" : ` on ${dump.devices?.[step.device]?.name}`;
  const buffers = [...origins[chosen].map(({ at, value }) => buffer("reads", value, at)), ...step.writes.map((it) => buffer("writes", it, chosen))];
  const readers = [...steps.keys()].filter((at) => origins[at].some((origin) => origin.at === chosen));
  detail.replaceChildren(
    make("h2", {}, step.name),
    make("p", {}, opLabel(step), make("small", {}, ` step ${chosen} of ${steps.length}${place}`)),
    ...section("Measured", timingRows(chosen), (rows) => make("table", {}, rows)),
    ...section("What went into it", step.fused, lines),
    ...section("Why fusion stopped", step.stopped, (items) => make("ul", {}, items.map((item) => make("li", {}, item)))),
    ...section("Buffers", buffers, (rows) => make("table", {}, rows)),
    ...section("Weights, constants and state", step.operands, lines),
    ...section("Kernel", step.launches ?? (step.kernel ? [step.kernel] : []), lines),
    ...section("Generated source", step.sources, (names) => make("div", {}, names.map(source))),
    ...section("Read by", readers, (items) => make("div", {}, items.map(row))),
  );
  detail.scrollTop = 0;
}

function show() {
  chosen = Math.min(Math.max(0, parseInt(location.hash.slice(1)) || 0), steps.length - 1);
  const run = runs.find((it) => it.steps.includes(chosen));
  Object.assign(run.fold, { shown: run, isOpen: true });
  drawList();
  drawDetail();
  [...list.querySelectorAll(".step.chosen")].at(-1)?.scrollIntoView({ block: "nearest" });
}

document.title = document.getElementById("title").textContent = about.title;
document.getElementById("summary").textContent = about.summary;
if (timings) document.getElementById("summary").after(make("p", { id: "profile" }, `${timings.title}: ${duration(timings.wall_seconds)}`));
search.oninput = drawList;
window.onhashchange = show;
window.onkeydown = (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.target.matches("input, select") || !(move || event.key === "/")) return;
  event.preventDefault();
  if (move) location.hash = Math.max(0, chosen + move);
  else search.focus();
};
if (steps.length) show();
