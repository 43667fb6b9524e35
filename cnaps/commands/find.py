"""`cnaps find`."""

import os
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, redirect_stdout
from itertools import islice

import torch
from torch import Tensor

from cnaps.commands.adapting import Adapting, checked_outputs, output_path, paths, say
from cnaps.commands.next_round import next_commands
from cnaps.commands.options.find import Find
from cnaps.commands.options.shared import Machine, Reading, Sampling
from cnaps.finding import background_of, scorer
from cnaps.labelling.check import Check
from cnaps.labelling.gallery import MAX_IMAGES, Gallery
from cnaps.labelling.piles import embedded
from cnaps.labelling.queries import find_queries
from cnaps.labelling.rows import Row, print_table, write_table
from cnaps.other_tasks import finder
from episodes.errors import DataError, counted, some_of
from episodes.images import LazyImage
from episodes.naming import UNKNOWN

YES, NO = ("yes", "y"), ("no", "n", UNKNOWN)
_COLUMNS = ["path", "score"]


@torch.no_grad()
def run(options: Find, reading: Reading, machine: Machine) -> None:
    out = output_path("--out", options.out, ".csv", ".jsonl")
    page = output_path("--gallery", options.gallery, ".html", ".htm")
    sources = paths(options.query)
    outputs = checked_outputs([out, page], options.overwrite, options.source, *sources)
    adapting = Adapting(options.source, reading, machine, Sampling(), outputs, unlabelled_as=YES[0])
    examples = adapting.examples
    if others := [name for name in examples.classes if name.lower() not in YES + NO]:
        raise DataError(f"--support has the labels {some_of(others)}: give plain images, or yes and no")
    wanted, unwanted = (
        [each.image for each in examples.by_identity.values() if each.label.lower() in names]
        for names in (YES, NO)
    )
    stdout = sys.stdout
    # A nameless database sorts on disk, so memory doesn't grow with the pile.
    with (
        redirect_stdout(stdout if out or page else sys.stderr),
        closing(adapting.cache) as cache,
        find_queries(sources, adapting.hints, examples.by_identity) as pile,
        closing(sqlite3.connect("")) as ranking,
    ):
        embedder, head = finder(adapting.models()[0], wanted)

        def features(images: Sequence[LazyImage], warn: bool = True) -> Tensor:
            parts = [part for _, part in embedded(images, embedder, cache, keep=True, warn=warn)]
            return torch.cat(parts).to(known) if parts else known[:0]

        say(f"Ranking {counted(len(pile), 'image')}, from {len(wanted):,} yes and {len(unwanted):,} no")
        known, chosen = embedder.embed(wanted), set(background_of(len(pile), options.seed).tolist())
        sample = [image for i, image in enumerate(pile) if i in chosen]
        if not len(background := features(sample, warn=False)):  # the pass over the pile names the unreadable
            raise DataError("--query has no readable image beside the examples")
        score = scorer(head, known, features(unwanted), background)
        ranking.execute("CREATE TABLE ranked (name BLOB, content TEXT, score REAL)")
        for files, part in embedded(pile, embedder, cache):
            each = zip(files, score(part).tolist(), strict=True)
            rows = [(os.fsencode(f.name), f.content, own) for f, own in each]
            ranking.executemany("INSERT INTO ranked VALUES (?, ?, ?)", rows)

        def best_first() -> Iterator[Row]:
            for name, content, own in ranking.execute(
                "SELECT name, content, score FROM ranked ORDER BY score DESC, name"
            ):
                yield Row(os.fsdecode(name), content=content, more={"score": own})

        with outputs.together():
            if out:
                write_table(out, _COLUMNS, best_first())
            if page:
                best = {row.path: row for row in islice(best_first(), min(options.count, MAX_IMAGES))}
                images = {image.name: image for image in pile if image.name in best}
                gallery = Gallery(
                    "More like these", examples, embedder.preprocessing.hints, Check("", [YES[0], NO[0]], {})
                )
                gallery.pile, gallery.commands = sources, next_commands(options.support)
                gallery.shown = [(images[name], row) for name, row in best.items()]
                gallery.lead = (
                    f"The best {len(best):,} of {counted(len(pile), 'image')}. Answer yes or no for some."
                )
                gallery.write(page, cache)
        if not (out or page):
            print_table(stdout, _COLUMNS, best_first())
    for name, path in {"table": out, "gallery": page}.items():
        if path:
            say(f"The {name} is {path}")
