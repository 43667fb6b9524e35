// The keyboard, the mouse and taps. Every character goes to the class field, so no word can set off a command.
const hasKeyboard = matchMedia("(pointer: fine)").matches;
let isErasing = false; // the field has just been emptied, and one more Delete is a slip

/** Change the state and draw it. Text that was left in the class field is dropped, unless this is typing. */
function act(change, isTyping = false) {
  const before = [state.cursor, state.view, state.isEnlarged];
  if (!isTyping) Object.assign(state, { typed: "", offered: 0 });
  change();
  draw();
  const hasMoved = [state.cursor, state.view, state.isEnlarged].some((value, i) => value !== before[i]);
  if (state.cursor !== null && (hasMoved || (isTyping && !state.selected.size))) framed().scrollIntoView({ block: "nearest" });
}

function refocus() {
  isErasing = false;
  if (!$("editor").open) $(hasKeyboard ? "name" : "grid").focus({ preventScroll: true });
}

const label = (name) => (data.joined && name !== data.none ? tick(targets(), name) : relabel(targets(), () => name));

function takeOffer(index) {
  const name = offers()[index];
  if (name !== undefined) act(() => label(name));
}

function toggle(index) {
  if (index !== null && !state.selected.delete(index)) state.selected.add(index);
}

const actions = {
  accept: () => relabel(targets(), current),
  none: () => label(data.none),
  clear: () => relabel(targets(), (item) => (isOpen(item) ? undefined : null)),
  all: () => (state.selected = new Set(state.selected.size === state.view.items.length ? [] : state.view.items.keys())),
  previous: () => move((state.page - 1) * PER_PAGE),
  next: () => move((state.page + 1) * PER_PAGE),
  undo: () => (state.drafts.size ? state.drafts.clear() : travel(-1)),
  redo: () => travel(1),
  merge: () => rename(...lookAlikes()),
  recover() {
    const { keys, labels } = edits.lacking();
    edit({ labels });
    edits.leaveOut(keys);
  },
  discard: () => edits.leaveOut(edits.lacking().keys),
  enlarge() {
    state.isEnlarged = !state.isEnlarged && state.view.items.length > 0;
    state.selected.clear();
  },
  edit() {
    state.message = "";
    $("editor").showModal();
  },
  save() {
    if (!edits.changes().size && !edits.saves) return (state.message = "There is nothing to save yet.");
    const href = URL.createObjectURL(new Blob([edits.save()], { type: "text/csv" }));
    element("a", { href, download: edits.file }).click();
    requestAnimationFrame(() => $("saved").scrollIntoView({ block: "nearest" }));
  },
};

/** What a key does while the class field holds text, if anything beside editing it. */
function typingCommand({ key }) {
  const names = offers();
  const offer = (index) => () => act(() => (state.offered = Math.max(0, Math.min(index, names.length - 1))), true);
  if (key === "ArrowDown" || key === "ArrowUp") return offer(state.offered + (key === "ArrowDown" ? 1 : -1));
  if (key === "Escape") return () => act(() => {});
  const longer = names.findIndex((name, i) => i > state.offered && edits.classes.includes(name));
  return key === "Tab" && longer >= 0 ? offer(longer) : undefined;
}

