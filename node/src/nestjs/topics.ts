/** Whether a key matches a pattern as in a topic exchange, where `*` is one word and `#` is any number of words. */
export function matchesTopic(pattern: string, key: string): boolean {
  const words = key.split(".");
  // The element at n says whether the parts so far can match the first n words.
  let matches = [true, ...words.map(() => false)];
  for (const part of pattern.split(".")) {
    const before = matches;
    const first = before.indexOf(true);
    matches = before.map((_, n) =>
      part === "#" ? first !== -1 && n >= first : before[n - 1] === true && (part === "*" || part === words[n - 1]),
    );
  }
  return matches[words.length] === true;
}
