// The figures and the confusion matrix, under the classes' present names.
const MATRIX_CLASSES = 40;
const MISTAKES = 6;

function drawSummary() {
  const renamed = data.confusions.map(([truth, taken, n]) => [JSON.stringify([truth, taken].map((name) => edits.present(name))), n]);
  const cells = [...tally(renamed)].map(([pair, n]) => [...JSON.parse(pair), n]);
  const wrong = cells.filter(([truth, taken]) => truth !== taken).sort((a, b) => b[2] - a[2]);
  const [total, mistakes] = [cells, wrong].map((each) => each.reduce((sum, [, , n]) => sum + n, 0));
  const size = (key) => views().find((view) => view.key === key)?.items.length ?? 0;
  const figures = [
    ...(total ? [[`${(100 - (100 * mistakes) / total).toFixed(1)}%`, `right, of ${count(total)}`], [count(mistakes), "wrong", "wrong"]] : []),
    ...[[size("unknown"), "may be of no class", "unknown"], [size("suspects"), "look mislabelled", "suspects"]].filter(([n]) => n),
  ];
  fill($("figures"), figures, () => figures.map(summaryFigure));
  $("truth").hidden = !total;
  fill($("confusion"), cells, () => matrixRows(cells, wrong));
  const words = ([truth, taken, n]) => [element("b", {}, count(n)), ` ${nameOf(truth)} taken for ${nameOf(taken)}`];
  fill($("mistakes"), wrong, () => wrong.slice(0, MISTAKES).map((cell) => cellButton(cell[0], cell[1], ...words(cell))));
}

function summaryFigure([value, words, key]) {
  const made = element(key ? "button" : "span", {}, element("b", {}, value), ` ${words}`);
  if (key) made.dataset.view = key;
  if (key) made.onclick = () => act(() => show(views().find((view) => view.key === key) ?? views()[0]));
  return made;
}

/** A button that shows the images of a true class, of a proposed one, or of both. */
function cellButton(truth, taken, ...children) {
  const isIn = (item) => item.truth != null && (truth ?? truthOf(item)) === truthOf(item) && (taken ?? proposed(item)) === proposed(item);
  const title = [truth && `True ${nameOf(truth)}`, taken && `taken for ${nameOf(taken)}`].filter(Boolean).join(" ");
  return element("button", { title, onclick: () => act(() => show({ key: "cell", title, items: data.items.filter(isIn) })) }, ...children);
}

/** Of many classes, those with the most mistakes. */
function matrixRows(cells, wrong) {
  const mistakes = tally(wrong.flatMap(([truth, taken, n]) => [[truth, n], [taken, n]]));
  const all = [...new Set([...data.classes.map((name) => edits.present(name)), ...cells.flatMap((cell) => cell.slice(0, 2))])];
  const kept = new Set(all.toSorted((a, b) => (mistakes.get(b) ?? 0) - (mistakes.get(a) ?? 0)).slice(0, MATRIX_CLASSES));
  const names = all.filter((name) => kept.has(name));
  const columns = names.filter((name) => data.classes.some((each) => edits.present(each) === name));
  const heading = (scope, name, ...pair) => element("th", { scope }, cellButton(...pair, element("bdi", {}, nameOf(name))));
  const row = (truth) => {
    const own = new Map(cells.filter((cell) => cell[0] === truth).map((cell) => cell.slice(1)));
    const sum = [...own.values()].reduce((a, b) => a + b, 0);
    const cell = (taken) => {
      const made = element("td", { className: taken === truth ? "right" : "wrong" });
      if (own.has(taken)) made.append(cellButton(truth, taken, count(own.get(taken))));
      made.style.setProperty("--share", (own.get(taken) ?? 0) / (sum || 1));
      return made;
    };
    return element("tr", {}, heading("row", truth, truth, undefined), ...columns.map(cell));
  };
  const hidden = all.length > names.length ? ` It leaves out the ${count(all.length - names.length)} classes with the fewest mistakes.` : "";
  $("confusion").style.setProperty("--columns", columns.length);
  return [
    element("caption", {}, `Rows are true classes, and columns the proposals. Click to see the images.${hidden}`),
    element("tr", {}, element("td"), ...columns.map((name) => heading("col", name, undefined, name))),
    ...names.map(row),
  ];
}
