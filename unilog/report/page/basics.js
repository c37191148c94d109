// Elements, numbers as text, and the tooltip. The page's scripts are joined into one module, in document.py's order.
// Users' text enters the page only as text nodes. Plotly reads tags in labels, so it is given none of that text.

const LONG_NAME = 28;

const byId = (id) => document.getElementById(id);
const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Text on one line, whole in its tooltip. */
function cutText(tag, text) {
  return element(tag, { className: "cut", title: text }, text);
}

/** A name, whole and on as many lines as it needs, in its own direction of writing. */
function nameText(tag, text, whole = text) {
  return element(tag, { className: "name", title: whole, dir: "auto" }, text);
}

/** The names without the long beginning and end that all share, so that what differs stays in sight. */
function distinctParts(names) {
  const words = names.map((name) => name.split(/(?<=[-_/=,. ])/));
  const shared = (at) => {
    let count = 0;
    while (words.every((own) => count < own.length - 1 && at(own, count) === at(words[0], count))) count += 1;
    return count;
  };
  if (names.length < 2 || names.every((name) => name.length <= LONG_NAME)) return names;
  const [head, tail] = [shared((own, i) => own[i]), shared((own, i) => own.at(-1 - i))];
  const isLong = (some) => some.join("").length > 8;
  const from = isLong(words[0].slice(0, head)) ? head : 0;
  const dropped = tail && isLong(words[0].slice(-tail)) && words.every((own) => from + tail < own.length) ? tail : 0;
  return words.map((own) => `${from ? "…" : ""}${own.slice(from, own.length - dropped).join("")}${dropped ? "…" : ""}`);
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function numberText(value, digits = 4) {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "+∞" : "-∞";
  if (Number.isSafeInteger(value)) return value.toLocaleString("en");
  const rounded = Number(value.toPrecision(digits));
  if (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e9) return rounded.toExponential();
  return Math.abs(value) >= 10 ** digits ? Math.round(value).toLocaleString("en") : String(rounded);
}

function durationText(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${seconds.toFixed(1)} s`;
  return minutes < 60 ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const dateText = (seconds) => new Date(seconds * 1000).toLocaleString("sv", { dateStyle: "short", timeStyle: "short" });

/** The first few names, and how many more there are. */
function listText(names, most = 3) {
  return names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");
}

/** A test for text that holds all the words of `query`, in any case. A star stands for anything. */
function matcher(query) {
  const words = query.toLowerCase().split(/[\s*]+/);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}

function showTip(pointer, ...rows) {
  const tip = byId("tip");
  tip.replaceChildren(...rows.map((row) => element("div", {}, row)));
  tip.hidden = false;
  const fitsRight = pointer.clientX + tip.offsetWidth + 24 < innerWidth;
  tip.style.left = `${fitsRight ? pointer.clientX + 14 : Math.max(0, pointer.clientX - tip.offsetWidth - 14)}px`;
  tip.style.top = `${Math.min(pointer.clientY + 14, innerHeight - tip.offsetHeight - 6)}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}
