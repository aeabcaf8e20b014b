// A table of buttons and links is one tab stop, and the arrow keys move within it.
const stopsOf = (element) => all("button, a", element);

function makeOneTabStop(table, current) {
  const stops = stopsOf(table);
  current ??= stops.find((stop) => !stop.closest("[hidden]"));
  for (const stop of stops) stop.tabIndex = stop === current ? 0 : -1;
}

function nextStop(stop, key) {
  const cell = stop.closest("td, th");
  const step = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  const rows = all("tbody tr:not([hidden])", cell.closest("table"));
  const line = /Left|Right/.test(key) ? stopsOf(cell.parentElement) : rows.flatMap((row) => stopsOf(row.cells[cell.cellIndex]));
  return line[line.indexOf(stop) + step];
}

for (const table of all("table.heat")) {
  table.addEventListener("focusin", ({ target }) => makeOneTabStop(table, target));
  table.addEventListener("keydown", (event) => {
    if (!event.key.startsWith("Arrow") || event.altKey || event.metaKey) return;
    event.preventDefault();
    nextStop(event.target, event.key)?.focus();
  });
}
