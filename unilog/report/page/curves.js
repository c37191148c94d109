// A metric's card: its phases, for all runs that are switched on.

const PHASE_NAMES = { train: "train", train_epoch: "epoch mean", val: "val", test: "test" };
const PHASE_ORDER = Object.keys(PHASE_NAMES);
const FEW_POINTS = 40; // up to which each gets a marker, and none is smoothed
const FEW_RUNS = 5; // up to which each gets a remark
const MARKS_ACROSS = 36;
const MOST_MARKS = 40; // of the runs' stories, on one chart
const EDGE_SIGNS = { NaN: "✕", "+∞": "▲", "-∞": "▼" };

const isEvaluation = (line) => line.phase === "val" || line.phase === "test";

/** How many forks lead to a run. Those are drawn beneath their parents, so that each is seen to branch off. */
function generationOf(run, most = runs.length) {
  return run.parent === undefined || !most ? 0 : 1 + generationOf(runs[run.parent], most - 1);
}

/** One run is told apart by phase, and several by run. */
function lineColour(run, phase) {
  return runs.length > 1 ? run.colour : PALETTE[{ val: 1, test: 2 }[phase] ?? 0];
}

/** A centred mean over `share` of the points. It narrows at the ends, so it neither lags nor bends them. */
function movingMean(values, share) {
  const reach = Math.round((values.length * share) / 2);
  return values.map((value, middle) => {
    const half = Math.min(reach, middle, values.length - 1 - middle);
    let sum = 0;
    let count = 0;
    for (let i = middle - half; i <= middle + half; i++) {
      if (Number.isFinite(values[i])) {
        sum += values[i];
        count += 1;
      }
    }
    return Number.isFinite(value) ? sum / count : NaN;
  });
}

/** The range of a y axis for sorted heights. With `clip`, it leaves out what lies far from most of them. */
function heightRange(heights, clip) {
  if (!heights.length) return [0, 1];
  const [low, lower, upper, high] = [0, 0.1, 0.9, 1].map((share) => heights[Math.round(share * (heights.length - 1))]);
  const reach = clip && upper > lower ? 1.5 * (upper - lower) : Infinity;
  const within = heights.filter((height) => height >= lower - reach && height <= upper + reach);
  return padded(within[0] ?? low, within.at(-1) ?? high, 0.06);
}

/** Without the positions whose marks would cover others, on an axis that is `span` long. The last one stays. */
function spaced(positions, span) {
  let last = -Infinity;
  return positions.filter((position, i) => {
    const isApart = Math.abs(position - last) >= span / MARKS_ACROSS || i === positions.length - 1;
    last = isApart ? position : last;
    return isApart;
  });
}

class CurveCard extends ChartCard {
  constructor(panel) {
    const hasOwnCounter = panel.title.startsWith("val_batch/");
    super(panel, hasOwnCounter ? "batch" : panel.x ?? report.x);
    /** Holds the zoom of the x axis. */
    this.zoomed = hasOwnCounter || panel.x ? { zoom: null } : view;
    this.key = element("div", { className: "key" });
    this.body.append(this.key);
    this.heights = null;
    this.log = view.log;
    this.drawn = [];
    if (panel.items.length) this.addButton("log", () => this.log, () => this.setLog(!this.log));
    events.addEventListener("log", () => this.setLog(view.log));
    events.addEventListener("focus", ({ detail }) => this.focus(detail));
  }

  get lines() {
    return this.shownItems.filter((line) => !view.hiddenPhases.has(line.phase));
  }

  get isWide() {
    const lines = this.panel.items.filter((line) => !view.hiddenPhases.has(line.phase));
    return view.beside && lines.some(isEvaluation) && !lines.every(isEvaluation);
  }

  setLog(log) {
    this.log = log;
    this.heights = null;
  }

  canDraw(value) {
    return Math.abs(value) < DRAWABLE && (!this.log || value > 0);
  }

  async draw() {
    const lines = this.lines.sort((a, b) => PHASE_ORDER.indexOf(a.phase) - PHASE_ORDER.indexOf(b.phase) || generationOf(runs[b.run]) - generationOf(runs[a.run]));
    const shown = [...new Set(lines.map((line) => line.run))].sort((a, b) => a - b).map((number) => runs[number]);
    this.key.replaceChildren(...keyOf(runs.length > 1 && shown.length <= PALETTE.length / 2 ? shown : []));
    this.drawn = lines.flatMap((line) => this.tracesOf(line, lines));
    const marks = this.zoomed === view ? this.marksOf(shown) : [];
    const heights = this.heightsInSight();
    const range = this.heights ?? heightRange(heights, view.clip);
    const x = { range: [...(this.zoomed.zoom ?? this.extent())], showline: true, nticks: Math.max(3, Math.floor(this.chart.clientWidth / (this.isWide ? 170 : 70))) };
    const layout = {
      xaxis: axis({ ...x, domain: [0, this.isWide ? 0.475 : 1] }),
      yaxis: valueAxis({ type: this.log ? "log" : "linear", range: [...range], visible: heights.length > 0, ...this.logTicks(range) }),
      yaxis2: EDGE_AXIS,
      annotations: [...(this.isWide ? this.sideNames(lines) : []), ...marks.map(({ sign }) => sign)],
      shapes: marks.map(({ rule }) => rule),
    };
    if (this.isWide) layout.xaxis2 = axis({ ...x, range: [...x.range], domain: [0.525, 1], anchor: "y", matches: "x" });
    await this.plot(this.drawn.map(({ trace, line }, index) => ({ ...trace, uid: `-${index}-run${line.run}` })), layout);
    this.explain(lines, this.heights ? 0 : heights.filter((height) => height < range[0] || height > range[1]).length);
  }

