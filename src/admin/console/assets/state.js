// The view of one key's state and of its history.

import { getText, getWithAllDigits } from "./api.js";
import { byId, code, empty, fill, h, link, onSubmit, problem, table } from "./dom.js";
import { indented, stringifyWithAllDigits } from "./format.js";
import { navigate, requestTracker } from "./address.js";

const beginRequest = requestTracker();

onSubmit(byId("state-form"), (fields) => navigate("state", fields));

// Shows the key that the address names.
export function open(_, query) {
  const [key, isLatest] = [query.get("key"), beginRequest()];
  byId("state-form").elements.key.value = key ?? "";
  const show = async (id, content) => {
    fill(byId(id), empty(key === null ? "Give a key as a job's config spells it, such as account:a." : "Reading…"));
    if (key === null) return;
    const shown = await content().catch((error) => problem(error.message));
    if (isLatest()) fill(byId(id), shown);
  };
  show("state-value", async () => value(key, await getText("state", { key })));
  show("history", async () => changes(await getWithAllDigits("history", { key })));
}

const value = (key, json) =>
  json === "null" ? empty(`"${key}" is unset: no job has written it, or it was deleted or expired.`) : h("pre", { tabindex: 0 }, indented(json));

function changes(all) {
  if (all.length === 0) return empty("This key has no history. A job keeps one with history = 100.");
  // A change that no job made has "(client)" for its job, so there is no job to link to.
  const author = ({ job, id }) => (job.startsWith("(") ? code(`${job} ${id}`) : link("job", { job, id }, code(`${job} ${id}`)));
  return table(all, (change) => change.fence, [
    ["At", (change) => change.at],
    ["By", author],
    ["Fence", (change) => code(String(change.fence))],
    ["Value", (change) => (change.value === null
      ? h("span", { class: "faint" }, "deleted")
      : code(stringifyWithAllDigits(change.value, 0).slice(0, 2000)))],
  ]);
}
