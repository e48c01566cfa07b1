// Renders the card that shows one dead letter or delayed job in a list.

import { badge, code, h, link } from "./dom.js";
import { age, count, counted, indented, stringifyWithAllDigits } from "./format.js";

// An "inflated" body is one that came compressed.
const BODY_HEADINGS = { json: "Payload", inflated: "Payload, inflated", text: "Body, which is not JSON", binary: "Binary body, in base64" };

function relativeTime({ died_at, due_at }) {
  const ago = Date.now() - Date.parse(died_at ?? due_at);
  if (!Number.isFinite(ago)) return "";
  return died_at ? `, ${age(ago)} ago` : `, due in ${age(-ago)}`;
}

// `view` names the list, and is "dead" for dead letters. `actions` are the buttons. `letter.letter` is the letter's
// own id, and `letter.id` is its job's.
export function card(letter, queue, view, actions) {
  const { job, id, body_kind, body_bytes, routing_key, headers, properties } = letter;
  const body = letter.body_base64 ?? letter.body;
  const size = `${count(body_bytes)} bytes`;
  return h("article", { class: "letter", "data-key": letter.letter },
    h("div", { class: "bar" },
      h("b", {}, job ?? "no job"),
      job && id ? link("job", { job, id }, code(id)) : code(id ?? "no id"),
      badge(view === "dead" ? "bad" : "warn", letter.reason),
      h("small", { title: letter.died_at ?? letter.due_at ?? "" }, counted(letter.attempts, "attempt"), relativeTime(letter)),
      actions),
    letter.error && h("pre", { class: "error" }, letter.error),
    h("details", {},
      h("summary", {}, code(body_kind === "binary" ? `(binary, ${size})` : body.slice(0, 200) || "(empty body)")),
      h("h3", {}, BODY_HEADINGS[body_kind], letter.body_truncated && `: the start of ${size}`),
      h("pre", {}, indented(body)),
      h("h3", {}, "Message"),
      h("pre", {}, stringifyWithAllDigits({ routing_key, headers, properties })),
      h("h3", {}, "Letter ", link(view, { queue, letter: letter.letter }, code(letter.letter)))));
}
