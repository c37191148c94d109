// A series of pictures or texts: a slider over its steps, and what each run had logged by then.

const TINY = 200; // pixels, up to which a picture is enlarged without blur

function enlarge(image) {
  const dialog = byId("enlarged");
  dialog.replaceChildren(image.cloneNode());
  dialog.onclick = () => dialog.close();
  dialog.showModal();
}

function frameContent(frame) {
  if ("text" in frame) return element("pre", {}, frame.text);
  const image = element("img", { src: addressOf(frame), alt: `The picture of step ${frame.step}` });
  image.onload = () => image.classList.toggle("tiny", image.naturalHeight <= TINY || image.naturalWidth <= TINY);
  image.onclick = () => enlarge(image);
  return image;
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
    this.node.classList.toggle("large", panel.items.length > 4);
  }

  get isWide() {
    return this.panel.items.length > 2;
  }

  async draw() {
    const place = (item) => runsInOrder.indexOf(runs[item.run]);
    const items = this.shownItems.sort((a, b) => place(a) - place(b));
    this.steps = [...new Set(items.flatMap((item) => item.frames.map((frame) => frame.step)))].sort((a, b) => a - b);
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
    if (kept < logged) this.remark(`${numberText(kept)} of ${counted(logged, this.panel.kind)}.`);
    if (items.some((item) => item.frames.some((frame) => frame.reduced))) this.remark("Large pictures are scaled down and compressed.");
  }

  /** What the run logged on its latest step up to `step`. The caption names that step if it is an earlier one. */
  figure(item, step) {
    const run = runs[item.run];
    const latest = item.frames.findLast((frame) => frame.step <= step)?.step;
    const when = latest === undefined ? "none yet" : latest === step ? "" : `step ${numberText(latest)}`;
    const name = runs.length > 1 ? [dotOf(run), cutLabel(run.label)] : [];
    const caption = element("figcaption", {}, ...name, element("span", { className: "muted" }, when));
    return element("figure", {}, caption, ...item.frames.filter((frame) => frame.step === latest).map(frameContent));
  }
}
