// A series of histograms over time, for one run at a time: a column of shades for each, under its quantiles.

const ROWS = 72;
const QUANTILES = [0.05, 0.5, 0.95];

/** The share of a histogram's values that lies below each of the rising `levels`, as if even within a bin. */
function sharesBelow({ edges, counts, total }, levels) {
  let bin = 0;
  let below = 0;
  return levels.map((level) => {
    while (bin < counts.length && edges[bin + 1] <= level) below += counts[bin++];
    const within = bin < counts.length && level > edges[bin] ? (level - edges[bin]) / (edges[bin + 1] - edges[bin]) : 0;
    return total ? (below + within * (counts[bin] ?? 0)) / total : 0;
  });
}

function quantile({ edges, counts, total }, share) {
  let left = share * total;
  for (const [bin, count] of counts.entries()) {
    if (count && left <= count) return edges[bin] + ((edges[bin + 1] - edges[bin]) * left) / count;
    left -= count;
  }
  return null;
}

class HistogramCard extends ChartCard {
  constructor(panel) {
    super(panel, report.x, " · the lines are the median, 5% and 95%");
    this.steps = null;
    this.heights = null;
    this.choice = element("select", { ariaLabel: "Run", hidden: true });
    this.choice.onchange = () => {
      view.histogramsOf = Number(this.choice.value);
      announce("change");
    };
    this.heading.firstChild.after(this.choice);
  }

  async draw() {
    const items = this.shownItems;
    const item = items.find(({ run }) => run === view.histogramsOf) ?? items[0];
    this.choice.replaceChildren(...items.map(({ run }) => new Option(runs[run].short, run, false, run === item.run)));
    this.choice.hidden = runs.length === 1 || !item;
    this.body.hidden = !item;
    if (!item) return;

    this.run = runs[item.run];
    this.histograms = histogramsOf(item);
    const range = this.heights ?? this.extent();
    const steps = this.histograms.map((histogram) => histogram.x);
    const isEmpty = this.histograms.every((histogram) => !histogram.total);
    const notFinite = this.histograms.filter((histogram) => histogram.notFinite);
    const quantiles = QUANTILES.map((share) => ({
      x: steps,
      y: this.histograms.map((histogram) => quantile(histogram, share)),
      mode: "lines",
      hoverinfo: "skip",
      line: { color: themeColour("text"), width: share === 0.5 ? 1.2 : 0.7, dash: share === 0.5 ? "solid" : "2px,2px" },
    }));
    const marks = { ...edgeMarks(notFinite.map((histogram) => histogram.x), "NaN", themeColour("bad")), hoverinfo: "skip" };
    await this.plot([this.shades(steps, range), ...quantiles, marks], {
      xaxis: axis({ showgrid: false, showline: true, ...(this.steps ? { range: [...this.steps] } : { autorange: true }) }),
      yaxis: valueAxis({ range: [...range], visible: !isEmpty }),
      yaxis2: EDGE_AXIS,
    });
    if (notFinite.length) {
      const first = numberText(notFinite[0].step);
      this.remark(`✕ NaN or infinite values, which are in no bin, first at step ${first}.`, "bad");
    }
    if (isEmpty) this.remark("There are no finite values.");
    if (item.count < item.logged) this.remark(`${numberText(item.count)} of ${counted(item.logged, "histogram")}.`);
    if (view.clip && !this.heights) this.remark("Clipped to where most values lie.");
  }

  /** Of the steps in sight. */
  extent() {
    const [from, to] = this.steps ?? [-Infinity, Infinity];
    const filled = this.histograms.filter((histogram) => histogram.total);
    const inSight = filled.filter(({ x }) => x >= from && x <= to);
    const ends = (inSight.length ? inSight : filled).flatMap((histogram) => (view.clip ? [0.01, 0.99] : [0, 1]).map((share) => quantile(histogram, share)));
    return heightRange(Float64Array.from(ends).sort(), view.clip);
  }

  /** All histograms on the same rows. The root keeps thin tails in sight. */
  shades(steps, [low, high]) {
    const levels = Array.from({ length: ROWS + 1 }, (_, row) => low + ((high - low) * row) / ROWS);
    const z = this.histograms.map((histogram) => {
      const below = sharesBelow(histogram, levels);
      const shares = below.slice(1).map((share, row) => Math.max(0, share - below[row]));
      const most = Math.max(...shares) || 1;
      return shares.map((share) => (share ? 0.08 + 0.92 * Math.sqrt(share / most) : 0));
    });
    const colorscale = [[0, themeColour("box")], [1, this.run.colour]];
    return { type: "heatmap", x: steps, y: levels, z, transpose: true, zmin: 0, zmax: 1, colorscale, showscale: false };
  }

  hover(point, pointer) {
    const histogram = this.histograms.reduce((a, b) => (Math.abs(b.x - point.x) <= Math.abs(a.x - point.x) ? b : a));
    const [least, low, median, high, most] = [0, ...QUANTILES, 1].map((share) => numberText(quantile(histogram, share) ?? NaN, 3));
    showTip(
      pointer,
      element("b", {}, this.placeRows(histogram.x, histogram.step).join(", ")),
      ...(histogram.total ? [`median about ${median}`, `90% within ${low} to ${high}`, `all within ${least} to ${most}`] : []),
      counted(histogram.total, "finite value") + (histogram.notFinite ? `, and ${numberText(histogram.notFinite)} NaN or infinite` : ""),
    );
  }

  tap(pointer) {
    const distance = ({ x }) => Math.abs(this.pixelOf(x, 0)[0] - pointer.clientX);
    this.hover(this.histograms.reduce((a, b) => (distance(b) < distance(a) ? b : a)), pointer);
  }

  zoom(x, y) {
    this.steps = x ?? this.steps;
    this.heights = y;
    this.refresh();
  }

  resetZoom() {
    this.steps = null;
    this.heights = null;
  }
}
