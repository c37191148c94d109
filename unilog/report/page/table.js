// The sortable table of runs, and the fine print under it.

const GROUP_NAMES = { run: "", hparam: "Hyperparameters that differ", metric: "Last values", time: "" };
const INFINITIES = new Map([["+∞", Infinity], ["-∞", -Infinity]]);
const collator = new Intl.Collator("en", { numeric: true });

const isVoid = (cell) => cell === null || cell === "NaN";

/** Numbers come before texts. */
function compareCells(first, second) {
  const [a, b] = [first, second].map((cell) => INFINITIES.get(cell) ?? cell);
  if (typeof a === "number" && typeof b === "number") return Number(a > b) - Number(a < b);
  return Number(typeof b === "number") - Number(typeof a === "number") || collator.compare(String(a), String(b));
}

/** Runs without a value, or with NaN, come last either way. */
function sortRuns(column, descending) {
  runsInOrder.sort((first, second) => {
    const [a, b] = [first, second].map((run) => column.cells[run.number]);
    return isVoid(a) - isVoid(b) || compareCells(a, b) * (descending ? -1 : 1);
  });
  announce("order");
}

function tableColumns() {
  const of = (group, name, field, text) => ({ group, name, cells: runs.map((run) => run[field]), text });
  const columns = [
    of("run", "run", "label"),
    of("run", "status", "status"),
    ...report.columns,
    of("time", "duration", "seconds", durationText),
    of("time", "started", "started", dateText),
    of("time", "id", "id"),
  ];
  return columns.map((column, index) => ({
    ...column,
    isFirst: index > 0 && columns[index - 1].group !== column.group,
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
  if (column.group === "run" && column.name === "status") cell.classList.add(run.status);
  return styled(cell, column);
}

function headCell(column) {
  const button = cutText("button", column.name);
  const cell = element("th", { scope: "col" }, button);
  cell.onclick = () => {
    const descending = cell.getAttribute("aria-sort") === "ascending";
    for (const other of cell.parentElement.children) other.removeAttribute("aria-sort");
    cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
    sortRuns(column, descending);
  };
  return styled(cell, column);
}

function groupCells(columns) {
  const cells = [element("th")];
  for (const [index, column] of columns.slice(1).entries()) {
    if (index === 0 || column.isFirst) cells.push(element("th", { className: index ? "first" : "" }, GROUP_NAMES[column.group]));
    else cells.at(-1).colSpan += 1;
  }
  return cells;
}

function setUpTable() {
  const columns = tableColumns();
  const rows = runs.map((run) => {
    const cells = columns.slice(1).map((column) => bodyCell(column, run));
    return runRow(run, (label) => element("tr", {}, element("th", { scope: "row" }, label), ...cells));
  });
  const head = element("thead", {}, element("tr", {}, ...groupCells(columns)), element("tr", {}, ...columns.map(headCell)));
  const body = element("tbody");
  byId("table").append(element("table", {}, head, body));
  events.addEventListener("order", () => body.append(...runsInOrder.map((run) => rows[run.number])));
}

function setUpFinePrint() {
  const shared = Object.entries(report.shared);
  const box = byId("shared");
  box.hidden = !shared.length;
  box.open = runs.length === 1 && shared.length <= 12;
  box.firstChild.textContent = counted(shared.length, "hyperparameter") + (runs.length > 1 ? " that all runs share" : "");
  box.lastChild.append(...shared.map(([name, value]) => element("div", {}, cutText("dt", name), cutText("dd", value))));
  byId("notes").hidden = !report.notes.length;
  byId("notes").lastChild.append(...report.notes.map((note) => element("li", {}, note)));
}
