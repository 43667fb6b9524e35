"""`cnaps predict`."""

import filecmp
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import asdict, dataclass
from itertools import chain, starmap
from pathlib import Path
from typing import Any

from cnaps.commands.adapting import Adapting, checked_outputs, kind_of, model_files, output_path, paths, say
from cnaps.commands.common import check_sampled
from cnaps.commands.next_round import next_commands
from cnaps.commands.options.predict import Predict, Source
from cnaps.commands.options.shared import Machine, Reading, Sampling
from cnaps.config.settings import Inference
from cnaps.features.cache import digest
from cnaps.labelling.audit import Audit, write_counts
from cnaps.labelling.examples import LabelledFiles, check_spellings, label_of, members, read_source
from cnaps.labelling.files import content_of
from cnaps.labelling.gallery import Gallery
from cnaps.labelling.other_truths import COMPARISONS, Errors
from cnaps.labelling.overlays import FILE_SIDE, check_folder, overlays, write_overlays
from cnaps.labelling.progress import with_progress
from cnaps.labelling.queries import Queries, find_queries
from cnaps.labelling.resuming import label_all, open_journal
from cnaps.labelling.rows import Answer, Asked, Labeller, Row, print_table, write_table
from cnaps.labelling.sorting import Assignment, Sorter, destination
from cnaps.labelling.truth import compare
from cnaps.storage.journal import Journal
from episodes.batches import UNKNOWN
from episodes.collecting import Labelled
from episodes.errors import DataError, counted, log, some_of
from episodes.hints import Hints
from episodes.images import LazyImage

_OF_CLASSES = ("shares", "recall", "audit", "steps", "pile", "transductive", "samples", "model")
_ONLY_FOR = dict.fromkeys(_OF_CLASSES, ["classes"]) | {
    "names": ["classes", "multi-label"],
    "sort_into": ["classes", "one-class"],
    "gallery": ["classes", "one-class", "multi-label"],
    "plot": ["regression"],
}


@dataclass(frozen=True)
class _Table:
    """The queries and their rows, which stay on the disk."""

    queries: Queries
    journal: Journal
    columns: list[str]

    def rows(self) -> Iterator[Row]:
        return starmap(Row, self.journal)

    def __iter__(self) -> Iterator[Answer]:
        return zip(self.queries, self.rows(), strict=True)

    def write(self, path: Path) -> None:
        write_table(path, self.columns, self.rows())


