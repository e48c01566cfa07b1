// The overview's live plots. Replicas report running totals, and each point is the change between two reports.

import { h } from "./dom.js";
import { age, latency, rate, sum } from "./format.js";

/** The least and the most time that a plot spans. */
const [SHORTEST_MS, LONGEST_MS] = [60_000, 600_000];
/** Points further apart than this, as after a tab was hidden, are not joined by a line. */
const GAP_MS = 15_000;
/** The edges of the plotted area, in the units of the SVG's `viewBox`. */
const [LEFT, RIGHT, TOP, BOTTOM] = [44, 338, 8, 104];

/** A series is `[field of a point, CSS class]`. The vertical axis reaches at least `minTop`. */
const PLOTS = [
  { title: "Throughput", format: rate, minTop: 1, series: [["done", "good"]] },
  { title: "Failures", format: rate, minTop: 1, series: [["retried", "warn"], ["dead", "bad"]] },
  { title: "Time in the handler", format: latency, minTop: 0.001, series: [["p50", "calm"], ["p99", "warn"]] },
];

let points = [];
let previous = new Map();

export function addPlotPoint(replicas) {
  // A replica counts from its second report, so one that joins or leaves makes no spike.
  const pairs = replicas
    .map((now) => ({ now, then: previous.get(now.id) }))
    .filter(({ now, then }) => then && now.uptime_ms > then.uptime_ms);
  previous = new Map(replicas.map((replica) => [replica.id, replica]));
  if (pairs.length === 0) return;

  const total = (replica, of) => sum(Object.values(replica.jobs), of);
  const growth = ({ now, then }, of) => total(now, of) - total(then, of);
  const perSecond = (outcome) =>
    sum(pairs, (pair) => (1000 * growth(pair, (job) => job.outcomes[outcome])) / (pair.now.uptime_ms - pair.then.uptime_ms));
  const grown = (of) => sum(pairs, (pair) => growth(pair, of));
  // `run_buckets` has pairs of a rising time in seconds and the number of runs that took no longer.
  const bounds = Object.values(pairs[0].now.jobs)[0]?.run_buckets ?? [];
  const buckets = bounds.map(([bound], index) => [bound, grown((job) => job.run_buckets[index]?.[1])]);
  const runs = grown((job) => job.runs);

  const time = Date.now();
  const [done, retried, dead] = ["done", "retried", "dead"].map(perSecond);
  const [p50, p99] = [0.5, 0.99].map((share) => (runs > 0 ? quantile(buckets, share * runs) : null));
  points = [...points.filter((point) => point.time > time - LONGEST_MS), { time, done, retried, dead, p50, p99 }];
}

/** Estimates the duration of the run with this rank. It interpolates within a bucket, as Prometheus does. */
function quantile(buckets, rank) {
  let [low, below] = [0, 0];
  for (const [high, runs] of buckets) {
    if (runs >= rank) return low + ((high - low) * (rank - below)) / (runs - below);
    [low, below] = [high, runs];
  }
  return low;
}

/** Rounds up to a number whose half is round too. The 0.999 allows for floating-point error. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * 0.999);
}

function plot({ title, format, minTop, series }) {
  const now = Date.now();
  const span = Math.min(Math.max(now - (points[0]?.time ?? now), SHORTEST_MS), LONGEST_MS);
  const shown = points.filter((point) => point.time >= now - span);
  const axisTop = roundUp(Math.max(minTop, ...shown.flatMap((point) => series.map(([field]) => point[field]))));
  const x = (time) => (RIGHT - ((RIGHT - LEFT) * (now - time)) / span).toFixed(1);
  const y = (value) => (BOTTOM - ((BOTTOM - TOP) * value) / axisTop).toFixed(1);

  const line = ([field, tone]) => {
    const steps = shown.map((point, index) => {
      if (point[field] === null) return "";
      const before = shown[index - 1];
      const joins = before?.[field] != null && point.time - before.time < GAP_MS;
      // `h0` is a line of no length, which lets a lone point show as a dot.
      return `${joins ? "L" : "M"}${x(point.time)} ${y(point[field])}h0`;
    });
    return h("path", { class: tone, d: steps.join("") });
  };
  const level = (value) => [
    h("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
    h("text", { x: LEFT - 6, y: y(value), dy: 3.5, "text-anchor": "end" }, value ? format(value) : "0"),
  ];
  const latest = ([field, tone]) => {
    const value = shown.findLast((point) => point.time > now - GAP_MS && point[field] !== null)?.[field];
    return h("span", { class: tone }, h("b", {}, value === undefined ? "–" : format(value)), ` ${field}`);
  };
  return h("figure", { class: "card" },
    h("figcaption", {}, title),
    h("div", { class: "legend" }, series.map(latest)),
    h("svg", { viewBox: "0 0 340 122", role: "img", "aria-label": `${title} over the last ${age(span)}` },
      [0, axisTop / 2, axisTop].flatMap(level),
      h("text", { x: LEFT, y: 119 }, `${age(span)} ago`),
      h("text", { x: RIGHT, y: 119, "text-anchor": "end" }, "now"),
      series.map(line)));
}

export const plots = () => PLOTS.map(plot);
