// Looking up a key's state, or a job's result.

import { getText } from "./api.js";
import { byId, empty, fill, h, onSubmit, problem } from "./dom.js";
import { indented } from "./format.js";

async function lookUp(what, query, ifNull) {
  const content = await getText(what, query).then(
    (json) => (json === "null" ? empty(ifNull) : h("pre", { tabindex: 0 }, indented(json))),
    (error) => (error.status === 404 ? empty : problem)(error.message),
  );
  fill(byId(`${what}-value`), content);
}

const showState = ({ key }) => lookUp("state", { key }, `${key} is unset: no job has written it, or it was deleted or expired.`);

onSubmit(byId("state-form"), showState);
onSubmit(byId("result-form"), (job) => lookUp("result", job, "The job is done, and gave no result."));

export function open(_, query) {
  const key = query.get("key");
  if (key === null) return;
  byId("state-form").elements.key.value = key;
  showState({ key });
}
