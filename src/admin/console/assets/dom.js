// Building the page. A string only ever becomes a text node, never markup.

import { address } from "./place.js";

const SVG_TAGS = new Set(["svg", "path", "line", "text"]);
const TOAST_MS = 6000;
const TOUCH_MS = 3000;

export const byId = (id) => document.getElementById(id);
export const fieldsOf = (form) => Object.fromEntries(new FormData(form));

export function h(tag, { onclick = null, ...attributes }, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.onclick = onclick;
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

/** The section in which the pointer is on a list that has buttons and changes by itself. */
let steady = null;
let touchTimer;

function notePointer({ target, pointerType }) {
  const list = target.closest?.(".live .card:has(button)");
  steady = list?.closest("section") ?? null;
  clearTimeout(touchTimer);
  // A finger never leaves, so it counts for as long as a second tap may take.
  if (pointerType === "touch") touchTimer = setTimeout(() => (steady = null), TOUCH_MS);
}
for (const event of ["pointerover", "pointerdown"]) addEventListener(event, notePointer);
addEventListener("pointerout", ({ relatedTarget, pointerType }) => {
  if (!relatedTarget && pointerType !== "touch") steady = null;
});
addEventListener("hashchange", () => (steady = null));

export const isHoldingBack = () => Boolean(steady?.querySelector(".holds-back"));

// The second click of a double click would land on whatever the first has put there.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

/**
 * Gives `parent` these children, keeping the nodes that it can, and so focus and selection. Under the
 * pointer no row comes, goes or moves: one that has ended stays, struck out, and a new one waits.
 */
export function fill(parent, ...children) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const [fresh, focused] = [children.flat().filter(Boolean), document.activeElement];
  const spare = Map.groupBy(parent.childNodes, keyOf);
  const nodes = fresh.map((node) => update(spare.get(keyOf(node))?.shift(), node));
  const ended = [...spare.values()].flat();
  const isSteady = Boolean(steady?.contains(parent) && parent.matches("div.card, .rows"));
  if (isSteady || parent.classList.contains("holds-back")) {
    parent.classList.toggle("holds-back", isSteady && nodes.some((node) => node.parentNode !== parent));
  }
  if (isSteady) return ended.forEach((node) => node.classList.add("ended"));
  const hadFocus = ended.some((node) => node.contains(focused));
  for (const node of ended) node.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
  if (hadFocus) parent.closest("[tabindex]")?.focus({ preventScroll: true });
  else if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
}

function update(old, node) {
  if (!old) return node;
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) old.setAttribute(name, value);
  old.onclick = node.onclick;
  fill(old, [...node.childNodes]);
  return old;
}

const busy = new WeakSet();

const once = (run) => async ({ currentTarget: pressed }) => {
  if (busy.has(pressed) || pressed.closest(".ended")) return;
  busy.add(pressed);
  await Promise.resolve(run()).finally(() => busy.delete(pressed));
};

export const code = (text) => h("code", {}, text);
export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);
/** One that does not work keeps its place and the focus, which a disabled one would lose. */
export const button = (text, run, works = true) =>
  h("button", { type: "button", "aria-disabled": !works, onclick: works ? once(run) : null }, text);
export const empty = (text) => h("p", { class: "empty" }, text);
export const hint = (text) => h("p", { class: "hint" }, text);
export const problem = (text) => h("p", { class: "problem" }, text);
export const link = (view, query, ...children) => h("a", { href: address(view, query) }, ...children);

/** A column is `[heading, cell of an item, class]`. */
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

/** Resolves to whether the operator agrees. */
export function ask(question, verb) {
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
export async function act(action) {
  const toast = byId("toast");
  const show = (text, className) => {
    clearTimeout(toastTimer);
    Object.assign(toast, { textContent: text, className });
  };
  show("Working…", "");
  await action().then((said) => show(said, ""), (error) => show(error.message, "failed"));
  toastTimer = setTimeout(() => show("", ""), toast.className || toast.textContent.length > 80 ? 3 * TOAST_MS : TOAST_MS);
  dispatchEvent(new Event("acted"));
}
