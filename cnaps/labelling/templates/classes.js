// The classes: their buttons, the names offered while typing, and the dialog that renames, merges and deletes.
function drawClasses() {
  const counts = classCounts();
  const sizes = edits.classes.map((name) => [name, count(counts.get(name) ?? 0)]);
  fill($("classes"), sizes, () =>
    sizes.map(([name, size], index) => {
      const key = index < 9 ? [element("kbd", {}, `Alt ${index + 1}`), " "] : [];
      const properties = { title: `Label as ${name}`, onclick: () => act(() => label(name)) };
      return element("button", properties, ...key, element("bdi", {}, name), " ", element("small", {}, size));
    }),
  );
  const ticked = data.joined ? edits.namesIn(current(state.view.items[state.cursor] ?? { label: null })) : undefined;
  if (ticked) [...$("classes").children].forEach((button, i) => (button.ariaPressed = ticked.includes(edits.classes[i])));
  drawScrollCue();
  $("more-classes").textContent = `scroll for all ${count(sizes.length)}`;
  const pair = lookAlikes();
  $("alike").hidden = !pair || Boolean(data.joined);
  $("alike-names").textContent = pair ? `“${pair[0]}” and “${pair[1]}”` : "";
  drawOffers();
  drawEditor(sizes);
}

function drawScrollCue() {
  const { scrollHeight, clientHeight, scrollWidth, clientWidth } = $("classes");
  $("more-classes").hidden = scrollHeight <= clientHeight + 1 && scrollWidth <= clientWidth + 1;
}

// The room for the buttons changes with the window, and with whatever is drawn beside them.
new ResizeObserver(() => requestAnimationFrame(drawScrollCue)).observe($("classes"));

function drawOffers() {
  if ($("name").value !== state.typed) $("name").value = state.typed;
  const options = offers().map((name, i) => {
    const note = edits.classes.includes(name) || name === data.none ? [] : [" ", element("small", {}, "new class")];
    const properties = { id: `offer-${i}`, role: "option", ariaSelected: i === state.offered, onclick: () => takeOffer(i) };
    return element("li", properties, element("bdi", {}, nameOf(name)), ...note);
  });
  $("offers").replaceChildren(...options);
  $("name").ariaExpanded = options.length > 0;
  $("name").setAttribute("aria-activedescendant", options.length ? `offer-${state.offered}` : "");
}

function drawEditor(sizes) {
  const place = [...$("class-rows").children].findIndex((row) => row.contains(document.activeElement));
  fill($("class-rows"), sizes, () => sizes.map(editorRow));
  [...$("class-rows").children].forEach(({ elements: [field, button] }, index) => {
    const name = edits.classes[index];
    const [draft, target] = [state.drafts.get(name) ?? name, draftedName(name)];
    if (field.value !== draft) field.value = draft;
    button.disabled = target === undefined;
    button.textContent = edits.classes.includes(target) ? "Merge" : "Rename";
  });
  const hasLostFocus = !$("editor").contains(document.activeElement) || document.activeElement.disabled;
  if ($("editor").open && hasLostFocus) ($("class-rows").children[place]?.firstChild ?? $("done")).focus();
}

function editorRow([name, size]) {
  const oninput = (event) => act(() => state.drafts.set(name, event.target.value));
  const onsubmit = (event) => (event.preventDefault(), act(() => confirmDraft(name)));
  const remove = { type: "button", ariaLabel: `Delete ${name}`, onclick: () => act(() => rename(name, data.none)) };
  const field = element("input", { ariaLabel: `New name for ${name}`, autocomplete: "off", oninput });
  return element("form", { onsubmit }, field, element("small", {}, size), element("button"), element("button", remove, "Delete"));
}

function confirmDraft(name) {
  const target = draftedName(name);
  if (target !== undefined && edits.classes.includes(name)) rename(name, target);
  state.drafts.delete(name);
}
