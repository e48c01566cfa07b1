// The address, which holds the view and its filters.

export function place() {
  const [name, ...query] = location.hash.slice(1).split("?");
  return { name, query: new URLSearchParams(query.join("?")) };
}

export const address = (view, query) => `#${view}?${new URLSearchParams(query)}`;

/** Opens a view, afresh if it is the one that is shown. */
export function go(view, query) {
  if (location.hash === address(view, query)) dispatchEvent(new Event("hashchange"));
  else location.hash = address(view, query);
}

/** Changes the address of the view that is shown, with no new entry in the history. */
export const amend = (query) => history.replaceState(null, "", address(place().name, query));

/** Returns a function that begins a request, and gives a test of whether that is still the latest. */
export function turns() {
  let latest = 0;
  addEventListener("hashchange", () => (latest += 1), { capture: true });
  return () => {
    const turn = ++latest;
    return () => turn === latest;
  };
}
