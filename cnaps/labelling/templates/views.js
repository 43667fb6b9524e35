// The toolbar and the images, drawn from the state. Names from files reach the page only through textContent and
// attributes, so they stay text.
const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Fill a part anew only if what it shows has changed, so that the focus and the scrolling stay. */
function fill(part, shows, children) {
  const key = JSON.stringify(shows);
  if (part.shows !== key) part.replaceChildren(...children());
  part.shows = key;
}

function caption(item, isExample) {
  const [label, proposal] = [given(item), proposed(item)];
  const present = (name) => nameOf(edits.present(name));
  let [title, detail, className] = ["no label", "", "proposal"];
  if (proposal !== undefined) [title, className] = isExample ? [nameOf(proposal), ""] : [`${nameOf(proposal)}?`, className];
  if (item.confidence != null) {
    detail = percent(item.confidence);
    if (item.runner_up != null) detail += `, or ${present(item.runner_up)} ${percent(item.runner_up_confidence)}`;
  }
  if (item.unknown) [detail, className] = ["may be none of them", "proposal doubtful"];
  if (item.confidence === null && item.novelty != null) detail = `novelty ${item.novelty.toFixed(3)}`;
  if (item.looks_like != null) [detail, className] = [`looks like ${present(item.looks_like)}`, "doubtful"];
  if (label !== undefined) {
    if (proposal !== undefined) detail = label === proposal ? "accepted" : `was ${nameOf(proposal)}`;
    [title, className] = [`✓ ${nameOf(label)}`, "labelled"];
  }
  const line = (tag, text, className = "") => element(tag, { className }, element("bdi", {}, text));
  const truth = item.truth == null ? [] : [line("span", `true: ${present(item.truth)}`, isWrong(item) ? "truth wrong" : "truth")];
  return [element("div", { className }, line("b", title), line("span", detail), ...truth, line("small", item.name))];
}

function drawCaption(card, item) {
  fill(card.lastChild, [given(item), edits.renames], () => caption(item, item.confidence === undefined));
  return card;
}

function figure(item) {
  const picture = element("img", { alt: item.name, draggable: false });
  if (item.picture) picture.src = item.picture;
  return drawCaption(element("figure", { title: item.path }, picture, element("figcaption")), item);
}

function drawGrid() {
  const { view, cursor, selected } = state;
  const start = state.page * PER_PAGE;
  const items = view.items.slice(start, start + PER_PAGE);
  fill($("grid"), items.map((item) => item.path), () => items.map(figure));
  [...$("grid").children].forEach((card, offset) => {
    const index = start + offset;
    Object.assign(card, { id: `image-${index}`, role: "option", ariaSelected: selected.has(index) });
    drawCaption(card, items[offset]).classList.toggle("cursor", index === cursor);
  });
  $("grid").setAttribute("aria-activedescendant", cursor === null ? "" : `image-${cursor}`);
  $("page").textContent = items.length ? `${count(start + 1)}–${count(start + items.length)} of ${count(view.items.length)}` : "no images";
  $("previous").disabled = start === 0;
  $("next").disabled = start + items.length === view.items.length;
}

function drawLarge() {
  const item = state.isEnlarged ? state.view.items[state.cursor ?? state.anchor] : undefined;
  [$("large").hidden, $("grid").hidden] = [!item, Boolean(item)];
  if (!item) return;
  const subject = figure(item);
  const picture = subject.firstChild;
  // The file itself is sharper, where the page is opened beside it and the browser shows it as the model saw it.
  if (item.url) element("img", { onload: () => (picture.src = item.url), src: item.url });
  $("subject").replaceChildren(subject);
  if (item.heat) {
    const words = element("figcaption", {}, item.confidence == null ? "Where it departs" : `Evidence for ${nameOf(proposed(item))}`);
    $("subject").append(element("figure", { id: "heat" }, element("img", { src: item.heat, alt: "Heat map" }), words));
  }
  $("no-heat").hidden = Boolean(item.heat) || item.label == null || item.confidence === undefined || Boolean(data.joined);
  const pool = item.label === null ? data.items : data.examples;
  const nearest = item.nearest ?? [];
  $("nearest").replaceChildren(...nearest.map((index) => figure(pool[index])));
  $("nearest-title").textContent = !nearest.length ? "" : item.label === null ? "Most alike on this page" : "Nearest examples";
}

function drawTools() {
  const all = views();
  const titles = all.map(({ key, title, items }) => [`${title} (${count(items.length)})`, key]);
  fill($("filter"), titles, () => titles.map((each) => new Option(...each)));
  $("filter").value = state.view.key;
  const { size } = state.selected;
  const renamed = edits.changes().size - edits.given.size;
  $("target").textContent = `${data.joined ? "Tick for" : "Label"} ${size ? counted(size, "image") : "the framed image"}${data.joined ? "" : " as"}`;
  $("status").textContent = [
    `${count(edits.given.size)} labelled`,
    ...(renamed ? [`${counted(renamed, "earlier label")} changed`] : []),
    ...(size ? [`${count(size)} selected`] : []),
  ].join(", ");
  $("message").textContent = $("editor-message").textContent = state.message;
  for (const button of document.querySelectorAll("[data-action=undo]")) button.disabled = !edits.done;
  $("redo").disabled = edits.done === edits.steps.length;
}

function drawSaving() {
  const unsaved = edits.unsaved().length;
  $("saving").textContent = unsaved ? `${counted(unsaved, "edit")} not saved` : "";
  document.title = (unsaved ? "• " : "") + data.title;
  $("unstored").hidden = edits.isStored;
  const lacking = edits.lacking().labels.length;
  $("abandoned").hidden = !lacking;
  $("abandoned-count").textContent = counted(lacking, "label");
  // A browser never says whether a download arrived, so the page doesn't claim it.
  $("saved").hidden = Boolean(unsaved) || !edits.saves;
  $("saved-file").textContent = `${counted(edits.saved.size, "label")} to your downloads, as ${edits.file}`;
  const more = lookAlikes() ? " --distinct_labels" : "";
  fill($("commands"), [edits.file, more], () =>
    data.commands.map(([purpose, line]) => {
      const code = element("code", {}, `${line} ~/Downloads/${edits.file}${more}`);
      const onclick = () => (getSelection().selectAllChildren(code), navigator.clipboard?.writeText(code.textContent).catch(() => {}));
      return element("p", {}, `${purpose}: `, code, " ", element("button", { onclick }, "Copy"));
    }),
  );
}

function draw() {
  drawClasses();
  drawTools();
  drawSaving();
  drawSummary();
  drawGrid();
  drawLarge();
}

/** The images that an edit would change: the selection, or else the framed one while it is on the screen. */
function targets() {
  if (state.selected.size) return [...state.selected];
  if (state.cursor === null) return [];
  const { top, bottom, left } = framed().getBoundingClientRect();
  const tools = $("tools").getBoundingClientRect();
  const ceiling = left < tools.right ? Math.max(tools.bottom, 0) : 0;
  return Math.min(bottom, innerHeight) - Math.max(top, ceiling) > 40 ? [state.cursor] : [];
}

const framed = () => (state.isEnlarged ? $("subject") : $(`image-${state.cursor}`));
