// Polls the fleet's status, and shows the view that the address names. A view may have `open`,
// called as it is entered, and `render`, called with each new status.

import { get, hasToken, keepToken } from "./api.js";
import * as dead from "./dead.js";
import { badge, byId, fill, h, onSubmit, problem } from "./dom.js";
import { counted } from "./format.js";
import * as jobs from "./jobs.js";
import * as locks from "./locks.js";
import * as overview from "./overview.js";
import { record } from "./plots.js";
import * as state from "./state.js";

const POLL_MS = 2000;
const VIEWS = new Map(Object.entries({ overview, jobs, locks, dead, state }));

let status = null;

function place() {
  const [name, query] = location.hash.slice(1).split("?");
  return { name: VIEWS.has(name) ? name : "overview", query: new URLSearchParams(query) };
}

function enter() {
  const { name, query } = place();
  for (const each of VIEWS.keys()) {
    byId(`${each}-view`).hidden = each !== name || !status;
    document.querySelector(`nav [href="#${each}"]`).ariaCurrent = each === name ? "page" : null;
  }
  if (!status) return;
  VIEWS.get(name).open?.(status, query);
  VIEWS.get(name).render?.(status);
}

function showFrame({ namespace, replicas, queues, amqp_error, redis_error }) {
  document.title = `${namespace} · leasehold`;
  byId("namespace").textContent = namespace;
  const ready = replicas.filter((replica) => replica.ready).length;
  const tone = ready === 0 ? "bad" : ready < replicas.length ? "warn" : "good";
  fill(byId("health"), badge(tone, `${ready} of ${counted(replicas.length, "replica")} ready`));
  fill(byId("problems"), [amqp_error, redis_error].filter(Boolean).map(problem));
  for (const list of document.querySelectorAll(".job-names")) {
    fill(list, queues.flatMap((queue) => queue.jobs).map((name) => h("option", {}, name)));
  }
}

function showFailure(error) {
  fill(byId("health"), error.status === 401 ? badge("faint", "signed out") : badge("bad", "not connected"));
  if (error.status !== 401) {
    return fill(byId("problems"), problem(`${error.message} Trying again${status ? "; what is below is out of date" : ""}.`));
  }
  fill(byId("problems"), hasToken() && problem("That is not the console's token."));
  byId("sign-in").hidden = false;
  byId("sign-in").elements.token.select();
  status = null;
  enter();
}

async function refresh() {
  const fresh = await get("status").catch(showFailure);
  if (!fresh) return;
  const isFirst = !status;
  status = fresh;
  byId("sign-in").hidden = true;
  record(status.replicas);
  showFrame(status);
  if (isFirst) enter();
  else await VIEWS.get(place().name).render?.(status);
}

onSubmit(byId("sign-in"), ({ token }) => {
  keepToken(token);
  refresh();
});
addEventListener("hashchange", enter);
addEventListener("acted", refresh);

while (true) {
  if (byId("sign-in").hidden) await refresh().catch(reportError);
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
