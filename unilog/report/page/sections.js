// The sections and their cards. A card is made when its section shows it, and drawn when it comes into sight.

const CARD_TYPES = { curve: CurveCard, histogram: HistogramCard, picture: FramesCard, result: FramesCard, table: FramesCard, text: FramesCard };
const FIRST_CARDS = 12;
const MORE_CARDS = 48;
const SECTIONS_OPENED_BY_SEARCH = 4;

const cards = new Map();
const inSight = new Set();
const sight = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) inSight[isIntersecting ? "add" : "delete"](target.card);
    drawStaleCards();
  },
  { rootMargin: "200px" },
);

function cardOf(panel) {
  if (!cards.has(panel)) {
    const card = new CARD_TYPES[panel.kind](panel);
    card.node.card = card;
    card.node.classList.toggle("wide", card.isWide);
    sight.observe(card.node);
    cards.set(panel, card);
  }
  return cards.get(panel);
}

/** One at a time from the top, with a pause after each in which the page answers the user. */
async function drawStaleCards() {
  const area = byId("sections");
  if (area.ariaBusy === "true") return;
  area.ariaBusy = "true";
  try {
    for (;;) {
      await new Promise((resume) => setTimeout(resume));
      const stale = [...inSight].filter((card) => card.isStale && card.node.clientWidth);
      if (!stale.length) break;
      const top = (card) => card.node.getBoundingClientRect().top;
      await stale.reduce((a, b) => (top(b) < top(a) ? b : a)).update();
    }
  } finally {
    area.ariaBusy = "false";
  }
}

function refreshCards() {
  for (const card of cards.values()) {
    card.isStale = true;
    card.node.classList.toggle("wide", card.isWide);
  }
  drawStaleCards();
}

class Section {
  constructor({ title, folded, panels }) {
    this.panels = panels;
    this.folded = folded;
    this.found = panels;
    this.limit = FIRST_CARDS;
    this.count = element("span", { className: "muted" });
    this.grid = element("div", { className: "cards" });
    this.more = element("button", { className: "more" });
    this.more.onclick = () => {
      this.limit += MORE_CARDS;
      this.show();
    };
    const summary = element("summary", {}, element("h2", {}, title), " ", this.count);
    this.node = element("details", { className: "section", ontoggle: () => this.show() }, summary, this.grid, this.more);
  }

  /** Keeps the panels that `matches` in any spelling of one of their series. */
  search(matches) {
    this.found = this.panels.filter(({ title, items }) => {
      const phases = new Set(items.map((item) => item.phase).filter(Boolean));
      return matches(title) || [...phases].some((phase) => matches(`${phase}/${title} ${phase}_${title}`));
    });
    this.limit = FIRST_CARDS;
  }

  show() {
    const all = numberText(this.panels.length);
    const left = this.found.length - this.limit;
    this.node.hidden = !this.found.length;
    this.count.textContent = this.found.length < this.panels.length ? `${numberText(this.found.length)} of ${all}` : all;
    this.grid.replaceChildren(...(this.node.open ? this.found.slice(0, this.limit) : []).map((panel) => cardOf(panel).node));
    this.more.hidden = left <= 0;
    this.more.textContent = left > MORE_CARDS ? `Show ${MORE_CARDS} more of ${numberText(left)}` : `Show ${left} more`;
    drawStaleCards();
  }
}

function setUpSections() {
  const sections = report.sections.map((section) => new Section(section));
  const nothing = element("p", { className: "muted" });
  byId("sections").append(...sections.map((section) => section.node), nothing);

  function search(query) {
    const matches = matcher(query);
    for (const section of sections) section.search(matches);
    const found = sections.filter((section) => section.found.length);
    for (const section of sections) {
      section.node.open = query.trim() ? found.slice(0, SECTIONS_OPENED_BY_SEARCH).includes(section) : !section.folded;
      section.show();
    }
    nothing.textContent = found.length ? "" : sections.length ? "No series has such a name." : "There is nothing to draw yet.";
  }

  search("");
  byId("search").oninput = (event) => search(event.target.value);
  events.addEventListener("stale", drawStaleCards);
  events.addEventListener("change", refreshCards);
  events.addEventListener("order", () => {
    for (const card of cards.values()) if (card instanceof FramesCard) card.refresh();
  });
  matchMedia("(prefers-color-scheme: dark)").onchange = refreshCards;
}
