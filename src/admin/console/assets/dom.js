// Building the page. A string only ever becomes a text node, never markup.

const SVG_TAGS = new Set(["svg", "path", "line", "text"]);
const TOAST_MS = 6000;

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

/** Gives `parent` these children, keeping the nodes that it can, and so focus and selection. */
export function fill(parent, ...children) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const fresh = children.flat().filter(Boolean);
  const spare = Map.groupBy(parent.childNodes, keyOf);
  const nodes = fresh.map((node) => update(spare.get(keyOf(node))?.shift(), node));
  for (const node of [...spare.values()].flat()) node.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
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

export const code = (text) => h("code", {}, text);
export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);
export const button = (text, onclick) => h("button", { type: "button", onclick }, text);
export const empty = (text) => h("p", { class: "empty" }, text);
export const hint = (text) => h("p", { class: "hint" }, text);
export const problem = (text) => h("p", { class: "problem" }, text);
export const link = (view, query, ...children) =>
  h("a", { href: `#${view}?${new URLSearchParams(query)}` }, ...children);

/** A column is `[heading, cell of an item, class]`. */
export function table(items, keyOf, columns) {
  const row = (item) =>
    h("tr", { "data-key": keyOf(item) }, columns.map(([, cell, style = ""]) => h("td", { class: style }, cell(item))));
  const headings = columns.map(([heading, , style = ""]) => h("th", { scope: "col", class: style }, heading));
  return h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, items.map(row)));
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
  toastTimer = setTimeout(() => show("", ""), toast.className ? 3 * TOAST_MS : TOAST_MS);
  dispatchEvent(new Event("acted"));
}
