// The filters: what they are, in the address and in the form, and which cases and findings they let through.
const FIELDS = all("#filters [name]");

function readFilters() {
  const given = new URLSearchParams(location.search);
  return Object.fromEntries(FIELDS.map(({ name }) => [name, given.get(name) ?? ""]));
}

function addressWith(filters, hash) {
  const address = new URL(location.href);
  for (const { name } of FIELDS) filters[name] ? address.searchParams.set(name, filters[name]) : address.searchParams.delete(name);
  address.hash = hash;
  return address;
}

function showFilters(filters) {
  for (const field of FIELDS) {
    const value = filters[field.name];
    // A link may come from a run that had other values. The form must still say what is in force.
    if (field.options && ![...field.options].some((option) => option.value === value)) field.add(new Option(value, value));
    if (field.value !== value) field.value = value;
  }
  const chosen = Object.values(filters).filter(Boolean).length;
  one("#filter-count").textContent = chosen ? ` (${chosen})` : "";
}

// A word must start where a word of the text does, so that "hang" does not find "unchanged".
// In the name of an operation it may be spelled as in a user's code, such as F.mse_loss.
function searchWords(filters) {
  const starting = (word) => new RegExp(`(?<![\\p{L}\\p{N}])${word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")}`, "iu");
  return filters.q.split(/\s+/).filter(Boolean).map((typed) => ({
    word: starting(typed),
    name: starting(typed.replace(/^torch\.distributed\./, "dist.").replace(/^(torch|tensor|f)\.(?=.)/i, "")),
    digest: typed.match(/[0-9a-f]{12}$/)?.[0],
  }));
}

const isWanted = (wanted, value) => (wanted.endsWith(".*") ? value.startsWith(wanted.slice(0, -1)) : value === wanted);

const valueAt = ({ columns }, row) => (name) => columns[name].values[columns[name].codes[row]];

// A program is shown for each collective in it, and a long one for `dataflow` too.
function shownFor(value) {
  if (value("family") === "dtensor") return [value("op")];
  return [...new Set([value("op"), ...value("ops").split(" "), ...(value("family") === "dataflow" ? ["dataflow"] : [])])];
}

// Its failure counts only for the call that is blamed, and a long program's also for `dataflow`.
const kindFor = (value, op) => (value("finding") && op !== value("op") && op !== value("family") ? "elsewhere" : value("kind"));

function matchingRows(data, filters) {
  const { columns, digests, findings } = data;
  const byId = new Map(findings.map((finding) => [finding.id, finding]));
  const test = (column, accepts) => {
    const { codes, values } = columns[column];
    const accepted = values.map(accepts);
    return (row) => accepted[codes[row]];
  };
  const tests = [];
  for (const [name, wanted] of Object.entries(filters)) {
    if (!wanted || name === "q") continue;
    if (name === "state") tests.push(test("finding", (id) => byId.get(id)?.state[0] === wanted));
    else if (name === "op") tests.push((row) => shownFor(valueAt(data, row)).some((op) => isWanted(wanted, op)));
    else if (name === "pass") tests.push(test("fired", (names) => names.split(" ").includes(wanted)));
    else tests.push(test(name, (value) => isWanted(wanted, value)));
  }
  for (const { word, name, digest } of searchWords(filters)) {
    const places = ["mode", "verdict", "dtype", "shapes", "options", "message"].map((column) => test(column, (text) => word.test(text)));
    places.push(...["op", "ops"].map((column) => test(column, (text) => name.test(text))));
    places.push(test("finding", (id) => word.test(`${id} ${byId.get(id)?.title ?? ""}`)));
    tests.push((row) => (digest && digests[row] === digest) || places.some((has) => has(row)));
  }
  return columns.op.codes.map((_, row) => row).filter((row) => tests.every((passes) => passes(row)));
}

// A finding passes by its own facts, or with any of its cases.
function matchingFindings({ columns, findings }, filters, rows) {
  const hit = new Set(rows.map((row) => columns.finding.values[columns.finding.codes[row]]));
  const words = searchWords(filters);
  const holds = (finding, name, wanted) => {
    if (name === "q") return words.every((each) => each.word.test(finding.text) || each.name.test(finding.op[0]));
    return [finding[name === "finding" ? "id" : name]].flat().some((value) => isWanted(wanted, value));
  };
  const chosen = Object.entries(filters).filter(([, wanted]) => wanted);
  return new Set(findings.filter((f) => hit.has(f.id) || chosen.every((each) => holds(f, ...each))).map((f) => f.id));
}
