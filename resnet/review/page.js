// Names reach the page only as text nodes and attributes' values, never as markup.
"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { items, names } = data;
const STORE = `resnet-review-${data.key}`;
const HEADINGS = { suspect: "Suspect labels", unlabelled: "Pictures to label" };
const MOST_UNDONE = 1000;

// An answer holds its rows, so it is still saved when a later page of the same review does not ask its question.
// A row is [the image's cell, the class's number or null, the label, whether the picture is new].
let state = { answers: {}, ticks: {}, history: [], at: null, isSaved: true };
let isKept = true;

const keyOf = (item) => JSON.stringify([item.split, item.image, item.class]);
const places = new Map(items.map((item, place) => [keyOf(item), place]));
const position = () => places.get(state.at) ?? Math.max(nextOpen(-1), 0);
const ticksOf = (item) => state.ticks[keyOf(item)] ?? item.guessed;
const percent = (score) => `${(100 * score).toFixed(score < 0.01 || score > 0.99 ? 1 : 0)}%`;
const quoted = (index) => `\u201c${names[index]}\u201d`;

function nextOpen(after) {
  const isOpen = (item) => !state.answers[keyOf(item)];
  const later = items.findIndex((item, place) => place > after && isOpen(item));
  return later >= 0 ? later : items.findIndex(isOpen);
}

function load() {
  try {
    state = (isKept && JSON.parse(localStorage.getItem(STORE))) || state;
  } catch {
    isKept = false;
  }
}

// Another tab may have decided something meanwhile, so a change begins from what is stored.
function change(action) {
  const place = position();
  load();
  state.at = items.length ? keyOf(items[place]) : null;
  action(items[place], place);
  try {
    localStorage.setItem(STORE, JSON.stringify(state));
  } catch {
    isKept = false;
  }
  show();
}

function rowsOf(item, isAccepted) {
  const row = (index, isPresent) => [item.cell, index, isPresent ? "present" : "absent", item.kind !== "suspect"];
  if (item.kind === "suspect") {
    // A rejected suspect confirms its label, so that no later review asks again.
    const own = row(item.class, item.isLabelled !== isAccepted);
    return isAccepted && item.instead !== null ? [own, row(item.instead, true)] : [own];
  }
  if (!isAccepted) return [];
  const ticks = ticksOf(item);
  const shown = data.isSingleLabel ? [] : item.offered.map(([index]) => index);
  return [...new Set([...ticks, ...shown])].map((index) => row(index, ticks.includes(index)));
}

function record(item, isAccepted) {
  const key = keyOf(item);
  state.history = [...state.history.slice(-MOST_UNDONE), [key, state.answers[key] ?? null]];
  state.answers[key] = { isAccepted, rows: rowsOf(item, isAccepted), ticks: state.ticks[key] };
  state.isSaved = false;
}

function answer(isAccepted) {
  if (!items.length) return;
  change((item, place) => {
    record(item, isAccepted);
    state.at = keyOf(items[nextOpen(place)] ?? item);
  });
}

function undo() {
  change(() => {
    if (!state.history.length) return;
    const [key, before] = state.history.pop();
    if (before) [state.answers[key], state.ticks[key]] = [before, before.ticks];
    else delete state.answers[key];
    [state.at, state.isSaved] = [key, false];
  });
}

function tick(index, mayUntick = true) {
  change((item) => {
    const others = ticksOf(item).filter((each) => each !== index);
    const isRemoved = mayUntick && others.length < ticksOf(item).length;
    state.ticks[keyOf(item)] = data.isSingleLabel ? [index] : isRemoved ? others : [...others, index];
    if (state.answers[keyOf(item)]?.isAccepted) record(item, true);
  });
}

function goTo(place) {
  if (items[place]) change(() => (state.at = keyOf(items[place])));
}

// Earlier corrections may have been edited since, so they overrule the answers that this page no longer shows.
function corrections() {
  const answers = Object.entries(state.answers);
  const rowsIf = (isShown) => answers.filter(([key]) => places.has(key) === isShown).flatMap(([, each]) => each.rows);
  const rows = new Map([...rowsIf(false), ...data.earlier, ...rowsIf(true)].map((row) => [`${row[1]} ${row[0]}`, row]));
  const cells = [...rows.values()].map(([image, index, label, isNew]) => [image, data.cells[index] ?? "", label, isNew ? "yes" : ""]);
  const line = (row) => `${row.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",")}\r\n`;
  return `\ufeff${data.columns.join(",")}\r\n${cells.map(line).join("")}`;
}

