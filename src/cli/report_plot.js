// Divergence against size. A log scale has no place for 0, so that gets a line of its own at the foot.
const PLOT = {width: 900, height: 380, left: 86, right: 880, top: 16, bottom: 330, zeroGap: 36, labelHeight: 15};
const MOST_LABEL_CHARACTERS = 32, CHARACTER_WIDTH = 7;

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// An axis is {at, ticks}.
function sizeAxis(sizes) {
  const least = Math.min(...sizes), largest = Math.max(...sizes);
  const margin = Math.max((largest - least) / 8, largest / 20);
  const from = Math.max(least - margin, 0), to = largest + margin;
  const unit = 10 ** Math.floor(Math.log10((to - from) / 8));
  const step = unit * [1, 2, 5, 10].find(factor => (to - from) / (factor * unit) <= 8);
  const ticks = [];
  for (let tick = Math.ceil(from / step) * step; tick <= to; tick += step) ticks.push(tick);
  return {ticks, at: bytes => PLOT.left + (PLOT.right - PLOT.left) * (bytes - from) / (to - from)};
}

function divergenceAxis(candidates) {
  const positive = candidates.filter(candidate => candidate.kl_divergence > 0);
  const zero = positive.length < candidates.length ? [0] : [];
  if (!positive.length) return {ticks: zero, at: () => PLOT.bottom};
  const from = Math.log10(Math.min(...positive.map(candidate => candidate.kl_divergence)) / 2);
  const to = Math.log10(1.5 * most(positive, candidate => candidate.kl_divergence + candidate.kl_divergence_error));
  const foot = PLOT.bottom - zero.length * PLOT.zeroGap, ticks = [];
  for (let power = Math.floor(from); power <= to; power += Math.ceil((to - from) / 10))
    ticks.push(...(to - from < 4 ? [1, 2, 5] : [1]).map(digit => Number(`${digit}e${power}`)));
  return {ticks: [...zero, ...ticks.filter(tick => Math.log10(tick) >= from && Math.log10(tick) <= to)],
          at: value => value > 0 ? foot - (foot - PLOT.top) * Math.max(Math.log10(value) - from, 0) / (to - from) : PLOT.bottom};
}

function axisShapes(x, y) {
  const {left, right, top, bottom} = PLOT;
  return [
    ...x.ticks.flatMap(tick => [shape("line", {x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom}),
                                shape("text", {x: x.at(tick), y: bottom + 16, "text-anchor": "middle"}, size(tick))]),
    ...y.ticks.flatMap(tick => [shape("line", {x1: left, x2: right, y1: y.at(tick), y2: y.at(tick)}),
                                shape("text", {x: left - 8, y: y.at(tick), "text-anchor": "end"}, String(tick))]),
    shape("text", {x: (left + right) / 2, y: bottom + 38, "text-anchor": "middle"}, "Size"),
    shape("text", {transform: `translate(10 ${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle"}, "KL divergence"),
  ];
}

// Towards the middle of the plot, and clear of the labels before it.
function placeLabel(path, x, y, placed) {
  const characters = [...visible(path)], isLeft = x > (PLOT.left + PLOT.right) / 2;
  const text = (characters.length > MOST_LABEL_CHARACTERS ? "\u2026" : "") + characters.slice(-MOST_LABEL_CHARACTERS).join("");
  const width = CHARACTER_WIDTH * text.length, box = {left: isLeft ? x - 10 - width : x + 10, width, y};
  const covers = other => Math.abs(other.y - box.y) < PLOT.labelHeight && other.left < box.left + width && box.left < other.left + other.width;
  const step = y > (PLOT.top + PLOT.bottom) / 2 ? -1 : 1;
  while (placed.some(covers)) box.y += step;
  placed.push(box);
  return shape("text", {x: x + (isLeft ? -10 : 10), y: box.y, "text-anchor": isLeft ? "end" : "start"}, text);
}

function errorBar({kl_divergence: mean, kl_divergence_error: error}, x, y) {
  if (!(error > 0)) return [];
  const low = y.at(Math.max(mean - error, 0)), high = y.at(mean + error);
  return [shape("path", {d: `M${x} ${low}V${high}M${x - 4} ${low}h8M${x - 4} ${high}h8`})];
}

// The candidates have a divergence, and the best is first.
function drawPlot(candidates) {
  if (!candidates.length) return;
  const x = sizeAxis(candidates.map(candidate => candidate.bytes)), y = divergenceAxis(candidates), labels = [];
  const points = candidates.map((candidate, place) => {
    const cx = x.at(candidate.bytes), cy = y.at(candidate.kl_divergence);
    return shape("g", {class: place ? "point" : "point best"},
                 shape("title", {}, `${visible(candidate.path)}: ${figure(candidate.kl_divergence)} at ${size(candidate.bytes)}`),
                 ...errorBar(candidate, cx, y), shape("circle", {cx, cy, r: 3.5}), placeLabel(candidate.path, cx, cy, labels));
  });
  const attributes = {viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": "KL divergence against size"};
  byId("plot").append(shape("svg", attributes, ...axisShapes(x, y), ...points));
}
