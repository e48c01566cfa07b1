// The views of dead letters and of delayed jobs; the code calls both kinds letters. The replica keeps what a search has
// found, and each page and action names that search. So the list stays as it was read, and an action changes only the
// letters that were counted.
//
// A page has the id of its `search`, and counts the letters that were read (`total`), that `matched`, and that are
// `left` of those. Its `gone` has the ids of its letters that an action has since changed or found missing. A *group*
// is the letters with one job, reason and error. A group's `group` is its number, and a letter's `letter` is its id.

import { get, getWithAllDigits, post } from "./api.js";
import { askToConfirm, badge, button, byId, code, empty, fieldsOf, fill, h, hint, onSubmit, problem, runAction, table } from "./dom.js";
import { age, count, counted } from "./format.js";
import { card } from "./letter.js";
import { currentAddress, navigate, requestTracker } from "./address.js";

const PAGE = 50;
const PROGRESS_MS = 300;
/**
 * The texts of each view. An action is `[verb, route, the response's field with the count, the end of its question]`.
 */
const KINDS = {
  dead: {
    title: ["Dead letters", "oldest first"],
    noun: "dead letter",
    none: "A job comes here when it is rejected or runs out of attempts.",
    reasons: ["rejected", "exhausted", "timed_out", "unrouted", "template", "too_large", "unreadable", "expired", "crashed", "uncommitted", "maybe_done"],
    actions: [["Replay", "replay", "replayed", ""], ["Delete", "purge", "deleted", " for good"]],
  },
  delayed: {
    title: ["Delayed jobs", "the next to run first"],
    noun: "delayed job",
    none: "A job waits here for a retry, or until the time that it was sent for.",
    reasons: ["retry", "scheduled", "deferred", "waiting"],
    actions: [["Run", "run", "started", " now"]],
  },
};

const form = byId("letters-form");
const beginRequest = requestTracker();
/** The search that is shown: its view and selection, the group and offset of its page, and that page. */
let shown = null;
let pendingRequests = 0;

const search = () => navigate(currentAddress().name, Object.entries(fieldsOf(form)).filter(([, value]) => value.trim()));
onSubmit(form, search);
form.elements.queue.onchange = search;

/** Runs the search in the address's `query` when the view is entered. The first argument is the fleet's status. */
export async function open({ queues }, query, view) {
  const { title, reasons } = KINDS[view];
  const fullest = queues.reduce((most, queue) => (queue[view] > most[view] ? queue : most));
  fill(byId("letters-title"), new Text(title[0]), h("small", {}, title[1]));
  fill(byId("reasons"), reasons.map((reason) => h("option", {}, reason)));
  fill(form.elements.queue, queues.map(({ name }) => h("option", { value: name }, name)));
  for (const field of form.querySelectorAll("input")) field.value = query.get(field.name) ?? "";
  form.elements.queue.value = query.get("queue") ?? fullest.name;

  const filters = Object.entries(fieldsOf(form)).filter(([name, value]) => name !== "queue" && value);
  const selection = { queue: query.get("queue") ?? fullest.name, ...Object.fromEntries(filters) };
  const isLatest = beginRequest();
  shown = null;
  byId("groups").hidden = byId("letters").hidden = true;
  try {
    const page = await withProgress(view, selection.queue, getWithAllDigits(view, { ...selection, limit: PAGE }));
    if (isLatest()) show({ view, selection, filters, group: null, offset: 0, page, readAt: Date.now() - page.age_ms });
  } catch (error) {
    if (!isLatest()) return;
    byId("letters").hidden = false;
    fill(byId("letters"), problem(error.message));
  }
}

export function render() {
  if (pendingRequests > 0) return;
  byId("reading").textContent = shown ? `Read ${age(Date.now() - shown.readAt)} ago. Search again to see what has come since.` : "";
}

/** Waits for `request`, and meanwhile shows how far the replica has read the queue. */
async function withProgress(view, queue, request) {
  let isFinished = false;
  const follow = async () => {
    while (!isFinished) {
      await new Promise((resolve) => setTimeout(resolve, PROGRESS_MS));
      const progress = !isFinished && (await get(`${view}/progress`, { queue }).catch(() => null));
      if (isFinished || !progress) continue;
      const read = `Reading: ${count(progress.examined)} of ${count(progress.total)}…`;
      byId("reading").textContent = progress.waiting ? "Waiting for another reader to finish…" : read;
    }
  };
  byId("reading").textContent = "Reading…";
  pendingRequests += 1;
  follow();
  return request.finally(() => {
    [isFinished, pendingRequests] = [true, pendingRequests - 1];
    render();
  });
}

/** Shows another page of the search `from`. `change` may give a new `group` or `offset`. */
async function loadPage(from, change) {
  const [next, isLatest] = [{ ...from, ...change }, beginRequest()];
  const query = { search: from.page.search, offset: next.offset, limit: PAGE, ...(next.group && { group: next.group.group }) };
  const page = await getWithAllDigits(`${from.view}/page`, query)
    .catch((error) => void (isLatest() && fill(byId("letters"), problem(error.message))));
  if (page && isLatest()) show({ ...next, page });
}

