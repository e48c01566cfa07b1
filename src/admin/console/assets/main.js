// Polls the fleet's status, and shows the view that the address names. A view may have `open`,
// called as it is entered, and `render`, called with each new status.

import { forgetToken, get, hasToken, keepToken } from "./api.js";
import { byId, fill, h, onSubmit } from "./dom.js";
import { noteRefusal, noteSignedOut, noteStatus } from "./health.js";
import * as job from "./job.js";
import * as jobs from "./jobs.js";
import * as letters from "./letters.js";
import * as locks from "./locks.js";
import * as overview from "./overview.js";
import { go, place } from "./place.js";
import { record } from "./plots.js";
import * as state from "./state.js";

const POLL_MS = 1000;
/** Each view's title, module and section. */
const VIEWS = new Map(Object.entries({
  overview: ["Overview", overview, "overview-view"],
  jobs: ["Running", jobs, "jobs-view"],
  locks: ["Locks", locks, "locks-view"],
  dead: ["Dead letters", letters, "letters-view"],
  delayed: ["Delayed", letters, "letters-view"],
  job: ["Job", job, "job-view"],
  state: ["State", state, "state-view"],
}));

let status = null;
let [asked, answered] = [0, 0];

const current = () => (VIEWS.has(place().name) ? place().name : "overview");

function enter() {
  const [title, view, section] = VIEWS.get(current());
  document.title = [title, status?.namespace, "leasehold"].filter(Boolean).join(" · ");
  for (const each of document.querySelectorAll("section")) each.hidden = each.id !== section || !status;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${current()}` ? "page" : null;
  byId("find-form").hidden = !status;
  byId("sign-out").hidden = !status || !hasToken();
  if (!status) return;
  view.open?.(status, place().query, current());
  view.render?.(status);
}

function showFailure(error) {
  if (error.status !== 401) return noteRefusal(error.message);
  noteSignedOut(hasToken() ? "That is not the console's token." : "Signed out.");
  forgetToken();
  byId("sign-in").hidden = false;
  byId("sign-in").elements.token.select();
  status = null;
  enter();
}

async function refresh() {
  const turn = ++asked;
  const fresh = await get("status").catch((error) => void (turn > answered && showFailure(error)));
  if (!fresh || turn < answered) return;
  const isFirst = !status;
  [status, answered] = [fresh, turn];
  byId("sign-in").hidden = true;
  byId("namespace").textContent = status.namespace;
  for (const list of document.querySelectorAll(".job-names")) {
    fill(list, status.queues.flatMap((queue) => queue.jobs).map((name) => h("option", {}, name)));
  }
  record(status.replicas);
  noteStatus(status);
  if (isFirst) enter();
  else VIEWS.get(current())[1].render?.(status);
}

onSubmit(byId("sign-in"), ({ token }) => {
  keepToken(token);
  byId("sign-in").reset();
  refresh();
});
// Reloading also clears all that the page has shown.
byId("sign-out").onclick = () => {
  forgetToken();
  location.reload();
};
onSubmit(byId("find-form"), (wanted) => go("job", wanted));
addEventListener("hashchange", enter);
addEventListener("acted", refresh);

while (true) {
  if (byId("sign-in").hidden) await refresh().catch(reportError);
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
