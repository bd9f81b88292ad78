// The miss curve: simulated caches of several sizes, with the current size marked.

import { $, count, percent, size, svg } from "./dom.js";

const MARGIN = { left: 40, right: 24, top: 22, bottom: 52 };
const QUARTERS = [0, 0.25, 0.5, 0.75, 1];
const CEILINGS = [0.04, 0.08, 0.2, 0.4, 0.6, 0.8, 1]; // tops for the y axis, whose quarters are whole percentages

export function drawCurve({ miss_curve: curve, slots, expert_bytes: expertBytes }) {
  const chart = $("#curve");
  const [width, height] = [chart.clientWidth, chart.clientHeight];
  const experts = curve.at(-1).slots;
  const ceiling = CEILINGS.find((limit) => curve.every((point) => point.miss_rate <= limit));
  const memory = (number) => size(number * expertBytes);
  const x = (number) => MARGIN.left + (number / experts) * (width - MARGIN.left - MARGIN.right);
  const y = (rate) => MARGIN.top + (1 - rate / ceiling) * (height - MARGIN.top - MARGIN.bottom);
  const label = (at, anchor, text) => svg("text", { ...at, "text-anchor": anchor }, text);

  const grid = QUARTERS.flatMap((share) => [
    svg("line", { x1: x(0), x2: x(experts), y1: y(share * ceiling), y2: y(share * ceiling) }),
    label({ x: x(0) - 6, y: y(share * ceiling) + 4 }, "end", percent(share * ceiling)),
    label({ x: x(share * experts), y: y(0) + 17 }, "middle", count(Math.round(share * experts))),
    label({ x: x(share * experts), y: y(0) + 31 }, "middle", share ? memory(share * experts) : ""),
  ]);
  const dots = curve.map(({ slots: number, miss_rate: rate }) => {
    const style = number === slots ? { r: 5, class: "today" } : { r: 3 };
    const tip = svg("title", {}, `${count(number)} slots, ${memory(number)}: ${percent(rate, 1)}`);
    return svg("circle", { cx: x(number), cy: y(rate), ...style }, tip);
  });
  const anchor = slots > 0.7 * experts ? "end" : slots < 0.2 * experts ? "start" : "middle";
  chart.replaceChildren(
    ...grid,
    label({ x: x(experts / 2), y: height - 2 }, "middle", "miss rate by slots and memory, simulated"),
    svg("line", { class: "today", x1: x(slots), x2: x(slots), y1: y(0), y2: y(ceiling) - 6 }),
    label({ class: "today", x: x(slots), y: y(ceiling) - 11 }, anchor, `today: ${count(slots)}, ${memory(slots)}`),
    svg("polyline", { points: curve.map((point) => [x(point.slots), y(point.miss_rate)]).join(" ") }),
    ...dots,
  );
  $("#curve-note").textContent = advice(curve, slots, experts, memory);
}

function advice(curve, slots, experts, memory) {
  if (slots === 0) return "There is no cache: the CPU runs every expert.";
  if (slots === experts) return "Every expert has room, so more memory would buy nothing.";
  const more = Math.min(2 * slots, experts);
  const rate = (number) => percent(curve.find((point) => point.slots === number).miss_rate, 1);
  const larger = `${count(more)} slots, which take ${memory(more - slots)} more`;
  return `With ${larger}, ${rate(more)} of this run's lookups would have missed instead of ${rate(slots)}.`;
}
