// Helpers that build and update the page. A string only ever becomes a text node, never markup.

import { address } from "./address.js";

const SVG_TAGS = new Set(["svg", "path", "line", "text"]);
const TOAST_MS = 6000;
const TOUCH_MS = 3000;

export const byId = (id) => document.getElementById(id);
export const fieldsOf = (form) => Object.fromEntries(new FormData(form));

/** Creates an element with these attributes and children. A child that is null, undefined or false is left out. */
export function h(tag, { onclick = null, ...attributes }, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.onclick = onclick;
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

/** The section whose rows must not move, because the pointer is on a list in it that has buttons and updates itself. */
let frozenSection = null;
let touchTimer;

function trackPointer({ target, pointerType }) {
  // A section with the class "live" updates itself.
  const list = target.closest?.(".live .card:has(button)");
  frozenSection = list?.closest("section") ?? null;
  clearTimeout(touchTimer);
  // A touch has no event for leaving, so keep the rows frozen for as long as a second tap may take.
  if (pointerType === "touch") touchTimer = setTimeout(() => (frozenSection = null), TOUCH_MS);
}
for (const event of ["pointerover", "pointerdown"]) addEventListener(event, trackPointer);
addEventListener("pointerout", ({ relatedTarget, pointerType }) => {
  if (!relatedTarget && pointerType !== "touch") frozenSection = null;
});
addEventListener("hashchange", () => (frozenSection = null));

// `fill` gives the class "holds-back" to a frozen list that has new rows to show.
export const hasHiddenNewRows = () => Boolean(frozenSection?.querySelector(".holds-back"));

// Ignore the second click of a double click, which would land on whatever the first click has put there.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

/**
 * Gives `parent` these children. It reuses existing nodes, so that focus and selection survive. In the frozen section
 * no row appears, disappears or moves: a row that has ended stays, struck out, and a new row is held back.
 */
export function fill(parent, ...children) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const [fresh, focused] = [children.flat().filter(Boolean), document.activeElement];
  const reusable = Map.groupBy(parent.childNodes, keyOf);
  const nodes = fresh.map((node) => update(reusable.get(keyOf(node))?.shift(), node));
  const ended = [...reusable.values()].flat();
  const isFrozen = Boolean(frozenSection?.contains(parent) && parent.matches("div.card, .rows"));
  if (isFrozen || parent.classList.contains("holds-back")) {
    parent.classList.toggle("holds-back", isFrozen && nodes.some((node) => node.parentNode !== parent));
  }
  if (isFrozen) return ended.forEach((node) => node.classList.add("ended"));
  const hadFocus = ended.some((node) => node.contains(focused));
  for (const node of ended) node.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
  if (hadFocus) parent.closest("[tabindex]")?.focus({ preventScroll: true });
  else if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
}

/** Makes the node `old` look like `node`, and returns it. Returns `node` itself if there is no old one. */
function update(old, node) {
  if (!old) return node;
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  // "open" stays, so that a <details> which the operator has unfolded does not close.
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) old.setAttribute(name, value);
  old.onclick = node.onclick;
  fill(old, [...node.childNodes]);
  return old;
}

const busyButtons = new WeakSet();

/** Makes a click handler that ignores clicks while it is still running, and clicks in a row that has ended. */
const oneAtATime = (run) => async ({ currentTarget: pressed }) => {
  if (busyButtons.has(pressed) || pressed.closest(".ended")) return;
  busyButtons.add(pressed);
  await Promise.resolve(run()).finally(() => busyButtons.delete(pressed));
};

export const code = (text) => h("code", {}, text);
export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);
/** Makes a button. It is disabled with `aria-disabled`, because `disabled` would make it lose the focus. */
export const button = (text, run, enabled = true) =>
  h("button", { type: "button", "aria-disabled": !enabled, onclick: enabled ? oneAtATime(run) : null }, text);
export const empty = (text) => h("p", { class: "empty" }, text);
export const hint = (text) => h("p", { class: "hint" }, text);
export const problem = (text) => h("p", { class: "problem" }, text);
export const link = (view, query, ...children) => h("a", { href: address(view, query) }, ...children);

/** Makes a table with a row for each item. A column is `[heading, function from an item to its cell, class]`. */
export function table(items, keyOf, columns) {
  const row = (item) =>
    h("tr", { "data-key": keyOf(item) }, columns.map(([heading, cell, style = ""]) =>
      h("td", { class: style, "data-heading": heading }, h("div", {}, cell(item)))));
  const headings = columns.map(([heading, , style = ""]) => h("th", { scope: "col", class: style }, heading));
  return h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", { class: "rows" }, items.map(row)));
}

export function onSubmit(form, handle) {
  form.onsubmit = (event) => {
    event.preventDefault();
    handle(fieldsOf(form));
  };
}

/** Shows a dialog, and resolves to whether the operator agrees. */
export function askToConfirm(question, verb) {
  const dialog = byId("confirm");
  byId("question").textContent = question;
  byId("agree").textContent = verb;
  dialog.returnValue = "no";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

addEventListener("hashchange", () => byId("confirm").close("no"));

let toastTimer;

/** Runs an action, and shows the sentence that it returns, or why it failed. */
export async function runAction(action) {
  const toast = byId("toast");
  const show = (text, className) => {
    clearTimeout(toastTimer);
    Object.assign(toast, { textContent: text, className });
  };
  show("Working…", "");
  await action().then((message) => show(message, ""), (error) => show(error.message, "failed"));
  // An error or a long message stays for longer.
  toastTimer = setTimeout(() => show("", ""), toast.className || toast.textContent.length > 80 ? 3 * TOAST_MS : TOAST_MS);
  // The page refreshes its data on this event.
  dispatchEvent(new Event("acted"));
}