function save() {
  change(() => {
    const file = new Blob([corrections()], { type: "text/csv" });
    element("a", { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
    state.isSaved = true;
  });
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function offeredFor(item) {
  const offered = new Map(item.offered);
  return [...offered, ...ticksOf(item).filter((index) => !offered.has(index)).map((index) => [index, null])];
}

function wordsFor(item) {
  if (item.kind !== "suspect") {
    const which = data.isSingleLabel ? "Which class is this?" : "Which classes are in this picture?";
    return [which, "The model's guesses are ticked. A digit changes a tick.", "Add with these labels", "Leave it out"];
  }
  const labels = item.labels.map(quoted).join(", ") || "none";
  const evidence = `The score of ${quoted(item.class)} is ${percent(item.score)}. Labels now: ${labels}.`;
  if (item.instead !== null) return [`Change ${quoted(item.class)} to ${quoted(item.instead)}?`, evidence, "Change it", "Keep it"];
  if (item.isLabelled) return [`Remove ${quoted(item.class)}?`, evidence, "Remove it", "Keep it"];
  return [`Add ${quoted(item.class)}?`, evidence, "Add it", "It is not there"];
}

function showItem(item, place) {
  const given = state.answers[keyOf(item)];
  const [question, evidence, yes, no] = wordsFor(item);
  Object.assign(byId("picture"), { src: data.pictures[item.picture], alt: item.image });
  byId("place").textContent = `${place + 1} of ${items.length} \u00b7 ${item.split ?? "unlabelled"} \u00b7 ${item.image}`;
  byId("question").textContent = question;
  byId("evidence").textContent = evidence;
  for (const [button, text, isAccepted] of [[byId("accept"), yes, true], [byId("reject"), no, false]]) {
    button.lastElementChild.textContent = text;
    button.setAttribute("aria-pressed", given?.isAccepted === isAccepted);
  }
  byId("labelling").hidden = item.kind === "suspect";
  const boxes = (item.kind === "suspect" ? [] : offeredFor(item)).map(([index, score], number) => {
    const type = data.isSingleLabel ? "radio" : "checkbox";
    const box = element("input", { type, checked: ticksOf(item).includes(index), onchange: () => tick(index) });
    const key = number < 9 ? element("kbd", {}, `${number + 1}`) : "";
    return element("label", {}, box, key, names[index], element("small", {}, score === null ? "" : percent(score)));
  });
  byId("ticks").replaceChildren(...boxes);
}

function show() {
  const place = position();
  const given = items.map((item) => state.answers[keyOf(item)]);
  const counts = `${given.filter(Boolean).length} of ${items.length} decided, ${given.filter((each) => each?.isAccepted).length} accepted`;
  byId("progress").textContent = (items.length ? counts : "Nothing to review") + (state.isSaved ? "" : ", not saved yet");
  byId("undo").disabled = !state.history.length;
  byId("warning").hidden = isKept;
  byId("card").hidden = !items.length;
  if (!items.length) return;
  showItem(items[place], place);
  tiles.forEach((tile, number) => {
    tile.setAttribute("aria-current", number === place);
    if (given[number]) tile.dataset.answer = given[number].isAccepted ? "accepted" : "rejected";
    else delete tile.dataset.answer;
  });
  const list = tiles[place].parentElement;
  list.scrollLeft = tiles[place].offsetLeft - list.clientWidth / 2;
}

function onSearchKey(event) {
  const search = event.target;
  const typed = search.value.trim();
  if (event.key === "Enter" && typed) {
    const index = names.includes(typed) ? names.indexOf(typed) : names.findIndex((name) => name.toLowerCase() === typed.toLowerCase());
    search.setCustomValidity(index < 0 ? "The model has no such class." : "");
    if (!search.reportValidity()) return;
    tick(index, false);
  }
  search.setCustomValidity("");
  if (event.key === "Enter" || event.key === "Escape") {
    search.value = "";
    search.blur();
  }
}

function onKey(event) {
  if (event.target === byId("search")) return onSearchKey(event);
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const item = items[position()];
  const moves = { ArrowLeft: () => goTo(position() - 1), ArrowRight: () => goTo(position() + 1) };
  const actions = { y: () => answer(true), n: () => answer(false), u: undo, s: save };
  if (item?.kind === "unlabelled") {
    offeredFor(item).slice(0, 9).forEach(([index], number) => (actions[number + 1] = () => tick(index)));
    actions["/"] = () => byId("search").focus();
  }
  // A key that is held down must not decide pictures that nobody has seen.
  const action = moves[event.key] ?? (event.repeat ? null : actions[event.key?.toLowerCase()]);
  if (action) {
    event.preventDefault();
    action();
  }
}

const tiles = items.map((item, place) => {
  const picture = element("img", { src: data.pictures[item.picture], alt: item.image, loading: "lazy" });
  return element("button", { onclick: () => goTo(place), tabIndex: -1 }, picture);
});
for (const [kind, heading] of Object.entries(HEADINGS)) {
  const own = tiles.filter((_, place) => items[place].kind === kind);
  if (own.length) byId("lists").append(element("h3", {}, heading), element("div", { className: "list" }, ...own));
}
if (items.some((item) => item.kind === "unlabelled")) {
  for (const value of names) byId("classes").append(element("option", { value }));
}
byId("title").textContent = document.title = `Review of ${data.title}`;
byId("note").textContent = data.note;
byId("advice").textContent = `Decide, and save corrections.csv. ${data.advice}`;
byId("accept").onclick = () => answer(true);
byId("reject").onclick = () => answer(false);
byId("undo").onclick = undo;
byId("save").onclick = save;
addEventListener("keydown", onKey);
addEventListener("beforeunload", (event) => isKept || state.isSaved || event.preventDefault());
load();
show();
