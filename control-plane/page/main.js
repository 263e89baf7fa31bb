// Keeps the state up to date, and chooses the view.

import { Refused, get, hasToken, setToken, watchServices } from "./api.js";
import { showOverview } from "./overview.js";
import { keyOf, mark, show } from "./parts.js";
import { showService } from "./service.js";

const POLL_MILLIS = 1500;
const DRAW_MILLIS = 100;
const TIMELINE_LENGTH = 100;

const state = { services: null, members: [], summary: null, details: {}, page: 0, refusal: null, trouble: {} };
const byId = (id) => document.getElementById(id);
const pause = (millis) => new Promise((resolve) => setTimeout(resolve, millis));
const chosenKey = () => location.hash.match(/^#\/([a-z0-9-]+\/[a-z0-9-]+)$/)?.[1];
let watch = new AbortController();
let isDrawDue = false;

function draw() {
  const [key, isLoaded] = [chosenKey(), state.refusal === null && state.services && state.summary];
  const trouble = state.trouble.poll ?? state.trouble.watch;
  show("link", state.refusal === null && (trouble ? mark(`Not live: ${trouble}`, "bad") : isLoaded ? mark("Live", "good") : mark("Loading")));
  byId("sign-in").hidden = state.refusal === null;
  byId("refusal").textContent = hasToken() ? state.refusal : "";
  byId("sign-out").hidden = !hasToken() || state.refusal !== null;
  byId("overview").hidden = !isLoaded || Boolean(key);
  byId("service").hidden = !isLoaded || !key;
  if (isLoaded && key) showService(key, state.services.get(key), state.details.key === key ? state.details : {});
  else if (isLoaded) state.page = showOverview(state);
}

function drawSoon() {
  if (isDrawDue) return;
  isDrawDue = true;
  setTimeout(() => {
    isDrawDue = false;
    draw();
  }, DRAW_MILLIS);
}

/** Runs `work` again and again, and shows why it fails. After a refusal it waits for another token. */
async function keep(name, work) {
  for (;;) {
    try {
      if (state.refusal === null) await work();
    } catch (error) {
      if (error instanceof Refused) state.refusal = error.message;
      else state.trouble[name] = error.message;
      // A connection whose packets vanish looks like a quiet watch, and only the polls can tell.
      watch.abort();
    }
    drawSoon();
    await pause(POLL_MILLIS);
  }
}

async function poll() {
  const [{ members }, summary] = await Promise.all([get("members"), get("summary")]);
  Object.assign(state, { members, summary });
  const key = chosenKey();
  if (key && state.services?.has(key)) {
    const [namespace, name] = key.split("/");
    const [{ revisions }, { events }] = await Promise.all([
      // A service whose record is damaged has none.
      get(`namespaces/${namespace}/services/${name}/revisions`).catch(() => ({})),
      get("events", { "service.namespace": namespace, "service.name": name, limit: TIMELINE_LENGTH }),
    ]);
    state.details = { key, revisions, events };
  }
  state.trouble.poll = null;
}

let resumeToken = "";

async function follow() {
  watch = new AbortController();
  let services = state.services;
  for await (const { reset, changed, removed, caughtUp } of watchServices(resumeToken, watch.signal)) {
    if (reset) services = new Map();
    if (changed) services.set(keyOf(changed.metadata), changed);
    if (removed) services.delete(keyOf(removed));
    if (caughtUp) {
      [state.services, state.trouble.watch, resumeToken] = [services, null, caughtUp.resumeToken];
      drawSoon();
    }
  }
}

function signIn(token) {
  setToken(token);
  location.reload();
}

// A fragment is never sent to a server, and this takes it out of the history too.
function takeToken() {
  const token = location.hash.match(/^#token=(.+)$/)?.[1];
  if (!token) return;
  history.replaceState(null, "", location.pathname);
  signIn(token);
}

takeToken();
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(byId("token").value.trim());
});
byId("sign-out").addEventListener("click", () => signIn(null));
byId("filter").addEventListener("input", () => {
  state.page = 0;
  draw();
});
byId("pager").addEventListener("click", (event) => {
  state.page += Number(event.target.dataset.step ?? 0);
  draw();
});
addEventListener("hashchange", () => {
  takeToken();
  draw();
});
keep("poll", poll);
keep("watch", follow);
