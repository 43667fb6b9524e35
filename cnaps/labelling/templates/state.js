// The page's state, and all that follows from it. Every view is drawn from here, and nothing here draws.
const data = JSON.parse(document.getElementById("data").textContent);
const edits = new Edits(data);
const PER_PAGE = 120;

const state = {
  // Its `items` stay as they are, so that an image keeps its place when it gets a label.
  view: { key: "all", title: "All", items: data.items },
  cursor: 0, // or null past the last image, so that one more word replaces no label
  page: 0,
  anchor: 0,
  isPicked: false, // the user clicked the cursor's image
  selected: new Set(),
  isEnlarged: false,
  typed: "",
  offered: 0,
  drafts: new Map(), // new names in "Edit classes" that aren't confirmed yet
  message: "",
};

const count = new Intl.NumberFormat("en").format;
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const nameOf = (label) => (label === data.none ? "none of them" : label);
const between = (a, b) => Array.from({ length: Math.abs(a - b) + 1 }, (_, i) => Math.min(a, b) + i);

// An image's label has one meaning everywhere: the one that was given, or else the proposal.
const given = (item) => edits.given.get(item.path);
const proposed = (item) => (item.label === null ? undefined : edits.present(item.label));
const current = (item) => given(item) ?? proposed(item);
const truthOf = (item) => (item.truth == null ? undefined : edits.present(item.truth));
const isOpen = (item) => given(item) === undefined;
const isWrong = (item) => item.truth != null && truthOf(item) !== proposed(item);

function tally(pairs) {
  const counts = new Map();
  for (const [key, number] of pairs) counts.set(key, (counts.get(key) ?? 0) + number);
  return counts;
}

const classCounts = () => tally([...new Map([...edits.before, ...edits.given]).values()].flatMap((label) => edits.namesIn(label)).map((name) => [name, 1]));

/** The choices of what to show, each with its images. */
function views() {
  const { items } = data;
  const byClass = new Map([data.none, ...edits.classes].map((name) => [name, []]));
  for (const item of items) for (const name of edits.namesIn(current(item))) byClass.get(name)?.push(item);
  const isUnknown = (item) => (isOpen(item) ? item.unknown : given(item) === data.none);
  const always = [
    { key: "all", title: "All", items },
    { key: "open", title: "Not labelled yet", items: items.filter(isOpen) },
    { key: "labelled", title: "Labelled", items: items.filter((item) => !isOpen(item)) },
    { key: "unknown", title: "Unknown, or none of them", items: items.filter(isUnknown) },
  ];
  const suspects = data.suspects.map((i) => data.examples[i]);
  const isSuspect = (item) => isOpen(item) && proposed(item) !== edits.present(item.looks_like);
  const optional = [
    { key: "wrong", title: "Wrong", items: items.filter(isWrong) },
    { key: "suspects", title: "Examples that look mislabelled", items: suspects.filter(isSuspect) },
    { key: "examples", title: "Examples", items: Object.values(data.examples) },
  ];
  const classes = edits.classes.map((name) => ({ key: `class ${name}`, title: name, items: byClass.get(name) }));
  const all = [...always, ...optional.filter((each) => each.items.length), ...classes];
  return all.some(({ key }) => key === state.view.key) ? all : [...all, state.view];
}

function show(view) {
  Object.assign(state, { view, selected: new Set(), isEnlarged: false, message: "" });
  move(0);
}

function move(index, extend = false) {
  const { items } = state.view;
  const cursor = Math.max(0, Math.min(index, items.length - 1));
  Object.assign(state, { cursor: items.length ? cursor : null, page: Math.floor(cursor / PER_PAGE), isPicked: false });
  if (extend && items.length) state.selected = new Set(between(state.anchor, cursor));
  else state.anchor = cursor;
}

/** What a step did, in words. */
function told(step) {
  if (step.rename) {
    const [from, to] = step.rename;
    const size = counted(step.count ?? 0, "label");
    if (to === data.none) return `Deleted “${from}”, and made its ${size} “none of them”`;
    return `${step.merges ? "Merged" : "Renamed"} “${from}” to “${to}”, with its ${size}`;
  }
  const [images, names] = [counted(step.labels.length, "image"), [...new Set(step.labels.map(([, label]) => label))]];
  if (names[0] === null) return `Cleared the label of ${images}`;
  return `Labelled ${images} ${names.length > 1 ? `with ${names.length} classes` : `“${nameOf(names[0])}”`}`;
}