/** The change that a key makes while the class field is empty. */
function command(event) {
  const { key, shiftKey } = event;
  if (event.getModifierState("AltGraph")) return undefined;
  if (event.ctrlKey || event.metaKey) {
    const all = $("editor").open ? undefined : actions.all;
    return { a: all, y: actions.redo, z: shiftKey ? actions.redo : actions.undo }[key.toLowerCase()];
  }
  if ($("editor").open) return undefined;
  if (event.altKey) {
    const name = [data.none, ...edits.classes][event.code.match(/^Digit(\d)$/)?.[1]];
    return name === undefined ? undefined : event.repeat ? () => {} : () => label(name);
  }
  const row = state.isEnlarged ? 1 : getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row }[key];
  if (step) return () => move(state.cursor === null ? state.anchor : state.cursor + step, shiftKey);
  return {
    Enter: event.repeat ? () => {} : actions.accept,
    " ": shiftKey ? () => toggle(state.cursor) : actions.enlarge,
    Delete: isErasing || event.repeat ? undefined : actions.clear,
    Escape: () => (state.isEnlarged ? actions.enlarge() : state.selected.clear()),
    PageUp: actions.previous,
    PageDown: actions.next,
  }[key];
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const hasControl = event.ctrlKey || event.metaKey;
  const isOwnKey = target.matches("select") || (target.matches("button, summary") && (key === "Enter" || key === " "));
  if (event.isComposing || (isOwnKey && !hasControl)) return;
  const isSave = hasControl && !event.altKey && key.toLowerCase() === "s";
  const change = isSave ? actions.save : state.typed ? undefined : command(event);
  const action = change ? () => act(change) : state.typed ? typingCommand(event) : undefined;
  if (action) {
    event.preventDefault();
    isErasing = false;
    action();
  } else if (key.length === 1 && !hasControl && !$("editor").open) $("name").focus({ preventScroll: true });
});

$("name").oninput = () => {
  isErasing = true;
  act(() => Object.assign(state, { typed: $("name").value, offered: 0 }), true);
};
$("naming").onsubmit = (event) => {
  event.preventDefault();
  takeOffer(state.offered);
  refocus();
};
for (const button of document.querySelectorAll("[data-action]")) button.onclick = () => act(actions[button.dataset.action]);

// The second half of a double click would land on the next image or class.
const REPEATABLE = "#grid, input, code, [data-action=undo], #redo, .paging";
const ignoreSecondClick = (event) => event.detail > 1 && !event.target.closest(REPEATABLE) && (event.preventDefault(), event.stopPropagation());
document.addEventListener("click", ignoreSecondClick, true);
// A clicked button would keep the focus, and with it Enter and Space.
document.addEventListener("click", (event) => {
  const isControl = event.composedPath().some((each) => each.matches?.("button, summary, #grid, #offers"));
  if (event.detail && isControl) refocus();
});

$("editor").onclose = () => {
  act(() => [...state.drafts.keys()].forEach(confirmDraft));
  refocus();
};
$("grid").onclick = (event) => {
  const card = event.target.closest("figure");
  if (!card) return;
  const [index, adds] = [Number(card.id.slice("image-".length)), event.ctrlKey || event.metaKey || !hasKeyboard];
  act(() => {
    // The frame joins a selection only if the user put it there, and can still see it.
    state.selected = new Set(adds && (state.selected.size || (state.isPicked && index !== state.cursor)) ? targets() : []);
    move(index, event.shiftKey);
    if (adds) toggle(index);
    state.isPicked = !adds;
  });
};
$("grid").ondblclick = () => hasKeyboard && act(actions.enlarge);
// The list keeps the focus while it is typed into.
$("filter").onpointerdown = $("filter").onkeydown = ({ type }) => ($("filter").isTyped = type === "keydown");
$("filter").onchange = () => {
  act(() => show(views().find(({ key }) => key === $("filter").value)));
  if (!$("filter").isTyped) refocus();
};

// The toolbar stays in sight, and images must not scroll under it.
new ResizeObserver(() => document.body.style.setProperty("--height", `${$("tools").offsetHeight}px`)).observe($("tools"));
addEventListener("resize", drawClasses);
// The same page in another tab.
addEventListener("storage", (event) => event.key === edits.key && (edits.load(), draw()));
addEventListener("beforeunload", (event) => edits.isStored || !edits.changes().size || event.preventDefault());

$("truth").open = data.classes.length <= 12 && matchMedia("(min-width: 601px) and (min-height: 501px)").matches;
$("edit").hidden = Boolean(data.joined);
edits.forgetHeld();
// After a reload, go on from the first image without a label.
if (data.items.length) goOnFrom(0);
else move(0);
state.message = "";
draw();
refocus();