function show(search) {
  shown = search;
  const { view, selection, page } = search;
  const { noun, none } = KINDS[view];
  byId("groups").hidden = page.matched === 0;
  byId("letters").hidden = false;
  render();
  if (page.total === 0) return fill(byId("letters"), empty(`${selection.queue} has no ${noun}s. ${none}`));
  if (page.matched === 0) return fill(byId("letters"), empty(`No match among ${counted(page.total, noun)}.`));
  fill(byId("groups"), groups(search));
  fill(byId("letters"), letters(search));
}

const describeFilters = (filters) => filters.map(([name, value]) => `${name} "${value}"`).join(" and ");

const forceQuestion = (number) =>
  `${counted(number, "job")} with the reason "uncommitted" or "maybe_done" may have taken effect, and would then take effect twice. Replay anyway?`;

/** Makes the action buttons for `number` letters. `scope` picks them from the search, and `filters` describes them. */
function actions(search, { scope, number, filters, label = "", confirms = true }) {
  const { view, selection, page } = search;
  const { noun, actions } = KINDS[view];
  const actionButton = ([verb, route, field, ending]) => {
    const run = async () => {
      const what = `${counted(number, noun)} of ${selection.queue}${filters.length > 0 ? ` with ${describeFilters(filters)}` : ""}`;
      if ((confirms || route === "purge") && !(await askToConfirm(`${verb} ${what}${ending}?`, verb))) return;
      await runAction(async () => {
        const send = (more) => withProgress(view, selection.queue, post(`${view}/${route}`, { search: page.search, ...scope, ...more }));
        let answer = await send();
        if (answer.needs_force && (await askToConfirm(forceQuestion(answer.needs_force), "Replay anyway"))) {
          const forced = await send({ force: true });
          answer = { ...forced, replayed: answer.replayed + forced.replayed };
        }
        return [`${field[0].toUpperCase()}${field.slice(1)} ${counted(answer[field], noun)}.`, ...(answer.remarks ?? [])].join(" ");
      });
      if (shown?.page.search === page.search) await loadPage(shown, {});
    };
    return button(`${verb}${label}`, run, number > 0);
  };
  return h("div", { class: "actions" }, actions.map(actionButton));
}

const filtersOf = (search, { job, reason, error }) => [
  ...search.filters.filter(([name]) => !["job", "reason", "error"].includes(name)),
  ...Object.entries({ job, reason, error }).filter(([, value]) => value),
];

function groups(search) {
  const { view, page, filters } = search;
  const left = (group) => (group.left < group.count ? `${count(group.left)} of ${count(group.count)}` : count(group.count));
  const total = h("div", { class: "bar" },
    h("span", { class: "faint" }, `${count(page.matched)} of ${counted(page.total, KINDS[view].noun)} match`, page.left < page.matched && `, and ${count(page.left)} are left`),
    actions(search, { scope: {}, number: page.left, filters, label: ` all ${count(page.left)}` }));
  const rows = table(page.groups, (group) => group.group, [
    ["Count", left, "count"],
    ["Job", (group) => code(group.job ?? "no job")],
    ["Reason", (group) => group.reason],
    ["Error", (group) => code(group.error)],
    ["", (group) => button("Show", () => loadPage(search, { group, offset: 0 })), "right"],
    ["", (group) => actions(search, { scope: { group: group.group }, number: group.left, filters: filtersOf(search, group) }), "right"],
  ]);
  return [total, rows, page.more_groups > 0 && hint(`And ${counted(page.more_groups, "rarer error")}; filter by a part that they share.`)];
}

function letters(search) {
  const { view, selection, page, group, offset } = search;
  const [all, end] = [group?.count ?? page.matched, offset + page.letters.length];
  const left = page.letters.map(({ letter }) => letter).filter((letter) => !page.gone.includes(letter));
  const filters = group ? filtersOf(search, group) : search.filters;
  const pager = h("div", { class: "bar" },
    h("span", { class: "faint" }, `Showing ${count(offset + 1)} to ${count(end)} of ${count(all)}`, group && " with one error"),
    button("Previous", () => loadPage(search, { offset: offset - PAGE }), offset > 0),
    button("Next", () => loadPage(search, { offset: end }), end < all),
    group && button("All errors", () => loadPage(search, { group: null, offset: 0 })),
    all > PAGE && actions(search, { scope: { letter: left }, number: left.length, filters, label: ` these ${left.length}` }));
  const letterCard = (letter) => {
    const letterFilters = Object.entries({ job: letter.job, id: letter.id, letter: letter.letter }).filter(([, value]) => value);
    const buttons = actions(search, { scope: { letter: [letter.letter] }, number: Number(left.includes(letter.letter)), filters: letterFilters, confirms: false });
    if (!left.includes(letter.letter)) buttons.prepend(badge("faint", "gone"));
    return card(letter, selection.queue, view, buttons);
  };
  return [pager, ...page.letters.map(letterCard)];
}