def run(
    options: Predict,
    task: Source,
    reading: Reading,
    inference: Inference,
    sampling: Sampling,
    machine: Machine,
) -> None:
    _check_flags(options, task, inference, sampling)
    out = output_path("--out", options.out, ".csv", ".jsonl")
    page = output_path("--gallery", options.gallery, ".html", ".htm")
    save = output_path("--save", options.save, ".safetensors")
    copies = Path(options.sort_into).expanduser() if options.sort_into else None
    plot = output_path("--plot", options.plot, ".png", ".svg", ".pdf")
    counts = output_path("--counts", options.counts, ".csv")
    sources, files = paths(options.query), [path for path in (out, page, save, counts, plot) if path]
    # A job that always gives --resume may have finished its table. What exists then stays as it is.
    is_finished = options.resume and not options.overwrite and out is not None and out.is_file()
    missing = [path for path in files if not (is_finished and path.exists())]
    outputs = checked_outputs(missing, options.overwrite, task, *sources, options.truth, options.audit)
    labelled = paths(filter(None, [*task.support, options.truth, options.audit]))
    pictures = Path(options.overlays).expanduser() if options.overlays else None
    if pictures:
        others = [*sources, *labelled, *paths(task.pile), *filter(None, [copies])]
        check_folder(pictures, options.overwrite or options.resume, others)

    with ExitStack() as stack:
        stdout = sys.stdout
        if options.prints_table:
            stack.enter_context(redirect_stdout(sys.stderr))
        if copies:
            stack.enter_context(destination(copies, options.sort_as, sources, labelled))
        adapting = Adapting(task, reading, machine, sampling, outputs, inference.seed)
        cache = stack.enter_context(closing(adapting.cache))
        examples, truth = adapting.examples, _read_truth("--truth", options.truth, adapting.hints)
        queries = stack.enter_context(find_queries(sources, adapting.hints, examples.listed, copies))
        audit = None
        if audited := _read_truth("--audit", options.audit, adapting.hints):
            audit = Audit(audited, queries, adapting.learned_label, sources, options.count_by, adapting.hints)
        settings = _settings(examples, task, options, reading, inference, sampling, machine)
        journal = stack.enter_context(
            open_journal((out or page or copies or pictures) if sources else None, settings)
        )
        if options.resume:
            journal.resume()
        is_independent = options.independent or inference.samples > 1
        classifier = adapting.classifier(None if is_independent else queries, inference.transductive)
        classes = list(map(str, classifier.classes))
        if truth:
            check_spellings([*classes, *truth.labels], adapting.hints)
            for label in truth.labels:  # refused before any query is answered
                label_of(label, adapting.kind)
        if audit:
            audit.names(classes)
        for member in members(classifier) if options.recall else ():
            member.early_exit = None  # the threshold is that of the full network
        sorter = None
        if copies:
            given = (each.image for each in examples.by_identity.values())
            inputs = chain(given, queries, queries.labelled.values(), truth.images if truth else ())
            sorter = Sorter(copies, classifier.classes, options.sort_as, inputs)

        gallery = Gallery(
            "Predictions", examples, members(classifier)[0].task.embedder.preprocessing.hints, adapting.check
        )
        if sources:
            shares, recall = options.numbers("shares"), options.numbers("recall")
            asked = Asked(options.unknown_rate, shares, recall, options.probabilities)
            labeller = Labeller(classifier, inference, asked, cache, examples)
            if inference.samples == 1 and any(each.early_exit for each in members(classifier)):
                say("Easy images are answered at a smaller size")
            table = _label(labeller, queries, journal, bool(adapting.piled))
            _summarise(table, out, adapting.kind == "classes" and not audit)
            if out and is_finished:
                _check_finished(table, out)
        if truth:
            gallery.comparison = compare(
                table, truth, classifier.classes, examples, adapting.learned_label, COMPARISONS[adapting.kind]
            )
            say(f"True labels from {truth.description}\n{gallery.comparison}")
        if audit:
            report, count_rows = audit.report(table, classes, inference.coverage)
            say(report)
        # Before the files, so that after a kill in the middle the same command isn't refused.
        if sorter:
            _sort(sorter, table, examples)
        if pictures:
            write_overlays(pictures, overlays(classifier, table, len(queries), FILE_SIDE))
            say(f"The overlays are in {pictures}")
        try:
            with outputs.together():
                if out in missing:
                    table.write(out)
                if plot in missing and isinstance(gallery.comparison, Errors):
                    gallery.comparison.plot(plot)
                if counts in missing:
                    write_counts(counts, count_rows)
                if save in missing:
                    members(classifier)[0].save(save, examples=options.save_examples)
                if page in missing:
                    gallery.pile, gallery.commands = sources, next_commands(task.support)
                    gallery.show_least_certain(table)
                    gallery.explain(classifier, options.heat_maps)
                    gallery.write(page, cache)
        except PermissionError as error:
            raise PermissionError(f"{error}. The labels are kept: add --resume to use them") from None
        for name, path in {
            "table": out,
            "table of counts": counts,
            "plot": plot,
            "classifier": save,
            "gallery": page,
        }.items():
            if path in missing:
                say(f"The {name} is {path}")
        if save in missing and adapting.piled and not task.pile:
            say("These queries shaped the saved classifier. --independent saves one from the examples alone")
        if options.prints_table:
            print_table(stdout, table.columns, table.rows())


def _check_flags(options: Predict, task: Source, inference: Inference, sampling: Sampling) -> None:
    check_sampled(sampling, inference.samples)
    kind, flags = kind_of(task), vars(options) | vars(task) | vars(inference)
    flags |= {"samples": inference.samples > 1, "model": task.model[1:]}
    for name, kinds in _ONLY_FOR.items():
        if flags[name] and kind not in kinds:
            raise ValueError(f"{'a second ' * (name == 'model')}--{name} doesn't go with --task {kind}")
    if options.save and len(task.model) > 1:
        raise ValueError("an ensemble can't be saved: give --save one --model")
    if task.classifier is not None and inference.readapt:
        raise ValueError("--readapt doesn't go with --classifier: a saved one doesn't keep its images")
    if not (task.support or options.query or options.save):
        raise ValueError("--classifier needs --query, the images to label")
    if inference.transductive and (task.pile or options.independent):
        raise ValueError("--transductive makes the queries the pile: leave out --pile and --independent")
    if task.pile and inference.readapt:
        raise ValueError("--readapt fits heads without the pile: leave out --pile or --readapt")
    if not options.query and inference != Inference(seed=inference.seed if task.steps or task.pile else 0):
        raise ValueError("--samples, --transductive, --coverage and --seed take effect only with --query")
    if not options.query and options.unknown_rate != Predict.unknown_rate:
        raise ValueError("--unknown_rate takes effect only with --query: a saved classifier doesn't keep it")


