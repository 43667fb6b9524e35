"""`cnaps demo`. Its classes are characters, drawn in the fonts that come with matplotlib."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from cnaps.commands import evaluate, train
from cnaps.commands.options.demo import Demo
from cnaps.commands.options.evaluate import Evaluate
from cnaps.commands.options.shared import Data, Machine, Sampling
from cnaps.commands.options.train import Train
from cnaps.compute import ranks
from cnaps.config.recipe import Recipe
from cnaps.config.settings import DEFAULT_BACKBONE, Architecture, Inference
from cnaps.evaluation.folder import ReportFolder
from cnaps.training.run import RunFolder
from episodes.files import atomic_path
from episodes.outputs import Outputs, locked

# Letters that look like another one here, such as Greek and Cyrillic capital A, are left out.
_CHARACTERS = (
    "ABCDEFGHJKLMNPQRSTUVWXYZabdefghijkmnqrty23456789&?@#%$§¶£¥ßæðþΓΔΘΛΞΠΣΦΨΩαβγδεζηθλμξπρστφψωБДЖИЛЦЧШЪЭЮЯ"
)
_SHARES = {"train": 0.6, "valid": 0.15, "test": 0.25}
_IMAGES, _SIDE = 20, 64


def run(options: Demo, machine: Machine) -> None:
    out = Path(options.out).expanduser()
    characters, run_folder = out / "characters", out / "run"
    ranks.pick_device(machine.device)
    with locked(out, ".demo.lock"):
        # Whatever a later stage would refuse is refused now.
        inputs = [options.backbone]
        with ReportFolder(out, options.overwrite, False, (), inputs):
            RunFolder(run_folder, False, options.overwrite, inputs)
        print(f"Drawing characters in {characters}", flush=True)
        _write_characters(characters, options.overwrite)
        _train_and_evaluate(characters, run_folder, out, options, machine)


def _write_characters(folder: Path, overwrite: bool) -> None:
    images = _drawn_characters()
    with Outputs(images, overwrite, kind="character", folder=folder).together():
        for name, image in images.items():
            with atomic_path(folder / name) as partial:
                image.save(partial)


def _train_and_evaluate(
    characters: Path, run_folder: Path, out: Path, options: Demo, machine: Machine
) -> None:
    data = Data(data=[str(characters)])
    print("Meta-training on some of the characters", flush=True)
    train.run(
        Train(out=str(run_folder), overwrite=options.overwrite, way=[5, 10], valid_tasks=20, workers=0),
        data,
        Architecture(backbone=options.backbone or DEFAULT_BACKBONE),
        Recipe(steps=options.steps, new_domains=0),
        Sampling(),
        machine,
    )
    print("Evaluating on characters that training never saw, beside the frozen backbone", flush=True)
    models: dict = {"model": [str(run_folder)], "frozen": ["ridge"], "overwrite": options.overwrite}
    tasks = Evaluate(out=str(out), way=[10], shot=[5], query=5, tasks=options.tasks, outsiders=10, **models)
    evaluate.run(tasks, data, Inference(), Sampling(), machine)


def _drawn_characters() -> dict[str, Image.Image]:
    """Images by their places, `SPLIT/CLASS/N.png`, with other characters in each split."""
    images = {}
    rng = np.random.default_rng(0)
    paths = sorted(Path(matplotlib.get_data_path(), "fonts", "ttf").glob("*.ttf"))
    text_fonts = [path for path in paths if path.name.startswith(("DejaVu", "STIXGeneral"))]
    glyphs = {path: FT2Font(str(path)).get_charmap() for path in text_fonts}
    characters = rng.permutation(list(_CHARACTERS))
    ends = (np.cumsum(list(_SHARES.values()))[:-1] * len(characters)).astype(int)
    for split, own in zip(_SHARES, np.split(characters, ends), strict=True):
        for character in own:
            fonts = [path for path in text_fonts if ord(character) in glyphs[path]]
            # With its code, since some file systems don't tell "a" from "A".
            name = f"{character if character.isalnum() else 'sign'} {ord(character):04X}"
            for number in range(_IMAGES):
                images[f"{split}/{name}/{number}.png"] = _drawn(
                    character, fonts[rng.integers(len(fonts))], rng
                )
    return images


def _drawn(character: str, font: Path, rng: np.random.Generator) -> Image.Image:
    """The character at a random size, place and tilt, in random colours on a grainy ground."""
    ink = Image.new("L", (_SIDE, _SIDE))
    face = ImageFont.truetype(font, rng.uniform(0.55, 0.85) * _SIDE)
    ImageDraw.Draw(ink).text(tuple(rng.uniform(0.4, 0.6, 2) * _SIDE), character, 255, face, "mm")
    cover = np.asarray(ink.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR))[:, :, None] / 255
    ground, colour = rng.permutation([rng.uniform(0, 110, 3), rng.uniform(145, 255, 3)])
    pixels = ground + cover * (colour - ground) + rng.normal(0, 10, (_SIDE, _SIDE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
