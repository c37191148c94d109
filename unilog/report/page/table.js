// The sortable table of runs, and the fine print under it.

const GROUP_NAMES = { run: "", hparam: "Hyperparameters that differ", metric: "", time: "" };
const INFINITIES = new Map([["+∞", Infinity], ["-∞", -Infinity]]);
const collator = new Intl.Collator("en", { numeric: true });

const SIGNS = { fork: "⑂", resume: "↺", rewind: "↺", incident: "⚠" };
const TOLD = { fork: () => "fork", resume: (count) => counted(count, "resume"), rewind: (count) => counted(count, "rewind"), incident: (count) => counted(count, "incident") };

const columns = tableColumns();
/** Which of a series' values the table shows. */
let reading = "last";
let sortedBy = null;

const isVoid = (cell) => cell === null || cell === "NaN";

/** Numbers come before texts. */
function compareCells(first, second) {
  const [a, b] = [first, second].map((cell) => INFINITIES.get(cell) ?? cell);
  if (typeof a === "number" && typeof b === "number") return Number(a > b) - Number(a < b);
  return Number(typeof b === "number") - Number(typeof a === "number") || collator.compare(String(a), String(b));
}

/** Runs without a value, or with NaN, come last either way. */
function sortRuns(column, descending) {
  sortedBy = column;
  for (const other of columns) other.head.removeAttribute("aria-sort");
  column.head.setAttribute("aria-sort", descending ? "descending" : "ascending");
  runsInOrder.sort((first, second) => {
    const [a, b] = [first, second].map((run) => column.cells[run.number]);
    return isVoid(a) - isVoid(b) || compareCells(a, b) * (descending ? -1 : 1);
  });
  announce("order");
}

function tableColumns() {
  const of = (group, name, field, text) => ({ group, name, cells: runs.map((run) => run[field]), text });
  const all = [
    of("run", "run", "label"),
    of("run", "status", "status"),
    ...report.columns,
    of("time", "duration", "seconds", durationText),
    of("time", "started", "started", dateText),
    of("time", "id", "id"),
  ];
  return all.map((column, index) => ({
    ...column,
    isFirst: index > 0 && all[index - 1].group !== column.group,
    isNumber: column.group === "metric" || column.cells.every((cell) => cell === null || typeof cell === "number"),
  }));
}

function styled(cell, column) {
  cell.classList.toggle("number", column.isNumber);
  cell.classList.toggle("first", column.isFirst);
  return cell;
}

function bodyCell(column, run) {
  const value = column.cells[run.number];
  const cell = cutText("td", String(value ?? ""));
  if (column.text) {
    cell.textContent = cell.title = column.text(value);
  } else if (typeof value === "number" && (column.group !== "hparam" || !Number.isInteger(value))) {
    cell.textContent = numberText(value, column.group === "hparam" ? 6 : 4);
  }
  if (column.group === "metric" && typeof value === "string") cell.classList.add("bad");
  if (column.group === "run" && column.name === "status") {
    cell.classList.add(run.status);
    const counts = Object.keys(TOLD).map((kind) => [kind, run.story.filter((one) => one.kind === kind).length]);
    const told = counts.filter(([, count]) => count).map(([kind, count]) => TOLD[kind](count));
    if (told.length) cell.append(element("span", { className: "muted" }, ` · ${told.join(", ")}`));
    cell.title = run.story.map((one) => one.text).join("\n");
  }
  const step = column.readings?.[reading].steps[run.number] ?? null;
  if (step !== null) cell.title += ` at step ${numberText(step)}`;
  if (step !== null && reading !== "last") cell.append(element("small", { className: "muted" }, ` at ${numberText(step)}`));
  return styled(cell, column);
}

/** A series is sorted with its best first. */
const isHighestFirst = (column) => column.group === "metric" && (column.best ?? { highest: "max" }[reading]) === "max";

function headCell(column) {
  column.head = element("th", { scope: "col" }, nameText("button", column.name));
  column.head.onclick = () => {
    const order = column.head.getAttribute("aria-sort");
    sortRuns(column, order ? order === "ascending" : isHighestFirst(column));
  };
  return styled(column.head, column);
}

function readingChoice(fill) {
  const choice = element("select", { id: "reading", ariaLabel: "Which values" }, ...["Last", "Highest", "Lowest"].map((word) => new Option(`${word} values`, word.toLowerCase())));
  choice.onchange = () => {
    reading = choice.value;
    for (const column of columns) column.cells = column.readings?.[reading].cells ?? column.cells;
    fill();
    if (sortedBy?.group === "metric") sortRuns(sortedBy, isHighestFirst(sortedBy));
  };
  return choice;
}

function groupCells(choice) {
  const cells = [element("th")];
  for (const [index, column] of columns.slice(1).entries()) {
    const name = column.group === "metric" ? choice : GROUP_NAMES[column.group];
    if (index === 0 || column.isFirst) cells.push(element("th", { className: index ? "first" : "" }, name));
    else cells.at(-1).colSpan += 1;
  }
  return cells;
}

function setUpTable() {
  const rows = runs.map((run) => runRow(run, (label) => element("tr", {}, element("th", { scope: "row" }, label))));
  function fill() {
    for (const run of runs) rows[run.number].replaceChildren(rows[run.number].firstChild, ...columns.slice(1).map((column) => bodyCell(column, run)));
  }
  fill();
  const head = element("thead", {}, element("tr", {}, ...groupCells(readingChoice(fill))), element("tr", {}, ...columns.map(headCell)));
  const body = element("tbody");
  byId("table").append(element("table", {}, head, body));
  events.addEventListener("order", () => body.append(...runsInOrder.map((run) => rows[run.number])));
}

/** The stories of the runs that are switched on. */
function setUpStories() {
  const box = byId("stories");
  const all = runs.flatMap((run) => run.story);
  box.open = all.length <= 12;
  events.addEventListener("change", () => {
    const told = runs.filter(isShown).flatMap((run) => run.story.map((one) => {
      const who = runs.length > 1 ? [element("b", {}, element("bdi", {}, run.short), ": ")] : [];
      return element("li", {}, element("span", { className: "sign" }, SIGNS[one.kind]), ...who, one.text);
    }));
    box.hidden = !told.length;
    box.lastChild.replaceChildren(...told);
  });
}

function setUpFinePrint() {
  const shared = Object.entries(report.shared);
  const box = byId("shared");
  box.hidden = !shared.length;
  box.open = runs.length === 1 && shared.length <= 12;
  box.firstChild.textContent = counted(shared.length, "hyperparameter") + (runs.length > 1 ? " that all runs share" : "");
  box.lastChild.append(...shared.map(([name, value]) => element("div", {}, cutText("dt", name), cutText("dd", value))));
  byId("axis-remark").textContent = report.axis_remark ?? "";
  byId("notes").hidden = !report.notes.length;
  byId("notes").open = report.notes.some((note) => note.startsWith("Runs "));
  byId("notes").lastChild.append(...report.notes.map((note) => element("li", {}, note)));
}
