// The report of a conversion or a check.
const PAGE_ROWS = 100, MOST_GROUPS = 40, MOST_CELLS = 128;
const ACTIVITIES = ["reading", "encoding", "writing", "metadata", "waiting"];
const stored = (report.tensors ?? []).filter(tensor => !("tied_to" in tensor));
const lossy = stored.filter(tensor => tensor.rel_error > 0);
const isGuided = ["guided", "possibly-guided", "compensated"].includes(report.quantization);
const errorOf = tensor => tensor.rel_error, before = tensor => tensor.source_bytes, after = tensor => tensor.bytes;
// As in the program's tables, plain values go by their dtype.
const schemeOf = tensor => tensor.scheme === "none" ? tensor.dtype.toLowerCase() : tensor.scheme;

// The groups that weigh most, and the rest as one.
function mainGroups(items, keyOf, weigh) {
  const groups = [...groupBy(items, keyOf)].map(([key, members]) => ({key, members, weight: weigh(members)}));
  const rest = groups.sort((a, b) => b.weight - a.weight).splice(MOST_GROUPS);
  if (rest.length) groups.push({key: `(${count(rest.length)} others)`, members: rest.flatMap(group => group.members)});
  return groups;
}

function drawSizeChoice() {
  const choice = report.size_choice;
  if (choice?.kl_divergence === undefined) return;
  const trial = (name, divergence, isKept) =>
    card("KL divergence before compensation", figure(divergence), name + (isKept ? ": kept" : ": not kept"));
  const cards = [trial("qdist's choice of types", choice.kl_divergence, !choice.kept_mix),
                 trial(`${visible(choice.nearest_mix)}, filled to the same size`, choice.mix_kl_divergence, choice.kept_mix)];
  byId("cards").append(...(choice.kept_mix ? cards.reverse() : cards));
}

function drawSummary() {
  const isCheck = "ok" in report;
  drawTitle(
    isCheck ? `Check of ${report.input}` + (report.against ? ` against ${report.against}` : "")
            : `${report.input ?? "Synthetic weights"} \u2192 ${report.output}`);
  byId("failure").textContent = visible(report.error ?? "");
  const from = sum(stored, before), to = sum(stored, after);
  byId("cards").append(
    card("Tensors before and after", `${size(from)} \u2192 ${size(to)}`, `${percent(to / from)} of the source, as ${report.format}`),
    card("Parameters", count(report.parameters), `in ${count(stored.length)} tensors`),
    isGuided ? card("Rounded tensors", count(lossy.length), `their codes are ${report.quantization.replace("-", " ")}`)
             : card("Largest error", figure(most(lossy, errorOf)), `${count(lossy.length)} tensors are rounded`),
    card("Time", `${report.seconds.toFixed(2)} s`, `ranks: ${report.rank_seconds.length}; bottleneck: ${report.bottleneck.activity}`));
  byId("guided").hidden = !isGuided || lossy.length === 0;
  for (const note of report.notes) byId("notes").append(make("p", {}, "Note: " + visible(note)));
}

function drawSizes() {
  const label = tensor => schemeOf(tensor) + (tensor.reason ? ` (left alone: ${tensor.reason})` : "");
  const groups = mainGroups(stored, label, members => sum(members, before));
  const scale = most(groups, group => Math.max(sum(group.members, before), sum(group.members, after)));
  drawTable("sizes", [
    {heading: "Scheme", cell: group => visible(group.key)},
    {heading: "Tensors", style: "number", cell: group => count(group.members.length)},
    {heading: "Before", style: "number", cell: group => size(sum(group.members, before))},
    {heading: "After", style: "number", cell: group => size(sum(group.members, after))},
    {heading: "Kept and saved", style: "wide", cell: ({members}) => bar([
      [sum(members, after) / scale, "reading"], [Math.max(sum(members, before) - sum(members, after), 0) / scale, "waiting"]])},
  ], groups);
}

// A cell for each layer, or for each run of layers if there are very many. Tensors outside the layers fill the strip.
function strip(members, layers, colourOf) {
  const cells = groupBy(members, tensor => layers.cellOf.get(tensor.layer));
  const keys = cells.size === 1 && cells.has(undefined) ? [undefined] : [...Array(layers.nCells).keys()];
  return make("div", {className: "bar strip"}, ...keys.map(key => {
    const worst = cells.get(key)?.reduce((a, b) => a.rel_error < b.rel_error ? b : a);
    return make("span", worst && {title: `${visible(worst.name)}: ${figure(worst.rel_error)}`,
                                  style: `background: ${colourOf(worst.rel_error)}`});
  }));
}