def _read_truth(flag: str, source: str | None, hints: Hints) -> Labelled | None:
    if source is None:
        return None
    path, *others = paths([source])
    if others:
        raise ValueError(f"{flag} takes one source, and {source} matches {len(others) + 1}")
    truth = read_source(path, hints, missing_ok=True)
    if not truth.images:
        raise DataError(f"{flag} {source} has no labelled images")
    return truth


def _settings(examples: LabelledFiles, task: Source, options: Predict, *groups: Any) -> dict[str, Any]:
    """All that decides a query's row. The sizes of chunks and of the cache don't."""
    flags = {f"--{name}": value for group in (task, *groups) for name, value in asdict(group).items()}
    del flags["--chunk_size"], flags["--cache_gb"], flags["--distinct_labels"]
    if flags["--task"] in (None, "classes"):
        del flags["--task"]
    flags["--fast"] = bool(flags["--fast"])
    labels = [(each.content, each.label, each.group, each.source) for each in examples.by_identity.values()]
    files = [content_of(LazyImage(str(path))) for path in model_files(task)]
    digests = {"the examples": digest(repr(labels)), "the model": digest(repr(files))}
    # Only where they are given, so that an earlier release's journal still resumes.
    flags |= {
        f"--{n}": given for n in ("shares", "recall", "probabilities") if (given := getattr(options, n))
    }
    return flags | {"--unknown_rate": options.unknown_rate, "--independent": options.independent} | digests


def _label(labeller: Labeller, queries: Queries, journal: Journal, has_pile: bool) -> _Table:
    if queries.labelled:
        left_out = counted(len(queries.labelled), "query", "queries")
        say(f"Left out of the table: {left_out} that a label file has labelled")
    say(f"Labelling {counted(len(queries), 'image')}")
    try:
        if replayed := label_all(queries, labeller, journal, has_pile):
            say(f"Resumed after {counted(replayed, 'image')}")
    except KeyboardInterrupt as stop:
        stop.args = ("stopped: add --resume to go on",)
        raise
    return _Table(queries, journal, labeller.columns)


def _summarise(table: _Table, out: Path | None, tallies: bool) -> None:
    counts = Counter("unreadable" if r.error else "unknown" if r.unknown else "known" for r in table.rows())
    if counts.keys() == {"unreadable"}:
        first, where = next(table.rows()), ""
        if out and not out.exists():  # a table of errors never takes the place of another
            table.write(out)
            where = f". The error column of {out} gives the reasons"
        raise ValueError(f"no query could be read ({first.path}: {first.error}){where}")
    unknown = f", of which {counted(counts['unknown'], 'looks', 'look')} like none of the classes"
    share = f"{counts.total() - counts['unreadable']:,} of {counted(counts.total(), 'image')}"
    say(f"Labelled {share}{unknown if counts['unknown'] else ''}")
    if (readable := counts.total() - counts["unreadable"]) > 1 and tallies:
        answers = Counter(row.label for row in table.rows() if not row.error).most_common()
        say(f"Answers: {some_of([f'{name} {count:,}' for name, count in answers], 10)}")
        say("These include mistakes. For counts, label `cnaps suggest --audit 50` and give that as --audit")
    for column in (name for name in table.columns if name.startswith("flagged_")):
        flagged = sum(row.more.get(column, False) for row in table.rows())
        say(f"The column {column} marks {flagged / readable:.1%} of the pile ({flagged:,})")
    if counts["unreadable"]:
        log.warning("Unreadable: %d. The table's error column gives the reasons", counts["unreadable"])


def _check_finished(table: _Table, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        table.write(again := Path(folder, out.name))
        if not filecmp.cmp(again, out, shallow=False):
            raise FileExistsError(f"{out} already exists, and isn't this command's table: add --overwrite")
    say(f"{out} is finished already")


def _sort(sorter: Sorter, table: _Table, examples: LabelledFiles) -> None:
    def assigned(image: LazyImage, content: str | None, predicted: str = UNKNOWN) -> Assignment:
        example = examples.find(image, content)
        return Assignment(image, content, example.label if example else predicted)

    def pile() -> Iterator[Assignment]:
        for key, image in sorted(table.queries.labelled.items()):
            yield assigned(image, examples.by_identity[key].content)
        for image, row in table:
            if not row.error:
                yield assigned(image, row.content, UNKNOWN if row.unknown else str(row.label))

    every = examples.by_identity.values()
    total = len(table.queries.labelled) + len(table.queries)
    sorter.sort(with_progress(pile(), "sorting", total), (assigned(e.image, e.content) for e in every))
    say(str(sorter))
