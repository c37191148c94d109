// What all cards share: their frame, the settings of the toolbar, and the look of a chart.

const CHART_CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, showAxisRangeEntryBoxes: false };
const IS_TOUCHED = matchMedia("(pointer: coarse)").matches; // a finger scrolls the page, and a tap shows a value
const NARROW = 700; // pixels, below which two charts do not fit side by side
const DRAWABLE = 1e300; // Plotly drops larger numbers

const view = {
  log: false,
  clip: false,
  beside: runs.length > 3 && innerWidth > NARROW,
  smooth: 0,
  hiddenPhases: new Set(),
  /** The stretch of the x axis to which all curves are zoomed. */
  zoom: null,
  /** The number of the run whose histograms are drawn. */
  histogramsOf: 0,
};

/** A panel on the page. A subclass has `draw`, which is called when the card is in sight and out of date. */
class Card {
  constructor(panel) {
    this.panel = panel;
    this.isStale = true;
    this.buttons = new Map();
    this.heading = element("div", { className: "heading" }, nameText("h3", panel.title));
    this.body = element("div");
    this.remarks = element("div", { className: "remarks" });
    this.node = element("article", { className: `card box ${panel.kind}` }, this.heading, this.body, this.remarks);
    if (panel.items.length) {
      this.addButton("large", () => this.node.classList.contains("large"), () => this.node.classList.toggle("large"));
    }
  }

  get shownItems() {
    return this.panel.items.filter((item) => isShown(runs[item.run]));
  }

  /** Whether it takes two columns. */
  get isWide() {
    return false;
  }

  addButton(text, isPressed, press) {
    const button = element("button", {}, text);
    button.onclick = () => {
      press();
      this.refresh();
    };
    this.buttons.set(button, isPressed);
    this.heading.firstChild.after(button);
  }

  refresh() {
    this.isStale = true;
    announce("stale");
  }

  async update() {
    this.isStale = false;
    this.remarks.replaceChildren();
    for (const [button, isPressed] of this.buttons) button.setAttribute("aria-pressed", isPressed());
    if (this.panel.items.length) await this.draw();
    if (this.panel.items.length && !this.shownItems.length) this.remark("No run that has this is switched on.");
    const absent = this.panel.absent.map((run) => runs[run]).filter(isShown);
    if (absent.length) this.remark(`Left out of this file: ${listText(absent.map((run) => run.label))}.`, "bad");
  }

  remark(text, className = "") {
    this.remarks.append(element("p", { className }, text));
  }
}

/** A card with a Plotly chart. A subclass has `hover(point, pointer)`, `tap(pointer)`, `zoom(x, y)` and `resetZoom()`. */
class ChartCard extends Card {
  constructor(panel, axisName, axisRemark = "") {
    super(panel);
    this.axisName = axisName;
    this.chart = element("div", { className: "chart" });
    if (panel.items.length) this.body.append(this.chart, element("div", { className: "axis-name cut" }, axisName + axisRemark));
    this.chart.classList.toggle("touched", IS_TOUCHED);
    if (IS_TOUCHED) this.chart.onclick = (pointer) => this.chart.data && this.tap(pointer);
    events.addEventListener("reset", () => this.resetZoom());
    new ResizeObserver(() => {
      if (this.chart.clientWidth && this.chart.clientWidth !== this.chart.layout?.width) this.refresh();
    }).observe(this.chart);
  }

  async plot(traces, layout) {
    const isNew = !this.chart.data;
    const common = {
      width: this.chart.clientWidth,
      height: this.chart.clientHeight,
      margin: { l: 48, r: 6, t: 18, b: 22 },
      font: { family: getComputedStyle(document.body).fontFamily, size: 10.5, color: themeColour("muted") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      hovermode: "closest",
    };
    await Plotly.react(this.chart, traces.map((trace) => ({ hoverinfo: "none", ...trace })), { ...common, ...layout }, CHART_CONFIG);
    if (isNew) this.listen();
  }

  /** Where on the screen a point lies, on the x axis of that name. Plotly has no public name for that. */
  pixelOf(x, y, xaxis = "x") {
    const { left, top } = this.chart.getBoundingClientRect();
    const [across, up] = [this.chart._fullLayout[xaxis === "x2" ? "xaxis2" : "xaxis"], this.chart._fullLayout.yaxis];
    return [left + across._offset + across.d2p(x), top + up._offset + up.d2p(y)];
  }

  /** What the pointer is on, as rows of a tip. */
  placeRows(x, step) {
    return [`${this.axisName} ${numberText(x, 7)}`, ...(step === undefined || this.axisName === "step" ? [] : [`step ${numberText(step)}`])];
  }

  listen() {
    this.chart.on("plotly_hover", ({ points, event }) => this.hover(points[0], event));
    this.chart.on("plotly_unhover", hideTip);
    this.chart.on("plotly_doubleclick", () => announce("reset"));
    this.chart.on("plotly_relayout", (changed) => {
      const range = (axis) => (`${axis}.range[0]` in changed ? [0, 1].map((end) => changed[`${axis}.range[${end}]`]) : null);
      hideTip();
      this.zoom(range("xaxis") ?? range("xaxis2"), range("yaxis"));
    });
  }
}

function axis(settings) {
  const look = { gridcolor: themeColour("grid"), linecolor: themeColour("line"), zeroline: false, automargin: true };
  return { type: "linear", ticks: "", exponentformat: "SI", minexponent: 3, ...look, ...settings };
}

function valueAxis(settings) {
  return axis({ exponentformat: "e", minexponent: 4, ...settings });
}

/** Marks on an edge of a chart, for values that have no height. They lie on `EDGE_AXIS`. */
function edgeMarks(x, what, colour) {
  const symbol = { NaN: "x", "+∞": "triangle-up", "-∞": "triangle-down" }[what];
  const y = x.map(() => ({ NaN: 1, "+∞": 0.95, "-∞": 0 })[what]);
  return { x, y, yaxis: "y2", mode: "markers", cliponaxis: false, marker: { symbol, size: 8, color: colour } };
}

const EDGE_AXIS = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };

function padded(low, high, share) {
  const margin = (high - low) * share || Math.abs(high) * 0.1 || 1;
  return [low - margin, high + margin];
}

function runHeading(run) {
  return element("b", { className: "heading" }, dotOf(run), element("bdi", {}, run.label));
}