function drawErrors() {
  byId("errors").hidden = lossy.length === 0;
  if (isGuided) byId("worst-heading").textContent = "The tensors that moved most, which need not cost most";
  const numbers = [...new Set(lossy.map(tensor => tensor.layer))].filter(Number.isFinite).sort((a, b) => a - b);
  const nCells = Math.min(numbers.length, MOST_CELLS);
  const layers = {nCells, cellOf: new Map(numbers.map((layer, i) => [layer, Math.floor(i * nCells / numbers.length)]))};
  const largest = most(lossy, errorOf);
  const colourOf = error => `hsl(${50 - 50 * (error / largest) ** 3} 85% ${88 - 52 * (error / largest) ** 4}%)`;
  const kinds = mainGroups(lossy, tensor => tensor.kind, members => most(members, errorOf));
  if (nCells && kinds.length > 1) kinds.push({key: "(any kind)", members: lossy});
  const axis = nCells ? [`layer ${numbers[0]}`, `${numbers.at(-1)}`] : [];
  drawTable("kinds", [
    {heading: "Kind", style: "name", cell: kind => visible(kind.key)},
    {heading: "Mean", style: "number", cell: kind => figure(sum(kind.members, errorOf) / kind.members.length)},
    {heading: "Worst", style: "number", cell: kind => figure(most(kind.members, errorOf))},
    {heading: make("div", {className: "axis"}, ...axis.map(text => make("span", {}, text))), style: "wide",
     cell: kind => strip(kind.members, layers, colourOf)},
  ], kinds);
  drawTable("worst", [
    {heading: "Tensor", style: "name", cell: entry => visible(entry.name)},
    {heading: "Error", style: "number", cell: entry => figure(report.tensors[entry.tensor].rel_error)},
    {heading: "Size before", style: "number", cell: entry => size(before(report.tensors[entry.tensor]))},
    {heading: "Rule", style: "name rule", cell: entry => visible(entry.rule)},
  ], report.worst);
}

function drawRanks() {
  const {activity, share, advice} = report.bottleneck;
  byId("bottleneck").append("The bottleneck is ", make("b", {}, activity), `, with ${percent(share)} of the ranks' time. ${advice}`);
  const longest = most(report.rank_seconds, rank => sum(ACTIVITIES, name => rank[name]));
  drawTable("ranks", [
    {heading: "Rank", cell: ([number]) => String(number)},
    ...ACTIVITIES.map(name => ({heading: make("span", {className: "key", style: `--key: var(--${name})`}, name),
                                style: "number", cell: ([, rank]) => rank[name].toFixed(3) + " s"})),
    {heading: "", style: "wide", cell: ([, rank]) => bar(ACTIVITIES.map(name => [rank[name] / longest, name]))},
  ], [...report.rank_seconds.entries()]);
}

// Only one page of rows is ever in the document.
function drawTensors() {
  const padded = text => text.replace(/\d+/g, digits => digits.padStart(12, "0"));
  const columns = [
    {label: "Name", style: "name", key: t => padded(t.name), cell: t => visible(t.name)},
    {label: "Shape", key: t => t.shape.reduce((a, b) => a * b, 1), cell: t => t.shape.join(" \u00d7 ")},
    {label: "Dtype", key: t => t.dtype, cell: t => t.dtype},
    {label: "Scheme", key: schemeOf, cell: t => "tied_to" in t ? "tied to " + visible(t.tied_to) : schemeOf(t)},
    {label: "Before", style: "number", key: before, cell: t => size(before(t))},
    {label: "After", style: "number", key: after, cell: t => size(after(t))},
    {label: "Error", style: "number", key: t => t.rel_error ?? Infinity, cell: t => figure(t.rel_error)},
  ];
  let sorted = report.tensors, shown = sorted, first = 0, sortedBy = null, direction = 1;

  function drawPage(start) {
    first = start;
    drawTable("tensors", columns, shown.slice(first, first + PAGE_ROWS));
    sortedBy?.heading.parentNode.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    const end = Math.min(first + PAGE_ROWS, shown.length);
    byId("range").textContent = shown.length ? `${count(first + 1)} to ${count(end)} of ${count(shown.length)}` : "none";
    byId("previous").disabled = first === 0;
    byId("next").disabled = end === shown.length;
  }

  function filter() {
    const wanted = byId("filter").value.trim().toLowerCase();
    shown = sorted.filter(tensor => tensor.name.toLowerCase().includes(wanted) || schemeOf(tensor).includes(wanted));
    drawPage(0);
  }

  function sortBy(column) {
    direction = column === sortedBy ? -direction : column.style === "number" ? -1 : 1;
    sortedBy = column;
    sorted = report.tensors.map(tensor => [column.key(tensor), tensor])
      .sort(([a], [b]) => direction * ((a > b) - (a < b))).map(([, tensor]) => tensor);
    filter();
    column.heading.focus();
  }

  for (const column of columns) column.heading = make("button", {onclick: () => sortBy(column)}, column.label);
  byId("filter").oninput = filter;
  byId("previous").onclick = () => drawPage(first - PAGE_ROWS);
  byId("next").onclick = () => drawPage(first + PAGE_ROWS);
  drawPage(0);
}

function drawConversion() {
  byId("conversion").hidden = false;
  drawSizeChoice();
  drawSummary();
  drawSizes();
  drawErrors();
  drawRanks();
  drawTensors();
}
