// Sends the form's actions to the server.
const form = document.querySelector("form");
const state = document.querySelector("#state");
const notice = document.querySelector("#notice");
const otherTabs = new BroadcastChannel("lab");
const csrfCookie = () => document.cookie.match(/(?:^|; )csrftoken=(\w+)/)?.[1];

function say(text, isError = false) {
  notice.textContent = text;
  notice.classList.toggle("error", isError);
}

async function errorText(response) {
  const text = await response.text();
  if (!response.headers.get("Content-Type")?.includes("html")) return text;
  const { body } = new DOMParser().parseFromString(text, "text/html");
  return body.textContent.replace(/\s+/g, " ").trim();
}

async function ask(action, options) {
  const response = await fetch(`${action}/`, options).catch((error) => {
    throw new Error(`The server did not answer: ${error.message}`);
  });
  if (!response.ok) {
    const text = (await errorText(response)).slice(0, 500);
    throw new Error(`The server answered HTTP ${response.status}: ${text}`);
  }
  const result = await response.json();
  state.value = result.state;
  return result;
}

function showState() {
  ask("state").catch((error) => {
    state.value = "unknown";
    say(error.message, true);
  });
}

async function post(action, onResult) {
  const body = new FormData(form);
  const focused = document.activeElement;
  const fieldsets = form.querySelectorAll("fieldset");
  fieldsets.forEach((fieldset) => (fieldset.disabled = true));
  try {
    // A login replaces the token that this page came with. The cookie has the current one.
    if (!csrfCookie()) await ask("state");
    body.set("csrfmiddlewaretoken", csrfCookie());
    onResult(await ask(action, { method: "POST", body }));
  } catch (error) {
    say(error.message, true);
  } finally {
    fieldsets.forEach((fieldset) => (fieldset.disabled = false));
    focused?.focus({ preventScroll: true });
    otherTabs.postMessage("changed");
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const strategy = form.strategy.value;
  say("The requests are running…");
  post("fire", (result) => {
    addCard(strategy, result);
    say("Each bar is one query or request. All cards share one time scale, and the newest is first.");
  });
});

for (const button of form.querySelectorAll("[data-action]")) {
  const { action } = button.dataset;
  button.addEventListener("click", () =>
    post(action, (result) => {
      if (action === "expire") say("The value is deleted.");
      else if (result.state === "missing") say("There is nothing to go stale yet. Fire a burst first.");
      else say("The value is stale: still there, but due for a refresh.");
    }),
  );
}
otherTabs.addEventListener("message", showState);
window.addEventListener("focus", showState); // an edit in the shop can outdate the key too
showState();
