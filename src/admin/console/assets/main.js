// The page's entry point. It polls the fleet's status, and shows the view that the address names. A view is a module
// that may export `open`, which is called when the view is entered, and `render`, which is called with each new status.

import { forgetToken, get, hasToken, keepToken } from "./api.js";
import { byId, fill, h, onSubmit } from "./dom.js";
import { showError, showSignedOut, showStatus } from "./health.js";
import * as job from "./job.js";
import * as jobs from "./jobs.js";
import * as letters from "./letters.js";
import * as locks from "./locks.js";
import * as overview from "./overview.js";
import { currentAddress, navigate } from "./address.js";
import { addPlotPoint } from "./plots.js";
import * as state from "./state.js";

const POLL_MS = 1000;
/** Each view's title, its module, and the id of its section in the page. */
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
/** Status requests are numbered, so that a late response never replaces a newer one. */
let [lastSent, lastAnswered] = [0, 0];

const currentView = () => (VIEWS.has(currentAddress().name) ? currentAddress().name : "overview");

function enterView() {
  const [title, view, section] = VIEWS.get(currentView());
  document.title = [title, status?.namespace, "leasehold"].filter(Boolean).join(" · ");
  for (const element of document.querySelectorAll("section")) element.hidden = element.id !== section || !status;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${currentView()}` ? "page" : null;
  byId("find-form").hidden = !status;
  byId("sign-out").hidden = !status || !hasToken();
  if (!status) return;
  view.open?.(status, currentAddress().query, currentView());
  view.render?.(status);
}

function showFailure(error) {
  if (error.status !== 401) return showError(error.message);
  showSignedOut(hasToken() ? "That is not the console's token." : "Signed out.");
  forgetToken();
  byId("sign-in").hidden = false;
  byId("sign-in").elements.token.select();
  status = null;
  enterView();
}

async function refresh() {
  const request = ++lastSent;
  const fresh = await get("status").catch((error) => void (request > lastAnswered && showFailure(error)));
  if (!fresh || request < lastAnswered) return;
  const isFirst = !status;
  [status, lastAnswered] = [fresh, request];
  byId("sign-in").hidden = true;
  byId("namespace").textContent = status.namespace;
  for (const list of document.querySelectorAll(".job-names")) {
    fill(list, status.queues.flatMap((queue) => queue.jobs).map((name) => h("option", {}, name)));
  }
  addPlotPoint(status.replicas);
  showStatus(status);
  if (isFirst) enterView();
  else VIEWS.get(currentView())[1].render?.(status);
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
onSubmit(byId("find-form"), (fields) => navigate("job", fields));
addEventListener("hashchange", enterView);
// `runAction` in dom.js sends this event after each action of the operator.
addEventListener("acted", refresh);

while (true) {
  if (byId("sign-in").hidden) await refresh().catch(reportError);
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