  /** A rule and a sign where a run was forked, resumed or had an incident. */
  marksOf(shown) {
    const [from, to] = this.zoomed.zoom ?? this.extent();
    const all = shown.flatMap((run) => run.story.map((one) => ({ x: one.x ?? 0, kind: one.kind, colour: one.kind === "incident" ? themeColour("bad") : lineColour(run, "train") })));
    const inSight = all.filter(({ x }) => x >= from && x <= to);
    return (inSight.length > MOST_MARKS ? [] : inSight).map(({ x, kind, colour }) => ({
      rule: { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below", opacity: 0.7, line: { color: colour, width: 1, dash: "dot" } },
      sign: { x, yref: "paper", y: 1, yanchor: "top", xanchor: "left", showarrow: false, text: `${SIGNS[kind]} ${inSight.length <= 6 ? kind : ""}`, font: { color: colour } },
    }));
  }

  /** Plotly would write the ticks between powers of ten as lone digits. */
  logTicks([low, high]) {
    return this.log ? { minorloglabels: "complete", ...(high - low > 1 && high - low < 3 ? { dtick: "D2" } : {}) } : {};
  }

  sideNames(lines) {
    const evaluated = [...new Set(lines.filter(isEvaluation).map((line) => line.phase))].sort().reverse();
    const place = { xref: "paper", yref: "paper", y: 1, yanchor: "bottom", xanchor: "left", showarrow: false };
    return [{ ...place, x: 0, text: "train" }, { ...place, x: 0.525, text: evaluated.join(" and ") }];
  }

  /** Each trace with its line, and with `what` its values are if they are not the logged ones. */
  tracesOf(line, lines) {
    const { x, y } = pointsOf(line.points);
    const colour = lineColour(runs[line.run], line.phase);
    const xaxis = this.isWide && isEvaluation(line) ? "x2" : "x";
    const isTraining = line.phase === "train" || line.phase === "";
    const isSmoothed = view.smooth > 0 && isTraining && line.logged > FEW_POINTS;
    const isCovered = lines.some((other) => other.phase === "train_epoch" || (isEvaluation(other) && !this.isWide));
    const trace = { ...this.curve(x, y, colour, line), xaxis };
    if (isTraining && line.logged > FEW_POINTS) trace.opacity = isSmoothed ? 0.45 : isCovered ? (runs.length > 3 ? 0.25 : 0.4) : 0.85;
    if (isSmoothed) trace.line.width = 0.8;
    const found = [{ line, trace }];
    if (isSmoothed) {
      const source = pointsOf(line.means ?? line.points); // the mean of thinned points would be that of the extremes
      const smooth = this.curve(source.x, movingMean(source.y, view.smooth), colour, line);
      found.push({ line, what: "smoothed", trace: { ...smooth, xaxis, line: { color: colour, width: 2 } } });
    }
    const [from, to] = this.zoomed.zoom ?? [x[0], x.at(-1)];
    for (const { what } of line.not_finite ?? []) {
      const at = Array.from(x).filter((_, i) => !Number.isFinite(y[i]) && numberText(y[i]) === what);
      found.push({ line, edge: what, trace: { ...edgeMarks(spaced(at, to - from), what, colour), xaxis } });
    }
    return found;
  }

  /** It has a gap at each value that cannot be drawn, and a marker on each point that is alone between gaps. */
  curve(x, values, colour, { phase }) {
    const y = Array.from(values, (value) => (this.canDraw(value) ? value : null));
    const isAlone = y.map((value, i) => value !== null && (y[i - 1] ?? y[i + 1] ?? null) === null);
    const isDashed = phase === "val" && runs.length > 1 && !view.beside;
    const isMarked = phase === "val" && y.length <= FEW_POINTS && runs.length <= 3;
    const width = phase === "train" || phase === "" ? 1.2 : 1.7;
    const dash = isDashed ? "6px,3px" : "solid";
    const trace = { x: Array.from(x), y, mode: "lines", line: { color: colour, width, dash } };
    const marker = { color: colour, size: 5, line: { width: 0 }, opacity: 1 };
    if (phase === "test") return { ...trace, mode: "lines+markers", marker: { ...marker, symbol: "diamond", size: 8 } };
    if (isMarked) return { ...trace, mode: "lines+markers", marker };
    if (!isAlone.includes(true)) return trace;
    return { ...trace, mode: "lines+markers", marker: { ...marker, size: isAlone.map((alone) => (alone ? 5 : 0)) } };
  }

  extent() {
    const ends = this.drawn.flatMap(({ trace: { x } }) => [x.reduce((a, b) => Math.min(a, b)), x.reduce((a, b) => Math.max(a, b))]);
    return ends.length ? padded(Math.min(...ends), Math.max(...ends), 0.02) : [0, 1];
  }

  /** Sorted, in the axis' own units. A curve with no point in the zoomed stretch counts with those around it. */
  heightsInSight() {
    const [from, to] = this.zoomed.zoom ?? [-Infinity, Infinity];
    const values = this.drawn.filter(({ edge }) => !edge).flatMap(({ trace: { x, y } }) => {
      const inside = y.filter((_, i) => x[i] >= from && x[i] <= to);
      const after = x.findIndex((position) => position > to);
      return (inside.length > 1 || after < 1 ? inside : y.slice(Math.max(0, after - 2), after + 1)).filter((value) => value !== null);
    });
    return Float64Array.from(this.log ? values.map(Math.log10) : values).sort();
  }

  explain(lines, clipped) {
    for (const [what, sign] of Object.entries(EDGE_SIGNS)) {
      const found = lines.flatMap((line) => (line.not_finite ?? []).filter((one) => one.what === what).map((one) => ({ ...one, line })));
      const numbers = [...new Set(found.map((one) => one.line.run))];
      for (const number of numbers.slice(0, FEW_RUNS)) {
        const own = found.filter((one) => one.line.run === number);
        const count = own.reduce((sum, one) => sum + one.count, 0);
        const first = numberText(Math.min(...own.map((one) => one.first)), 7);
        this.remark(`${sign} ${what} at ${counted(count, "point")}${runs.length > 1 ? ` in ${runs[number].short}` : ""}, first at ${this.axisName} ${first}.`, "bad");
      }
      if (numbers.length > FEW_RUNS) this.remark(`${sign} ${what} in ${counted(numbers.length - FEW_RUNS, "more run")}.`, "bad");
    }
    const values = lines.map((line) => pointsOf(line.points).y);
    if (this.log && values.some((y) => y.some((value) => value <= 0 && Number.isFinite(value)))) {
      this.remark("Values of 0 or less are gaps on a log scale.", "bad");
    }
    if (values.some((y) => y.some((value) => Number.isFinite(value) && Math.abs(value) >= DRAWABLE))) {
      this.remark(`Values beyond ${DRAWABLE} are gaps.`, "bad");
    }
    if (clipped) this.remark(`Clipped: ${counted(clipped, "point")} outside the chart.`);
    const thinned = lines.filter((line) => line.means).sort((a, b) => b.logged - a.logged);
    if (thinned.length) {
      const [{ points, logged }] = thinned;
      this.remark(`Thinned to ${numberText(points.count)} of ${counted(logged, "point")}, with all spikes.`);
    }
  }

  hover(point, pointer) {
    const { line, what, edge } = this.drawn[point.curveNumber];
    const run = runs[line.run];
    const name = line.phase && !this.panel.title.startsWith(`${line.phase}/`) ? `${line.phase}/${this.panel.title}` : this.panel.title;
    const value = element("b", {}, edge ?? numberText(point.y, 7));
    const rows = [element("span", {}, `${name}${what ? `, ${what}` : ""}: `, value), ...this.placeRows(point.x, what || edge ? undefined : pointsOf(line.points).steps?.[point.pointNumber])];
    showTip(pointer, ...(runs.length > 1 ? [runHeading(run)] : []), ...rows, run.note);
  }

  tap(pointer) {
    let nearest = { distance: Infinity };
    for (const [curveNumber, { trace, edge }] of this.drawn.entries()) {
      for (const [pointNumber, y] of edge ? [] : trace.y.entries()) {
        if (y === null) continue;
        const [left, top] = this.pixelOf(trace.x[pointNumber], y, trace.xaxis);
        const distance = Math.hypot(3 * (left - pointer.clientX), top - pointer.clientY);
        if (distance < nearest.distance) nearest = { distance, curveNumber, pointNumber, x: trace.x[pointNumber], y };
      }
    }
    if (nearest.distance < Infinity) this.hover(nearest, pointer);
  }

  focus(run) {
    const isDrawn = Boolean(run) && this.drawn.some(({ line }) => line.run === run.number);
    this.chart.classList.toggle("focusing", isDrawn && runs.length > 1);
    for (const trace of isDrawn ? this.chart.querySelectorAll(".scatterlayer .trace") : []) {
      trace.classList.toggle("focused", [...trace.classList].some((name) => name.endsWith(`-run${run.number}`)));
    }
  }

  zoom(x, y) {
    this.zoomed.zoom = x ?? this.zoomed.zoom;
    this.heights = y;
    announce("change");
  }

  resetZoom() {
    this.zoomed.zoom = null;
    this.heights = null;
  }
}
