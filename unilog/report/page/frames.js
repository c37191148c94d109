// A series of pictures, tables or texts: a slider over its steps, and what each run had logged by then.

const TINY = 200; // pixels, up to which a picture is enlarged without blur
const NOUNS = { result: "picture" };

function enlarge(image, caption) {
  const dialog = byId("enlarged");
  dialog.replaceChildren(image.cloneNode(), element("p", { dir: "auto" }, caption));
  dialog.onclick = () => dialog.close();
  dialog.showModal();
}

/** `origin` says which series and run it is of. */
function pictureOf(frame, origin) {
  const image = element("img", { src: addressOf(frame), alt: frame.caption ?? `The picture of step ${frame.step}` });
  image.onload = () => image.classList.toggle("tiny", image.naturalHeight <= TINY || image.naturalWidth <= TINY);
  image.onclick = () => enlarge(image, [...origin, `step ${numberText(frame.step)}`, frame.caption].filter(Boolean).join(" · "));
  return image;
}

function sheetOf(frame, origin) {
  function cell(value) {
    if (typeof value === "number") return element("td", { className: "number", title: value }, numberText(value));
    return element("td", { dir: "auto" }, value?.size ? pictureOf(value, origin) : String(value ?? ""));
  }
  const head = element("thead", {}, element("tr", {}, ...frame.columns.map((name) => element("th", { dir: "auto" }, name))));
  const body = element("tbody", {}, ...frame.rows.map((row) => element("tr", {}, ...row.map(cell))));
  return element("div", { className: "sheet" }, element("table", {}, head, body));
}

function frameContent(frame, origin) {
  const remark = (text) => (text ? [element("p", { className: "remarks", dir: "auto" }, text)] : []);
  if ("text" in frame) return [element("pre", { dir: "auto" }, frame.text), ...remark(frame.is_cut && "Cut short.")];
  if (!("rows" in frame)) return [pictureOf(frame, origin), ...remark(frame.caption)];
  return [sheetOf(frame, origin), ...remark(frame.rows.length < frame.logged && `The first ${frame.rows.length} of ${counted(frame.logged, "row")}.`)];
}

/** The steps to show. Where runs are thinned, it leaves out those that one has and another has lost. */
function commonSteps(items) {
  const sets = items.map((item) => new Set(item.frames.map((frame) => frame.step)));
  const all = [...new Set(sets.flatMap((steps) => [...steps]))].sort((a, b) => a - b);
  const isLost = (step) => items.some(({ frames, logged }, i) => frames.length < logged && !sets[i].has(step) && step > frames[0].step && step < frames.at(-1).step);
  const common = all.filter((step) => !isLost(step));
  return common.length >= all.length / (4 * items.length) && common.length > 2 ? common : all;
}

class FramesCard extends Card {
  constructor(panel) {
    super(panel);
    /** The slider's step, or null for the last. */
    this.step = null;
    this.steps = [];
    this.slider = element("input", { type: "range", min: 0, ariaLabel: "Step" });
    this.slider.oninput = () => {
      this.step = this.steps[this.slider.valueAsNumber];
      this.refresh();
    };
    this.label = element("output");
    this.frames = element("div", { className: `frames ${panel.kind}` });
    if (panel.items.length) this.body.append(element("label", { className: "stepper" }, this.slider, this.label), this.frames);
    this.node.classList.toggle("large", panel.items.length > ({ table: 1, result: 1 }[panel.kind] ?? 4));
  }

  get isWide() {
    return this.panel.items.length > 2;
  }

  async draw() {
    const place = (item) => runsInOrder.indexOf(runs[item.run]);
    const items = this.shownItems.sort((a, b) => place(a) - place(b));
    this.steps = commonSteps(items);
    this.body.hidden = !items.length;
    if (!items.length) return;

    const index = Math.max(0, this.steps.findLastIndex((step) => step <= (this.step ?? Infinity)));
    const step = this.steps[index];
    this.slider.max = this.steps.length - 1;
    this.slider.value = index;
    this.slider.hidden = this.steps.length === 1;
    this.label.textContent = `step ${numberText(step)}`;
    const figures = items.map((item) => this.figure(item, step));
    await Promise.allSettled(figures.flatMap((figure) => [...figure.querySelectorAll("img")].map((image) => image.decode())));
    this.frames.replaceChildren(...figures);

    const kept = items.reduce((sum, item) => sum + item.frames.length, 0);
    const logged = items.reduce((sum, item) => sum + item.logged, 0);
    if (kept < logged) this.remark(`${numberText(kept)} of ${counted(logged, NOUNS[this.panel.kind] ?? this.panel.kind)}.`);
    if (items.some((item) => item.frames.some((frame) => frame.reduced))) this.remark("Large pictures are scaled down and compressed.");
  }

  /** What the run logged on its latest step up to `step`. The caption names that step if it is an earlier one. */
  figure(item, step) {
    const run = runs[item.run];
    const latest = item.frames.findLast((frame) => frame.step <= step)?.step;
    const when = latest === undefined ? "none yet" : latest === step ? "" : `step ${numberText(latest)}`;
    const name = runs.length > 1 ? [dotOf(run), runName(run)] : [];
    const caption = element("figcaption", {}, ...name, element("span", { className: "muted" }, when));
    return element("figure", {}, caption, ...item.frames.filter((frame) => frame.step === latest).flatMap((frame) => frameContent(frame, [this.panel.title, run.label])));
  }
}
