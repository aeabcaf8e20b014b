// Draws what the filters let through, and keeps the address up to date.
const PAGE = 25;
const unpacked = (async () => {
  const bytes = Uint8Array.from(atob(one("#case-data").textContent), (each) => each.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
})();
let shown = PAGE;
let drawnFor = null;
let typing = false;

const add = (parent, tag, properties = {}) => Object.assign(parent.appendChild(document.createElement(tag)), properties);

function drawFindings(data, filters, rows) {
  const matching = matchingFindings(data, filters, rows);
  for (const finding of all(".finding")) finding.hidden = !matching.has(finding.id);
  for (const group of all("[data-group]")) group.hidden = !group.querySelector(".finding:not([hidden])");
  one("#finding-count").textContent = `${matching.size} of ${data.findings.length} findings`;
}

function countCells(data, filters, rows) {
  const [cells, columns] = [new Map(), new Map()];
  for (const row of rows) {
    const value = valueAt(data, row);
    const ops = value("family") === "dtensor" ? ["dtensor.*"] : shownFor(value).filter((op) => !filters.op || isWanted(filters.op, op));
    const column = `${value("mode")} ${value("size")}`;
    if (!columns.has(column)) columns.set(column, [value("mode"), value("size")]);
    for (const op of ops) {
      if (!cells.has(op)) cells.set(op, {});
      const counts = (cells.get(op)[column] ??= {});
      const kind = value("family") === "dtensor" ? value("kind") : kindFor(value, op);
      counts[kind] = (counts[kind] ?? 0) + (data.weights[row - data.digests.length] ?? 1);
    }
  }
  const place = ([mode, size]) => data.modes.indexOf(mode) * 1000 + Number(size);
  return [cells, [...columns.values()].sort((a, b) => place(a) - place(b))];
}

function drawHeatMap(data, filters, rows) {
  const [cells, columns] = countCells(data, filters, rows);
  const table = one("#heat-map");
  table.replaceChildren();
  const [head, body] = [table.createTHead(), table.createTBody()];
  const [modes, sizes] = [head.insertRow(), head.insertRow()];
  add(modes, "td");
  add(sizes, "td", { textContent: "world size", className: "soft" });
  for (const [mode, own] of Map.groupBy(columns, ([mode]) => mode)) add(modes, "th", { textContent: mode, scope: "colgroup", colSpan: own.length });
  for (const [, size] of columns) add(sizes, "th", { textContent: size, scope: "col" });
  for (const op of [...cells.keys()].sort()) {
    const line = body.insertRow();
    const heading = add(line, "th", { scope: "row" });
    for (const part of op.split(/(?<=[._])/)) heading.append(part, document.createElement("wbr"));
    for (const [mode, size] of columns) {
      const [cell, counts] = [line.insertCell(), cells.get(op)[`${mode} ${size}`]];
      if (!counts) continue;
      const [kind, symbol, meaning] = data.kinds.find(([kind]) => counts[kind]);
      const total = Object.values(counts).reduce((a, b) => a + b);
      const ariaLabel = `${op}, ${mode}, world size ${size}: ${meaning} in ${counts[kind]} of ${total}`;
      const button = add(cell, "button", { type: "button", className: kind, ariaLabel, textContent: `${symbol} ${counts[kind]}` });
      if (counts[kind] < total) add(button, "span", { textContent: `/${total}` });
      Object.assign(button.dataset, { op, mode, size });
    }
  }
  makeOneTabStop(table);
}

function drawPlacements(data, rows) {
  const table = one("#placement-table");
  if (!table) return;
  const ops = new Set(rows.map((row) => valueAt(data, row)("op")));
  for (const button of all("button", table)) button.closest("tr").hidden = !ops.has(button.dataset.op);
  one("#placement-count").textContent = `${all("tbody tr:not([hidden])", table).length} of ${table.tBodies[0].rows.length} operations`;
  makeOneTabStop(table);
}

function drawCases(data, matching) {
  const rows = matching.filter((row) => row < data.digests.length);
  const titles = new Map(data.findings.map(({ id, title }) => [id, title]));
  const labels = all("#case-table th").map((heading) => heading.textContent);
  const body = one("#case-table tbody");
  body.replaceChildren();
  for (const row of rows.slice(0, shown)) {
    const [value, line] = [valueAt(data, row), body.insertRow()];
    const [name, verdict, calls, ran, options, message] = labels.map((label) => {
      const cell = line.insertCell();
      cell.dataset.label = label;
      return cell;
    });
    name.textContent = `${value("prefix")}-${data.digests[row]}`;
    add(verdict, "span", { className: `tag ${value("kind")}`, textContent: value("verdict") });
    const ops = value("ops").split(" ");
    for (const op of ops) add(calls, "div", { textContent: op + (value("finding") && ops.length > 1 && op === value("op") ? " (failed)" : "") });
    ran.textContent = `${value("mode")}, ${value("size")} rank${value("size") === "1" ? "" : "s"}, ${value("dtype")} ${value("shapes")}`;
    options.textContent = value("options");
    if (value("finding")) add(message, "a", { href: `#${value("finding")}`, textContent: titles.get(value("finding")) ?? value("finding") });
    if (value("message")) add(message, "div", { textContent: value("message") });
  }
  one("#case-count").textContent = `Showing ${Math.min(shown, rows.length)} of ${rows.length} matching cases, worst first.`;
  one("#more").hidden = rows.length <= shown;
}

async function draw() {
  const data = await unpacked;
  const filters = readFilters();
  if (drawnFor === JSON.stringify([filters, shown])) return;
  drawnFor = JSON.stringify([filters, shown]);
  const rows = matchingRows(data, filters);
  showFilters(filters);
  drawFindings(data, filters, rows);
  drawHeatMap(data, filters, rows);
  drawPlacements(data, rows);
  drawCases(data, rows);
}

// The browser has decoded the address already, whatever is in it.
const linked = () => one(":target") ?? document.getElementById(location.hash.slice(1));

async function followAddress({ scroll }) {
  await draw();
  const target = linked();
  if (target?.matches(".finding")) {
    if (target.hidden) history.replaceState(null, "", addressWith({}, location.hash));
    await draw();
    target.open = true;
  }
  if (scroll) target?.scrollIntoView();
}

function go(filters, hash = "", replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", addressWith(filters, hash));
  shown = PAGE;
  return draw();
}

async function listCases(filters) {
  typing = false;
  await go(filters, "cases");
  one("#cases").focus();
  one("#cases").scrollIntoView();
}

// A run with only known faults can still have regressed, and only the diff knows.
async function announceRegression() {
  const [name, { findings, columns }] = [new URLSearchParams(location.search).get("regressed"), await unpacked];
  const what = findings.find(({ id }) => id === name)?.title ?? columns.op.values.find((op) => op === name);
  if (!what) return;
  const heading = one("h1");
  heading.after(add(document.body, "p", { className: "soft", textContent: `Taken by itself: ${heading.textContent}` }));
  Object.assign(heading, { className: "exit-1", textContent: (document.title = `Regressed since the earlier run: ${what}`) });
  const summary = document.getElementById(name)?.querySelector(":scope > summary");
  summary?.prepend(add(summary, "span", { className: "tag regressed", textContent: "regressed" }), " ");
}

async function copy(button) {
  const block = button.closest("div").querySelector("pre");
  try {
    await navigator.clipboard.writeText(block.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(block); // the clipboard is closed to pages served over plain HTTP
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

document.addEventListener("click", (event) => {
  const control = event.target.closest("a, button");
  const { op, mode, size, finding } = control?.dataset ?? {};
  if (control?.matches("[data-copy]")) copy(control);
  else if (op) listCases({ ...readFilters(), ...(mode && { mode, size }), ...(!(op.endsWith(".*") && readFilters().op) && { op }) });
  else if (finding) listCases({ finding }), event.preventDefault();
  else if (control?.matches('a[href^="#"]')) setTimeout(followAddress, 0, { scroll: true }); // it may be the address already
});
one("#filters").addEventListener("input", ({ target }) => {
  go(Object.fromEntries(FIELDS.map(({ name, value }) => [name, value])), "", typing && target.name === "q"); // a word is one step back
  typing = target.name === "q";
});
one("#filters").addEventListener("submit", (event) => event.preventDefault());
one("#clear").addEventListener("click", () => ((typing = false), go({})));
one("#more").addEventListener("click", () => ((shown *= 4), draw()));
addEventListener("popstate", () => ((typing = false), (shown = PAGE), followAddress({ scroll: false })));
addEventListener("pageshow", () => showFilters(readFilters())); // over what the browser remembers of the form
const bar = one("#filters");
one("#choices").open = matchMedia("(min-width: 700px)").matches;
new ResizeObserver(() => document.documentElement.style.setProperty("--bar", `${bar.offsetHeight}px`)).observe(bar);
announceRegression().then(() => followAddress({ scroll: true }));
