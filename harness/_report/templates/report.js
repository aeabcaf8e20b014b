"use strict";
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const PAGE = 25;

function filterFindings() {
  const words = one("#finding-search").value.toLowerCase().split(/\s+/);
  const state = one("#finding-state").value;
  for (const finding of all(".finding")) {
    const text = [finding.id, ...[...finding.querySelectorAll(":scope > summary, pre.wrap:first-child, p")].map((e) => e.textContent)];
    const lower = text.join(" ").toLowerCase();
    finding.hidden = Boolean(state && finding.dataset.state !== state) || !words.every((word) => lower.includes(word));
  }
  for (const group of all("[data-group]")) group.hidden = !group.querySelector(".finding:not([hidden])");
  one("#finding-count").textContent = `${all(".finding:not([hidden])").length} of ${all(".finding").length}`;
}

function filterPlacements() {
  const name = one("#placement-search").value.trim().toLowerCase().replace(/^(torch|dtensor|tensor|f)\./, "");
  const faulty = one("#placement-faulty").checked;
  const rows = all("#placement-table tbody tr");
  for (const row of rows) row.hidden = !row.querySelector("button").textContent.toLowerCase().includes(name) || (faulty && !row.querySelector("a"));
  one("#placement-count").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

function openLinkedFinding() {
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (!target?.matches(".finding")) return;
  one("#finding-search").value = one("#finding-state").value = "";
  filterFindings();
  target.open = true;
  target.scrollIntoView();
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

const cases = (async () => {
  const text = atob(one("#case-data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
})();
let shown = PAGE;

function matchingRows({ digest, ...columns }) {
  const form = new FormData(one("#case-filters"));
  let rows = digest.map((_, row) => row);
  for (const name of ["op", "mode", "world_size", "verdict"].filter((name) => form.get(name))) {
    const wanted = form.get(name);
    const found = columns[name].values.map((v) => (wanted.endsWith(".*") ? v.startsWith(wanted.slice(0, -1)) : v === wanted));
    rows = rows.filter((row) => found[columns[name].codes[row]]);
  }
  for (const word of form.get("text").toLowerCase().split(/\s+/).filter(Boolean)) {
    const hits = Object.values(columns).map(({ codes, values }) => [codes, values.map((v) => v.toLowerCase().includes(word))]);
    rows = rows.filter((row) => word.endsWith(digest[row]) || hits.some(([codes, found]) => found[codes[row]]));
  }
  return rows;
}

async function showCases() {
  const data = await cases;
  const rows = matchingRows(data);
  const body = one("#case-table tbody");
  body.replaceChildren();
  for (const row of rows.slice(0, shown)) {
    const value = (name) => data[name].values[data[name].codes[row]];
    const line = body.insertRow();
    line.insertCell().textContent = `${value("op")}-${data.digest[row]}`;
    for (const name of ["mode", "world_size", "dtype", "shapes", "verdict", "options", "message"]) {
      const cell = line.insertCell();
      const linked = name === "verdict" && value("finding");
      const holder = linked ? cell.appendChild(document.createElement("a")) : cell;
      if (linked) holder.href = `#${value("finding")}`;
      holder.textContent = value(name);
    }
  }
  one("#case-count").textContent = `Showing ${Math.min(shown, rows.length)} of ${rows.length} matching cases, worst first.`;
  one("#more").hidden = rows.length <= shown;
}

function filterCases(values) {
  for (const field of all("#case-filters [name]")) field.value = values[field.name] ?? "";
  shown = PAGE;
  showCases();
  one("#cases").focus();
  one("#cases").scrollIntoView();
}

document.addEventListener("click", ({ target }) => {
  const { op, mode, size, finding } = target.dataset;
  if (target.matches("[data-copy]")) copy(target);
  else if (op) filterCases({ op, mode, world_size: size });
  else if (finding) filterCases({ text: finding });
  else if (target.matches('a[href^="#"]')) setTimeout(openLinkedFinding);
});
one("#more").addEventListener("click", () => ((shown *= 4), showCases()));
one("#case-filters").addEventListener("input", () => ((shown = PAGE), showCases()));
one("#case-filters").addEventListener("reset", () => setTimeout(showCases));
one("#case-filters").addEventListener("submit", (event) => event.preventDefault());
one("#finding-search").addEventListener("input", filterFindings);
one("#finding-state").addEventListener("input", filterFindings);
for (const field of all("#placement-search, #placement-faulty")) field.addEventListener("input", filterPlacements);
if (one("#placement-table")) filterPlacements();
addEventListener("hashchange", openLinkedFinding);
filterFindings();
openLinkedFinding();
showCases();
