// The runs: their order, their colours, which are switched on, and the list of them at the side.

const PALETTE = [
  "#2f6fde", "#f08a24", "#25a05a", "#e0434c", "#8e5fd3", "#16b1c4",
  "#e56bb5", "#96613d", "#a3b02a", "#66738c", "#f2c12e", "#0f766e",
];
const TOP = 5;

const shortLabels = distinctParts(report.runs.map((run) => run.label));
const runs = report.runs.map((run, number) => ({ ...run, number, short: shortLabels[number], on: true, matches: true }));
const runsInOrder = [...runs];
/** Says "change" when the charts are out of date, "order" after sorting, and "focus" when the pointer is on a run. */
const events = new EventTarget();
const announce = (what, detail) => events.dispatchEvent(new CustomEvent(what, { detail }));
const isShown = (run) => run.on && run.matches;
const settingColumns = report.columns.filter((column) => column.group === "hparam" || column.name === "group");

/** Hues a golden angle apart, so that neighbours differ however many there are. */
function distinctColour(index) {
  return PALETTE[index] ?? `hsl(${Math.round(index * 137.508) % 360}, ${[62, 45][index % 2]}%, ${[38, 58, 47][index % 3]}%)`;
}

function rampColour(share) {
  return `hsl(${Math.round(265 - 240 * share)}, 68%, ${Math.round(52 - 10 * Math.sin(Math.PI * share))}%)`;
}

/** The column whose values give the colours, or null while each run has its own. */
let colouredBy = null;

/** Few runs of many get the palette's colours, which lie furthest apart. Returns the key, for a column. */
function colourRuns() {
  const column = colouredBy;
  const values = column ? [...new Set(column.cells)].sort(compareCells) : [];
  const isRamp = values.length > 2 && values.every((value) => typeof value === "number");
  const colourOf = (index) => (isRamp ? rampColour(index / (values.length - 1)) : distinctColour(index));
  const shown = runs.filter(isShown);
  const isFew = shown.length <= PALETTE.length && runs.length > PALETTE.length;
  for (const run of runs) {
    const own = isFew && isShown(run) ? shown.indexOf(run) : run.number;
    run.colour = colourOf(column ? values.indexOf(column.cells[run.number]) : own);
    run.note = column ? `${column.name} = ${column.cells[run.number] ?? "none"}` : "";
  }
  const isListed = (index) => values.length <= PALETTE.length || !isRamp || index % Math.ceil(values.length / 6) === 0 || index === values.length - 1;
  return values.map((value, index) => ({ colour: colourOf(index), short: String(value ?? "none") })).filter((_, index) => isListed(index));
}

/** Coloured dots with their names. Each entry is a run, or has a `colour` and a `short` name as one does. */
function keyOf(entries) {
  return entries.map((entry) => element("span", {}, dotOf(entry), nameText("span", entry.short, entry.label)));
}

const runName = (run) => nameText("span", run.short, run.label);

function dotOf(run) {
  const dot = element("span", { className: "dot" });
  dot.style.setProperty("--run", run.colour);
  return dot;
}

function switchRuns(isOn) {
  for (const run of runs) run.on = isOn(run);
  announce("change");
}

/** A row of the list or the table. `build` makes it around the run's switch. */
function runRow(run, build) {
  const box = element("input", { type: "checkbox", checked: true });
  const dot = dotOf(run);
  const row = build(element("label", {}, box, dot, runName(run)));
  box.onchange = () => switchRuns((other) => (other === run ? box.checked : other.on));
  row.onpointerenter = () => announce("focus", run);
  row.onpointerleave = () => announce("focus", null);
  events.addEventListener("change", () => {
    box.checked = run.on;
    dot.style.setProperty("--run", run.colour);
    dot.title = run.note;
    row.hidden = !run.matches;
    row.classList.toggle("off", !run.on);
  });
  return row;
}

function setUpSidebar() {
  byId("sidebar").hidden = runs.length === 1;
  events.addEventListener("change", () => byId("colour-key").replaceChildren(...keyOf(colourRuns()))); // before all that use the colours
  const rows = runs.map((run) => {
    const only = element("button", { onclick: () => switchRuns((other) => other === run) }, "only");
    return runRow(run, (label) => element("li", {}, label, only));
  });
  events.addEventListener("order", () => byId("run-list").append(...runsInOrder.map((run) => rows[run.number])));
  events.addEventListener("change", () => {
    byId("run-count").textContent = `${runs.filter(isShown).length} of ${runs.length} shown`;
  });

  byId("run-filter").oninput = (event) => filterRuns(event.target.value);
  byId("run-filter").placeholder = settingColumns.length ? "A name, or as lr<0.01" : "Filter by name";
  byId("show-all").onclick = () => switchRuns(() => true);
  byId("show-none").onclick = () => switchRuns(() => false);
  byId("show-top").hidden = runs.length <= TOP;
  byId("show-top").onclick = () => {
    const top = runsInOrder.filter((run) => run.matches).slice(0, TOP);
    switchRuns((run) => top.includes(run));
  };

  const choice = byId("colour-by");
  choice.parentElement.hidden = !settingColumns.length;
  choice.append(...["run", ...settingColumns.map((column) => column.name)].map((name) => new Option(name)));
  choice.onchange = () => {
    colouredBy = settingColumns[choice.selectedIndex - 1] ?? null;
    announce("change");
  };
}
