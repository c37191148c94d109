// The toolbar, and the start of the page.

const SMOOTHING = [0, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2];

function phaseButton(phase) {
  const swatch = element("span", { className: `swatch ${phase}` });
  const button = element("button", {}, swatch, PHASE_NAMES[phase]);
  swatch.style.setProperty("--run", runs.length > 1 ? "var(--text)" : lineColour(runs[0], phase));
  button.onclick = () => {
    if (!view.hiddenPhases.delete(phase)) view.hiddenPhases.add(phase);
    announce("change");
  };
  events.addEventListener("change", () => {
    button.setAttribute("aria-pressed", !view.hiddenPhases.has(phase));
    swatch.style.setProperty("--val-line", runs.length > 1 && !view.beside ? "dashed" : "solid");
  });
  return button;
}

function setUpToolbar() {
  const phases = new Set(allPanels.flatMap((panel) => panel.items.map((item) => item.phase)));
  byId("phases").append(...PHASE_ORDER.filter((phase) => phases.has(phase)).map(phaseButton));
  byId("beside").parentElement.hidden = !phases.has("val") && !phases.has("test");
  for (const setting of ["log", "clip", "beside"]) {
    byId(setting).checked = view[setting];
    byId(setting).onchange = (event) => {
      view[setting] = event.target.checked;
      announce(setting);
      announce("change");
    };
  }
  byId("smooth").value = SMOOTHING.indexOf(view.smooth);
  byId("smooth").oninput = (event) => {
    view.smooth = SMOOTHING[event.target.value];
    announce("change");
  };
  events.addEventListener("change", () => {
    byId("smooth-value").textContent = view.smooth ? `${numberText(100 * view.smooth)}%` : "off";
  });
  byId("reset").onclick = () => announce("reset");
  events.addEventListener("reset", refreshCards);
}

byId("loading").hidden = true;
byId("page").hidden = false;
byId("subtitle").textContent = `${counted(runs.length, "run")} · written by unilog on ${dateText(report.written)}`;
colourRuns();
setUpSidebar();
setUpTable();
setUpStories();
setUpFinePrint();
setUpToolbar();
setUpSections();
announce("order");
announce("change");
addEventListener("scroll", hideTip);
addEventListener("touchstart", hideTip, { passive: true });