function edit(step) {
  const before = edits.classes.length;
  edits.add(step);
  state.message = `${told(step)}${edits.classes.length > before ? ", a new class" : ""}.`;
}

/** Give the images at these positions what `labelOf` returns, and go on to the next one without a label. */
function relabel(positions, labelOf) {
  const { items } = state.view;
  const indices = positions.filter((index) => labelOf(items[index]) !== undefined);
  if (!indices.length) {
    state.message = positions.length ? "Nothing was changed." : "Nothing was labelled: pick an image first.";
    return;
  }
  edit({ labels: indices.map((index) => [items[index].path, labelOf(items[index])]) });
  state.selected.clear();
  goOnFrom(indices.reduce((a, b) => Math.max(a, b)));
}

/** Tick a label on these images, or untick it if all have it. The frame stays, for the next label. */
function tick(positions, name) {
  const items = positions.map((index) => state.view.items[index]);
  if (!items.length) return relabel([], () => name);
  const names = (item) => edits.namesIn(current(item));
  const added = items.every((item) => names(item).includes(name)) ? [] : name.split(edits.classes.includes(name) ? data.joined : /[|;,]/).map(tidy).filter(Boolean);
  const label = (item) => [...new Set([...names(item).filter((each) => each !== name), ...added])].sort().join(data.joined);
  edit({ labels: items.map((item) => [item.path, label(item) || data.none]) });
}

function goOnFrom(index) {
  const { items } = state.view;
  const next = items.findIndex((item, i) => i >= index && isOpen(item));
  move(next < 0 ? index : next);
  if (next >= 0) return;
  const left = items.filter(isOpen).length;
  state.cursor = null;
  state.message += left ? ` Further up, ${counted(left, "image")} here can still be labelled.` : " That was the last image here.";
}

function rename(from, to) {
  state.drafts.delete(from);
  edit({ rename: [from, to], count: classCounts().get(from) ?? 0, merges: edits.classes.includes(to) });
}

function travel(direction) {
  const step = edits.travel(direction);
  if (!step) return;
  state.message = `${direction < 0 ? "Undid" : "Redid"}: ${told(step)}.`;
  state.selected.clear();
  const paths = new Set(step.labels?.map(([path]) => path));
  const first = state.view.items.findIndex((item) => paths.has(item.path));
  if (first >= 0) (direction < 0 ? move : goOnFrom)(first);
}

const tidy = (text) => text.normalize("NFC").trim().replace(/\s+/g, " ");
const folded = (text) => text.normalize("NFKD").toLowerCase().replace(/\p{Diacritic}/gu, "").replace(/[\s_-]+/g, " ").trim();
const NONE_WORDS = ["none of them", "none", "unknown"];
const MAX_OFFERS = 8;

/** What a typed name means: the same text, one that differs in case or accents, or a word for none of them. */
function existing(name, among = edits.classes) {
  const alike = among.find((known) => tidy(known) === name) ?? among.find((known) => folded(known) === folded(name));
  return alike ?? (NONE_WORDS.includes(folded(name)) ? data.none : undefined);
}

/** Enter takes the first offer, which is never a longer name: `hat` must not turn into `hatchback`. */
function offers() {
  const name = tidy(state.typed);
  const same = existing(name);
  const longer = edits.classes.filter((known) => known !== same && ` ${folded(known)}`.includes(` ${folded(name)}`));
  const isNew = same === undefined || (tidy(same) !== name && same !== data.none);
  return !name ? [] : [...(same === undefined ? [] : [same]), ...(isNew ? [name] : []), ...longer].slice(0, MAX_OFFERS);
}

/** What a class would be called if its draft were confirmed, or undefined if that changes nothing. */
function draftedName(name) {
  const typed = tidy(state.drafts.get(name) ?? "");
  if (!typed || typed === tidy(name)) return undefined;
  return existing(typed, edits.classes.filter((other) => other !== name)) ?? typed;
}

/** Two classes that the commands would refuse as one class in two spellings, if there are any. */
function lookAlikes() {
  const seen = new Map();
  for (const name of edits.classes) {
    const key = name.normalize("NFKC").toLowerCase().replace(/[\s_.,'’-]/g, "");
    if (seen.has(key)) return [name, seen.get(key)];
    seen.set(key, name);
  }
  return undefined;
}
