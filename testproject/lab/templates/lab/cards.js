// Draws the result of each burst as a card.
const LABELS = {
  ran: "ran the query",
  waited: "waited",
  stale: "got stale",
  hit: "got fresh",
  failed: "failed",
};
const KEPT = 6;
const FEW = 10;
const cards = document.querySelector("main");
const timeText = (seconds) =>
  seconds < 10 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
const duration = (row) => row.end - row.start;

function append(parent, tag, className, text = "") {
  const element = document.createElement(tag);
  return parent.appendChild(Object.assign(element, { className, textContent: text }));
}

function countBy(rows, name) {
  const counts = new Map();
  for (const row of rows) counts.set(row[name], (counts.get(row[name]) ?? 0) + 1);
  return counts;
}

function median(sorted) {
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

function drawBars(lane, rows, zero) {
  const counts = countBy(rows, "outcome");
  lane.classList.toggle("dense", rows.length > lane.clientHeight / 4);
  for (const row of [...rows].sort((a, b) => a.start - b.start)) {
    const bar = append(lane, "div", row.outcome);
    bar.classList.toggle("rare", counts.get(row.outcome) <= FEW);
    bar.title = `${LABELS[row.outcome] ?? row.outcome}, ${timeText(duration(row))}`;
    bar.style.setProperty("--start", row.start - zero);
    bar.style.setProperty("--duration", duration(row));
  }
}

// All cards get the time scale of the longest, rounded up.
function rescale() {
  const longest = Math.max(0.01, ...[...cards.children].map((card) => card.dataset.seconds));
  const step = 10 ** Math.floor(Math.log10(longest)) / 5;
  const span = Math.ceil(longest / step) * step;
  cards.style.setProperty("--span", span);
  for (const card of cards.children) {
    card.querySelector(".half").textContent = timeText(span / 2);
    card.querySelector(".span").textContent = timeText(span);
  }
}

function addCard(strategy, { before, requests, queries, note }) {
  const card = document.querySelector("template").content.firstElementChild.cloneNode(true);
  const part = (selector) => card.querySelector(selector);
  cards.prepend(card);
  cards.children[KEPT]?.remove();

  // A request can fail quickly, which is no merit.
  const times = requests.filter((row) => !row.error).map(duration).sort((a, b) => a - b);
  part("h2").textContent = `${strategy}, on a ${before} key`;
  part(".queries").textContent = queries.length;
  part(".median").textContent = times.length ? timeText(median(times)) : "none";
  part(".slowest").textContent = times.length ? timeText(times.at(-1)) : "none";

  const zero = Math.min(...requests.map((row) => row.start));
  card.dataset.seconds = Math.max(...[...requests, ...queries].map((row) => row.end)) - zero;
  drawBars(part(".database"), queries.map((query) => ({ ...query, outcome: "query" })), zero);
  drawBars(part(".timeline"), requests, zero);
  part(".database").ariaLabel = `A bar for each query (${queries.length}), from start to end`;
  part(".timeline").ariaLabel = `A bar for each request (${requests.length}), from start to end`;
  rescale();

  const outcomes = countBy(requests, "outcome");
  for (const [outcome, label] of Object.entries(LABELS)) {
    if (!outcomes.has(outcome)) continue;
    append(part(".legend"), "li", outcome, `${outcomes.get(outcome)} ${label}`);
  }
  for (const [error, count] of countBy(requests, "error")) {
    if (error) append(part(".notes"), "li", "error", `${count} failed. ${error}`);
  }
  if (queries.length && outcomes.has("stale") && !outcomes.has("ran")) {
    append(part(".notes"), "li", "", "The query ran in the background, and nobody waited for it.");
  }
  if (note) append(part(".notes"), "li", "", note);
}
