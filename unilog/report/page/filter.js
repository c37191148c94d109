// The filter of runs: parts of their names, and conditions as `--where` takes them.

const CONDITION = /^(.+?)(<=|>=|==|!=|<|>|=)(.*)$/;
const FLOAT32 = 1e-7; // a setting that has been through float32 still equals what the user wrote

const plainName = (name) => name.toLowerCase().replaceAll("-", "_");
const numberIn = (cell) => (cell === null || String(cell).trim() === "" ? NaN : Number(INFINITIES.get(cell) ?? cell));

/** The column that a name means: by its whole name, else a setting by its end, else a series by another spelling. */
function columnNamed(word, columns) {
  const name = plainName(word).replace(/^(hparams|metrics|tags|fields)\./, "");
  const ofGroup = (group, spell) => (column) => column.group === group && spell(plainName(column.name));
  const tests = [
    (column) => [name, { name: "run", step: "steps" }[name]].includes(plainName(column.name)),
    ofGroup("hparam", (own) => own.endsWith(`.${name}`)),
    ofGroup("metric", (own) => own.replace("/", "_") === name || own === `train/${name}`),
    ofGroup("metric", (own) => own.endsWith(`/${name}`)),
  ];
  const found = tests.map((test) => columns.filter(test)).find((some) => some.length);
  if (!found) throw new Error(`The table has no column ${word}.`);
  if (new Set(found.map((column) => column.name)).size > 1) throw new Error(`${word} can mean ${found.map((column) => column.name).join(" or ")}.`);
  return found[0];
}

/** A test for runs. It throws for a condition that cannot mean what was typed. */
function conditionOf([, name, operator, text], columns) {
  const column = columnNamed(name, columns);
  const number = numberIn(text);
  if (text === "") return () => true;
  const needsNumber = "<>".includes(operator[0]) || column.cells.every((cell) => cell === null || typeof cell === "number");
  if (needsNumber && Number.isNaN(number) && !["none", "nan"].includes(text.toLowerCase())) throw new Error(`${name} is compared with a number, and ${text} is none.`);
  const glob = new RegExp(`^${text.replace(/[.+^${}()|[\]\\]/g, "\\$&").replaceAll(/\*+/g, ".*").replaceAll("?", ".")}$`, "i");
  return (run) => {
    const cell = column.cells[run.number];
    const own = numberIn(cell);
    const isEqual = glob.test(cell ?? "none") || own === number || (!Number.isInteger(own) && Math.abs(own - number) <= FLOAT32 * Math.abs(number));
    if (!"<>".includes(operator[0])) return isEqual !== (operator === "!=");
    return isEqual ? operator.endsWith("=") : operator[0] === "<" ? own < number : own > number;
  };
}

/** A word is a condition, or else a part of a run's name, id or status. */
function filterRuns(query) {
  const words = query.trim().replace(/\s*(<=|>=|==|!=|<|>|=)\s*/g, "$1").split(/\s+/);
  const shared = Object.entries(report.shared).map(([name, value]) => ({ group: "hparam", name, cells: runs.map(() => value) }));
  const mistakes = [];
  const tests = words.map((word) => {
    const isNamed = (run) => matcher(word)(`${run.label} ${run.id} ${run.status}`);
    try {
      return CONDITION.test(word) ? conditionOf(word.match(CONDITION), [...columns, ...shared]) : isNamed;
    } catch (mistake) {
      if (!runs.some(isNamed)) mistakes.push(mistake.message);
      return isNamed;
    }
  });
  for (const run of runs) run.matches = tests.every((test) => test(run));
  byId("filter-mistake").textContent = mistakes.join(" ");
  announce("change");
}
