const LABELS = {
  ran: "ran the query",
  waited: "waited",
  stale: "got stale",
  hit: "got fresh",
  background: "refresh in the background",
  failed: "failed",
};
const KEPT = 6;
const form = document.querySelector("form");
const state = document.querySelector("#state");
const notice = document.querySelector("#notice");
const milliseconds = (seconds) => `${Math.round(seconds * 1000)} ms`;

async function send(action, method = "POST") {
  const body = method === "POST" ? new FormData(form) : undefined;
  const fieldsets = form.querySelectorAll("fieldset");
  fieldsets.forEach((fieldset) => (fieldset.disabled = true));
  try {
    const response = await fetch(`${action}/`, { method, body });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    const result = await response.json();
    state.value = result.state;
    return result;
  } catch (error) {
    notice.textContent = `The server did not answer: ${error.message}`;
  } finally {
    fieldsets.forEach((fieldset) => (fieldset.disabled = false));
  }
}

function show(title, { requests, queries }) {
  const card = document.querySelector("template").content.cloneNode(true);
  const write = (selector, text) => (card.querySelector(selector).textContent = text);
  const rows = [...requests].sort((a, b) => a.start - b.start);
  if (!rows.some((row) => row.outcome === "ran")) {
    rows.unshift(...queries.map((query) => ({ ...query, outcome: "background" })));
  }
  const zero = Math.min(...rows.map((row) => row.start));
  const span = Math.max(...rows.map((row) => row.end)) - zero;
  const times = requests.map((row) => row.end - row.start).sort((a, b) => a - b);
  write("h2", title);
  write(".queries", queries.length);
  write(".median", milliseconds(times[times.length >> 1]));
  write(".slowest", milliseconds(times.at(-1)));
  write(".span", milliseconds(span));

  const timeline = card.querySelector(".timeline");
  timeline.ariaLabel = `A bar for each of ${requests.length} requests, from its start to its end`;
  for (const row of rows) {
    const bar = timeline.appendChild(document.createElement("div"));
    bar.className = row.outcome;
    bar.title = `${LABELS[row.outcome]}, ${milliseconds(row.end - row.start)}`;
    bar.style.marginLeft = `${((row.start - zero) / span) * 100}%`;
    bar.style.width = `${((row.end - row.start) / span) * 100}%`;
  }
  for (const [outcome, label] of Object.entries(LABELS)) {
    const count = rows.filter((row) => row.outcome === outcome).length;
    if (!count) continue;
    const item = card.querySelector(".legend").appendChild(document.createElement("li"));
    item.className = outcome;
    item.textContent = `${count} ${label}`;
  }
  const main = document.querySelector("main");
  main.prepend(card);
  main.children[KEPT]?.remove();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const title = `${form.strategy.value}, on a ${state.value} key`;
  notice.textContent = "The requests are running…";
  const result = await send("fire");
  if (!result) return;
  show(title, result);
  notice.textContent = "Each bar is one request. The newest burst comes first.";
});

for (const button of form.querySelectorAll("[data-action]")) {
  button.addEventListener("click", async () => {
    const result = await send(button.dataset.action);
    if (button.dataset.action === "stale" && result?.state === "missing") {
      notice.textContent = "There is nothing to go stale yet. Fire a burst first.";
    }
  });
}
send("state", "GET");
