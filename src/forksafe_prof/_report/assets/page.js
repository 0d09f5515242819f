// Draws the page from its data. Names from a trace only ever become text nodes, never markup.
"use strict";

const byId = (id) => document.getElementById(id);
const { report, flames, functions, processes, left_out, served } = JSON.parse(byId("data").textContent);
const offset_s = report.stretch?.from_s ?? 0; // times are shown from the start of the trace
const LEAST_NATIVE_S = 0.005; // of CPU time, for a column
const STRETCHES = {
  before_s: "before the first whole step",
  whole_s: "in whole steps",
  between_s: "between steps",
  unfinished_s: "in an unfinished last step",
  after_s: "after the last step",
};
const MOST_IN_STEPS = 0.9; // past this share of the time, the phases would only repeat the step split
const PART_COLOURS = ["#d1603d", "#3d7dd1", "#3fa672", "#c9a227", "#8d62c9", "#35a5b5", "#c9609c", "#7c8f3a", "#8a5a44", "#4b5bb5"];
const FRAME_COLOURS = { running: ["#f29a4a", "#f9d2ad"], both: ["#e6cb4f", "#f3e8b5"], waiting: ["#86b6ec", "#c9def6"] };

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function draw(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const rounded = (number) => (number >= 100 ? Math.round(number) : Number(number.toPrecision(3)));
const percent = (share) => `${Math.round(100 * share)}%`;
// Readings come in clock ticks, so one busy core often reads a little over 100%.
const ofACore = (cpu) => (cpu < 105 ? percent(Math.min(cpu / 100, 1)) : `${(cpu / 100).toFixed(1)} cores`);
const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const megabytes = (mb) => (mb >= 1000 ? `${rounded(mb / 1000)} GB` : `${Math.round(mb)} MB`);
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

function duration(seconds) {
  if (seconds >= 1 || !seconds) return `${rounded(seconds)} s`;
  return seconds >= 1e-3 ? `${rounded(seconds * 1e3)} ms` : `${rounded(seconds * 1e6)} µs`;
}

// Far into a trace, three digits would not tell the moments of a short stretch apart.
function moment(seconds) {
  if (!offset_s) return duration(seconds);
  const places = Math.min(Math.max(2 - Math.floor(Math.log10(report.duration_s)), 0), 9);
  return `${Number((offset_s + seconds).toFixed(places))} s`;
}

function labelOf(name, file, line) {
  return file ? `${name} (${file.split("/").pop()}${line ? `:${line}` : ""})` : name;
}

function showTip(event, text) {
  const tip = Object.assign(byId("tip"), { textContent: text, hidden: false });
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  const below = event.clientY + 16;
  tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : event.clientY - tip.offsetHeight - 8}px`;
}

const hideTip = () => (byId("tip").hidden = true);

// ---- Header and findings

function showHeader() {
  const parts = [duration(report.duration_s), counted(report.processes, "process", "processes")];
  if (report.stretch) parts.unshift(report.stretch.text);
  if (report.files.length > 1) parts.unshift(`and ${counted(report.files.length - 1, "more file")}`);
  parts.push(report.hosts.length > 1 ? counted(report.hosts.length, "host") : report.hosts[0]);
  byId("about").textContent = parts.filter(Boolean).join(" · ");
  byId("notes").append(...report.notes.map((note) => make("p", {}, note)));
  if (!served) return;
  const file = make("select", { ariaLabel: "File", hidden: report.files.length < 2 });
  file.append(...Object.entries(served.traces).map(([value, name]) => make("option", { value }, name)));
  const status = make("span", { id: "status", className: "quiet" });
  const download = make("a", {}, "Download");
  file.onchange = () => Object.assign(download, { href: file.value, download: served.traces[file.value] });
  file.onchange();
  const onclick = () => openInPerfetto(file.value, (text) => (status.textContent = text));
  byId("links").append(status, file, make("button", { className: "main", onclick }, "Open in Perfetto"), download);
}

// The trace goes from this tab to Perfetto's, inside the browser. Perfetto says when it is ready for it.
async function openInPerfetto(path, say) {
  const tab = open(served.perfetto);
  if (!tab) return say("Allow pop-ups for this page, and try again.");
  const origin = new URL(served.perfetto).origin;
  say("Opening…");
  const late = setTimeout(() => say(`No answer from ${origin} yet. With no internet, see --perfetto.`), 10000);
  const ping = setInterval(() => tab.postMessage("PING", "*"), 100);
  const ready = new Promise((resolve) => {
    addEventListener("message", (event) => event.source === tab && event.data === "PONG" && resolve());
  });
  try {
    const response = await fetch(path);
    if (!response.ok) throw new Error(response.statusText);
    const [buffer] = await Promise.all([response.arrayBuffer(), ready]);
    const name = served.traces[path];
    tab.postMessage({ perfetto: { buffer, title: name, fileName: name } }, origin, [buffer]);
    say("");
  } catch (error) {
    say(`Cannot fetch the trace (${error.message}). Is fsprof view still running?`);
  } finally {
    clearInterval(ping);
    clearTimeout(late);
  }
}

const isAmong = (process, finding) => finding.processes.some((p) => p.pid === process.pid && p.host === process.host);
const roleOf = (finding) => processes.find((p) => p.role !== null && isAmong(p, finding))?.role;

function showFindings() {
  const cards = report.findings.map((finding, index) => {
    const advice = make("p", {}, make("b", {}, "Try: "), finding.advice);
    if (finding.function && roleOf(finding) !== undefined) {
      const onclick = () => {
        byId("search").value = finding.function.name;
        showRole(roleOf(finding));
        byId("detail").scrollIntoView();
      };
      advice.append(make("button", { onclick }, "Show in flame graph"));
    }
    const isLoss = finding.kind !== "hot-spot";
    return make(
      "article",
      { className: finding.cost_s && isLoss ? "finding" : "finding free" },
      make("span", { className: "cost" }, finding.cost_s ? `${isLoss ? "costs" : "takes"} ${duration(finding.cost_s)}` : ""),
      make("h3", {}, `${index + 1}. ${finding.title}`),
      make("ul", {}, ...finding.evidence.map((line) => make("li", {}, line))),
      advice,
    );
  });
  const why = report.thinned ? "too much was left out here." : "no time went by in this trace.";
  const none = make("p", { className: "finding none" }, make("b", {}, "No findings: "), why);
  byId("findings").append(...(cards.length ? cards : [none]));
}

// ---- Timeline

function showTicks() {
  const rough = (report.duration_s || 1) / Math.max(2, byId("ticks").clientWidth / 90);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  byId("ticks").replaceChildren();
  for (let count = 0; count * step < report.duration_s * 0.95; count++) {
    const tick = make("span", {}, moment(count * step));
    tick.style.left = `${(100 * count * step) / report.duration_s}%`;
    byId("ticks").append(tick);
  }
}

// A plot is 1000 wide and 100 high.
function plotOf(process, mostCpu, mostMemory) {
  const left = (1000 * process.start_s) / report.duration_s;
  const width = Math.max((1000 * process.life_s) / report.duration_s, 1);
  const steps = (values, most) => {
    const x = (index) => (left + (width * (index + 1)) / values.length).toFixed(1);
    return values.map((value, index) => `V${Math.max(100 - (100 * value) / most, 0).toFixed(0)}H${x(index)}`).join("");
  };
  const plot = draw("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none" });
  plot.append(draw("rect", { class: process.cpu.length ? "life" : "life bare", x: left, width, height: 100 }));
  if (process.cpu.length) plot.append(draw("path", { class: "cpu", d: `M${left} 100${steps(process.cpu, mostCpu)}V100` }));
  if (process.memory.length) {
    const d = steps(process.memory, mostMemory * 1.1).replace("V", `M${left} `);
    plot.append(draw("path", { class: "memory", d }));
  }
  plot.onmouseleave = hideTip;
  plot.onmousemove = (event) => {
    const box = plot.getBoundingClientRect();
    const seconds = ((event.clientX - box.left) / box.width) * report.duration_s;
    const at = (values) => values[Math.floor(((seconds - process.start_s) / process.life_s) * values.length)];
    const [cpu, memory] = [at(process.cpu), at(process.memory)];
    const now = [cpu !== undefined && `CPU ${ofACore(cpu)}`, memory !== undefined && megabytes(memory)].filter(Boolean);
    const life = `recorded from ${moment(process.start_s)} for ${duration(process.life_s)}`;
    const lines = [process.name, life, now.length && `at ${moment(seconds)}: ${now.join(", ")}`, process.reason];
    showTip(event, lines.filter(Boolean).join("\n"));
  };
  return plot;
}

function showTimeline() {
  const peakCpu = Math.max(0, ...processes.map((process) => Math.max(0, ...process.cpu)));
  const mostCpu = 100 * Math.max(1, Math.round(peakCpu / 100));
  const mostMemory = Math.max(0, ...processes.map((process) => process.peak_mb ?? 0));
  byId("cpu-scale").textContent = peakCpu ? `CPU, up to ${counted(mostCpu / 100, "core")}` : "CPU was not measured";
  byId("memory-scale").textContent = mostMemory ? `memory, up to ${megabytes(mostMemory)}` : "memory was not measured";
  for (const process of processes) {
    const name = make("span", { className: "name", title: process.name }, process.name);
    name.style.paddingLeft = `${12 * Math.min(process.depth, 8)}px`;
    const absence = [process.outcome, process.reason].filter(Boolean).join(": ");
    process.row = make(
      "div",
      { className: "process" },
      name,
      make("span", { className: "number quiet" }, process.os_pid),
      process.start_s === null
        ? make("span", { className: "absent", title: absence }, absence)
        : plotOf(process, mostCpu, mostMemory || 1),
      make("span", { className: "number" }, process.cpu.length ? ofACore(mean(process.cpu)) : ""),
      make("span", { className: "number" }, process.peak_mb === null ? "" : megabytes(process.peak_mb)),
    );
    process.row.classList.toggle("blamed", report.findings.some((finding) => isAmong(process, finding)));
    if (process.role !== null) {
      const onclick = () => showRole(process.role);
      const onkeydown = (event) => event.key === "Enter" && onclick();
      Object.assign(process.row, { role: "button", tabIndex: 0, onclick, onkeydown });
    }
  }
  byId("timeline").append(...processes.map((process) => process.row));
  if (left_out) byId("left-out").textContent = `${counted(left_out, "process", "processes")} that lived less long are not shown.`;
  showTicks();
  const blamed = byId("timeline").querySelector(".blamed");
  byId("blame").hidden = !blamed;
  if (blamed) byId("timeline").scrollTop = blamed.offsetTop - byId("timeline").offsetTop - 200;
}

// ---- One role: its step split, flame graph and tables

let shownRole = null;
let chart = null;

function showRole(index) {
  shownRole = index;
  const role = report.roles[index];
  [...byId("roles").children].forEach((button, other) => (button.ariaPressed = String(other === index)));
  for (const process of processes) process.row.classList.toggle("chosen", process.role === index);
  Object.assign(byId("scope"), { hidden: !flames[index].steps, value: "all" });
  showSplit(role);
  showFlame();
  byId("shares").textContent = role.by_self.length ? whatSharesAreOf(role) : "";
  const tables = ["self", "total"].map((kind) => timesOf(`By ${kind} time`, role, role[`by_${kind}`], [kind]));
  const lines = timesOf("By line, with all that each called", role, role.by_line, ["self", "total"]);
  if (lines) lines.id = "lines";
  const natives = role.native_threads.map(({ name, count, running_s }) => [name, String(count), duration(running_s)]);
  byId("tables").replaceChildren(
    ...tables,
    lines,
    tableOf("Native threads", ["name", "count", "running"], natives),
    modulesOf(role),
    operatorsOf(`Operators${timeOf(role, "operators")[1]}`, role.operators),
    operatorsOf(`Operators by shape${timeOf(role, "operators_by_shape")[1]}`, role.operators_by_shape),
    totalsOf("Spans", "name", role.spans),
    memoryOf(role),
  );
}

const moduleName = (row) => (row.class ? `${row.name} (${row.class})` : row.name);

function modulesOf({ modules, thread_time_s }) {
  const rowOf = (row) => [moduleName(row), percent(row.self_s / thread_time_s), percent(row.total_s / thread_time_s), duration(row.self_s)];
  return tableOf("Modules, in forward", ["module", "self", "total", "time"], modules.map(rowOf));
}

function operatorsOf(caption, rows) {
  const rowOf = ({ name, shapes, count, self_s }) =>
    [shapes ? `${name} ${shapes}` : name, count.toLocaleString("en"), duration(self_s), duration(self_s / count)];
  return tableOf(caption, ["operator", "count", "self", "mean"], rows.map(rowOf));
}

function memoryOf({ memory, pids }) {
  const kinds = ["private", "proportional", "resident"].filter((kind) => memory[`${kind}_peak_bytes`] !== null);
  const rows = kinds.map((kind) => [
    kind === "private" && memory.private_is_estimated ? "private, estimated" : kind,
    ...["start", "end", "peak"].map((when) => megabytes(memory[`${kind}_${when}_bytes`] / 1e6)),
  ]);
  return tableOf(pids.length > 1 ? "Memory of the largest process" : "Memory", ["size", "start", "end", "peak"], rows);
}

// The one or two states that explain a row's waiting, unless it hardly waits or none is known.
function mainWaits({ running_s, waiting_s, waits_s }) {
  if (waiting_s <= running_s / 20) return "";
  const longest = Object.entries(waits_s).sort((one, other) => other[1] - one[1]);
  const waits = longest.slice(0, 2).filter(([, seconds]) => seconds >= waiting_s / 5);
  const words = waits.map(([wait]) => wait).join(", ");
  return words === "other" ? "" : words;
}

// Of a role, or of a row's self or total time.
const cpuOf = (times) => times.running_s + times.native_running_s;

// Where several threads are summed, a share of their time alone does not show where the work is.
function hasCpuColumn(role) {
  const hasMany = role.thread_time_s > role.time_s || role.native_running_s > role.running_s / 10;
  return hasMany && role.running_is_measured && cpuOf(role) >= role.time_s / 20;
}

function whatSharesAreOf(role) {
  const [time_s, when] = timeOf(role, "by_self");
  const whose = role.thread_time_s > time_s ? `of ${counted(role.threads, "thread")} together` : "that were recorded";
  const cpu = hasCpuColumn(role) ? ` CPU is of the ${duration(cpuOf(role))} of CPU time.` : "";
  return `Shares in the tables are of the ${duration(role.thread_time_s)} ${whose}${when}.${cpu}`;
}

// Each of `kinds` gets a column for its share. The other columns are of the last.
function timesOf(caption, role, rows, kinds) {
  const time = (row) => row[kinds.at(-1)];
  const share = (kind) => (row) => percent((row[kind].running_s + row[kind].waiting_s) / role.thread_time_s);
  const columns = [
    [kinds.length > 1 ? "line" : "function", (row) => labelOf(row.name, row.file, row.line)],
    rows.some((row) => row.source) && ["source", (row) => row.source ?? "", "source"],
    ...kinds.map((kind) => [kinds.length > 1 ? kind : "share", share(kind)]),
    hasCpuColumn(role) && ["CPU", (row) => percent(Math.min(cpuOf(time(row)) / cpuOf(role), 1))],
    ["running", (row) => duration(time(row).running_s)],
    role.native_running_s >= LEAST_NATIVE_S && ["native", (row) => duration(time(row).native_running_s)],
    ["waiting", (row) => duration(time(row).waiting_s)],
    rows.some((row) => mainWaits(time(row))) && ["for", (row) => mainWaits(time(row)), "waits"],
  ].filter(Boolean);
  const cells = rows.map((row) => columns.map(([, textOf]) => textOf(row)));
  return tableOf(caption, columns.map(([heading]) => heading), cells, columns.map((column) => column[2]));
}

// A part has one colour in both of a role's bars.
let partNames = [];

function colourOfPart(name) {
  if (name === "other") return "#9aa3b2";
  if (!partNames.includes(name)) partNames.push(name);
  return PART_COLOURS[partNames.indexOf(name) % PART_COLOURS.length];
}

// The time that one of a role's tables covers, and words for that if it is only the end of a thinned trace.
const timeOf = ({ recent, time_s }, key) => (recent?.keys.includes(key) ? [recent.time_s, ` in ${recent.text}`] : [time_s, ""]);

function showSplit(role) {
  const { steps, phases } = role;
  const [time_s, when] = timeOf(role, "phases");
  byId("split").replaceChildren();
  partNames = [];
  if (steps) showSteps(steps, ...timeOf(role, "steps"));
  if (!steps || steps.whole_s < MOST_IN_STEPS * time_s) showParts(`Of all ${duration(time_s)}${when}:`, phases, time_s);
}

function showSteps(steps, time_s, when) {
  const each = steps.count ? ` of ${duration(steps.mean_s)}` : "";
  const longest = ` (longest ${duration(steps.longest_s)}${steps.longest_is_unfinished ? ", unfinished" : ""}).`;
  const stretches = Object.entries(STRETCHES)
    .filter(([key]) => steps[key] >= time_s / 200)
    .map(([key, words]) => `${duration(steps[key])} (${percent(steps[key] / time_s)}) ${words}`);
  const division = ` Of the ${duration(time_s)}: ${stretches.join(", ")}.`;
  byId("split").replaceChildren(make("p", {}, make("b", {}, counted(steps.count, "whole step")), each, when, longest, division));
  showParts("Of the time in whole steps:", steps.split, steps.whole_s);
}

function showParts(heading, parts, whole_s) {
  if (!parts.length) return;
  const bar = make("div", { className: "parts" });
  const line = make("p", {}, heading);
  parts.forEach((part) => {
    const [key, piece] = [make("i", { className: "key" }), make("span", { title: part.name })];
    key.style.background = piece.style.background = colourOfPart(part.name);
    piece.style.flexGrow = (1000 * part.time_s) / whole_s;
    bar.append(piece);
    line.append(" ", key, `${part.name} ${percent(part.time_s / whole_s)}`);
  });
  byId("split").append(line, bar);
}

// Columns after the first hold numbers, unless `classes` says otherwise.
function tableOf(caption, headings, rows, classes = []) {
  if (!rows.length) return "";
  const cell = (tag) => (text, index) =>
    make(tag, index && !classes[index] ? { className: "number" } : { className: classes[index] ?? "", title: text }, text);
  const lines = [headings.map(cell("th")), ...rows.map((row) => row.map(cell("td")))];
  return make("table", {}, make("caption", {}, caption), ...lines.map((cells) => make("tr", {}, ...cells)));
}

function totalsOf(caption, heading, totals) {
  const rowOf = ({ name, count, time_s }) => [name, count.toLocaleString("en"), duration(time_s), duration(time_s / count)];
  return tableOf(caption, [heading, "count", "in all", "mean"], totals.map(rowOf));
}

function treeOf(frames, runningOnly) {
  const nodes = frames.map(([, number, all, running, native]) => {
    const [name, file, line, isOwn] = functions[number];
    const value = runningOnly ? running + native : all;
    return { name: labelOf(name, file, line), title: name, file, line, isOwn, all, running, native, value, children: [] };
  });
  frames.forEach(([parent], place) => nodes[place].value && nodes[parent]?.children.push(nodes[place]));
  return nodes[0];
}

function colourOf({ data, highlight }) {
  if (highlight) return "#e879f9";
  const running = (data.running + data.native) / (data.value || 1);
  const [own, library] = FRAME_COLOURS[running >= 0.6 ? "running" : running >= 0.2 ? "both" : "waiting"];
  return data.isOwn ? own : library;
}

function showFlame() {
  const root = treeOf(flames[shownRole][byId("scope").value], byId("measure").value === "running");
  byId("flame").replaceChildren();
  byId("reset").disabled = true;
  byId("matches").textContent = "";
  chart = null;
  if (!root?.value) return byId("flame").append(make("p", { className: "quiet" }, "No stacks were recorded for this."));
  const tooltip = Object.assign(() => {}, {
    hide: hideTip,
    show(event, { data }) {
      const times = `${duration(data.running / 1e6)} running, ${duration((data.all - data.running) / 1e6)} waiting`;
      const place = data.file && `${data.file}:${data.line}`;
      const native = data.native && `native threads ran for ${duration(data.native / 1e6)} meanwhile`;
      const lines = [data.title, place, `${percent(data.value / root.value)} of the graph: ${times}`, native];
      showTip(event, lines.filter(Boolean).join("\n"));
    },
  });
  const matches = ({ name, file }, term) => term && `${name}\n${file}`.toLowerCase().includes(term.toLowerCase());
  const matching = (node, term) =>
    matches(node, term) ? node.value : node.children.reduce((sum, child) => sum + matching(child, term), 0);
  chart = d3
    .flamegraph()
    .width(byId("flame").clientWidth)
    .cellHeight(19)
    .inverted(true)
    .sort((one, other) => other.data.value - one.data.value)
    .minFrameSize(3)
    .transitionDuration(0)
    .resetHeightOnZoom(true)
    .tooltip(tooltip)
    .setColorMapper(colourOf)
    .setSearchMatch((node, term) => matches(node.data, term))
    .setSearchHandler(() => {
      const term = byId("search").value.trim();
      const share = matching(root, term) / root.value;
      byId("matches").textContent = term && (share ? `${rounded(100 * share)}% of the graph matches` : "No match");
    })
    .onClick((node) => (byId("reset").disabled = !node.parent));
  d3.select(byId("flame")).datum(root).call(chart);
  if (byId("search").value) search();
}

const search = () => chart?.search(byId("search").value.trim());

function whatAnIdleRoleDid(role) {
  const parts = [`${duration(role.time_s)} in all`];
  const [row] = [...role.by_self].sort((one, other) => other.self.waiting_s - one.self.waiting_s);
  if (row) parts.push(`waited in ${labelOf(row.name, row.file, row.line)}`);
  if (row && role.running_is_measured) parts.push(`ran for ${duration(cpuOf(role))}`);
  return parts.join("; ");
}

function showDetail() {
  if (!report.roles.length) return (byId("detail").hidden = true);
  report.roles.forEach((role, index) => {
    const label = role.processes > 1 ? `${role.role} (${role.processes})` : role.role;
    byId("roles").append(make("button", { title: role.role, hidden: role.idle, onclick: () => showRole(index) }, label));
    if (role.idle) byId("idle").append(make("p", {}, `Idle: ${label}: ${whatAnIdleRoleDid(role)}`));
  });
  byId("search").oninput = search;
  byId("scope").onchange = byId("measure").onchange = showFlame;
  byId("reset").onclick = () => chart.resetZoom();
  const running = report.roles.map((role) => (role.idle ? -1 : cpuOf(role)));
  const [first] = report.findings;
  showRole((first && roleOf(first)) ?? running.indexOf(Math.max(...running)));
}

function showGpus() {
  byId("gpus").hidden = !report.gpus.length;
  for (const gpu of report.gpus) {
    const { device, role, idle_s, time_s, kernels } = gpu;
    const idle =
      idle_s === null
        ? "idle time unknown, since some of its work was lost"
        : `idle ${percent(idle_s / (time_s || 1))} of ${duration(time_s)}`;
    const caption = `${device}${role ? ` of ${role}` : ""}${gpu.recent ? `, in ${gpu.recent.text}` : ""}: ${idle}`;
    byId("gpus").lastChild.append(totalsOf(caption, "kernel or copy", kernels), ...causesOf(gpu));
  }
}

function causesOf(gpu) {
  const isNear = (row) => row.near_s > (row.time_s + row.copy_s) / 2;
  const lineName = (row) => `${isNear(row) ? "near " : ""}${labelOf(row.name, row.file, row.line)}${row.source ? `: ${row.source}` : ""}`;
  const tables = [
    ["operator", gpu.by_operator, (row) => row.name],
    ["span", gpu.by_span, (row) => row.name],
    ["module", gpu.by_module, moduleName],
    [`${gpu.has_lines ? "line" : "function"}${gpu.lines_are_sampled ? " (from samples)" : ""}`, gpu.by_line, lineName],
  ];
  return tables.map(([kind, rows, nameOf]) => {
    const cells = rows.map((row) => [nameOf(row), duration(row.time_s), duration(row.copy_s)]);
    return tableOf(`${gpu.device}${gpu.role ? ` of ${gpu.role}` : ""}, by ${kind}`, ["launched by", "kernels", "copies"], cells);
  });
}

showHeader();
showFindings();
showTimeline();
showDetail();
showGpus();
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === drawnWidth) return;
  drawnWidth = innerWidth;
  showTicks();
  if (shownRole !== null) showFlame();
});
