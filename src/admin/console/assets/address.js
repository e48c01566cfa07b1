// Reads and changes the page's address, whose hash holds the current view and its filters.

export function currentAddress() {
  const [name, ...query] = location.hash.slice(1).split("?");
  return { name, query: new URLSearchParams(query.join("?")) };
}

export const address = (view, query) => `#${view}?${new URLSearchParams(query)}`;

/** Opens a view. If that view is already shown, it is opened again. */
export function navigate(view, query) {
  if (location.hash === address(view, query)) dispatchEvent(new Event("hashchange"));
  else location.hash = address(view, query);
}

/** Replaces the current view's query in the address, without adding an entry to the browser's history. */
export const replaceQuery = (query) => history.replaceState(null, "", address(currentAddress().name, query));

/**
 * Lets a view ignore stale responses. Call the returned function as a request begins. It returns `isLatest`, which is
 * true until another request begins or the address changes.
 */
export function requestTracker() {
  let latest = 0;
  addEventListener("hashchange", () => (latest += 1), { capture: true });
  return () => {
    const request = ++latest;
    return () => request === latest;
  };
}
