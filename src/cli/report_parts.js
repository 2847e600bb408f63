// What every report draws with.
const byId = id => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);

// Children are appended as nodes or as text, and never parsed.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const most = (items, of) => items.reduce((best, item) => Math.max(best, of(item)), 0);
const count = number => number.toLocaleString("en");
const figure = number => number === null ? "unknown" : number === 0 ? "0" : number.toPrecision(3);
const percent = share => Number.isFinite(share) ? (100 * share).toFixed(1) + "%" : "";
const visible = text => text.replace(/[\x00-\x1f\x7f\u202a-\u202e\u2066-\u2069]/g,
                                     control => "\\u" + control.charCodeAt(0).toString(16).padStart(4, "0"));

function size(bytes) {
  let power = 0;
  for (; bytes >= 999.5; power++) bytes /= 1000;
  return (power ? bytes.toPrecision(3) : bytes) + " " + ["B", "kB", "MB", "GB", "TB", "PB"][power];
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    groups.has(key) ? groups.get(key).push(item) : groups.set(key, [item]);
  }
  return groups;
}

// A column is {heading, style, cell}.
function drawTable(id, columns, rows) {
  const cells = (tag, content) => columns.map(column => make(tag, {className: column.style ?? ""}, content(column)));
  const head = make("tr", {}, ...cells("th", column => column.heading));
  for (const cell of head.children) cell.classList.remove("name", "rule");
  const body = rows.map(row => make("tr", {}, ...cells("td", column => column.cell(row))));
  byId(id).replaceChildren(make("table", {}, make("thead", {}, head), make("tbody", {}, ...body)));
}

const bar = pieces => make("div", {className: "bar"}, ...pieces.map(
  ([share, colour]) => make("span", {style: `width: ${100 * share || 0}%; background: var(--${colour})`})));

const card = (label, value, detail) => make("div", {}, make("small", {}, label), make("b", {}, value), detail);

function drawTitle(text) {
  document.title = byId("title").textContent = visible(text);
}
