import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cnaps import CNAPs
from cnaps.labelling.descriptions import read_descriptions
from cnaps.labelling.examples import read_examples
from episodes import open_dataset, pack
from episodes.hints import Hints


def read(*sources):
    return read_examples(list(map(Path, sources)), Hints())


def test_classes_are_the_top_folders_with_any_number_of_images(tmp_path, write_classes, caplog):
    write_classes(tmp_path, ["cat", "dog/puppy", "dog/adult"], 2)
    write_classes(tmp_path, ["cafe\u0301"], 1)
    (tmp_path / "nothing").mkdir()
    shutil.copy(tmp_path / "cat/0.png", tmp_path / "stray.png")
    assert [each.label for each in read(tmp_path).support] == ["caf\u00e9", "cat", "cat", *["dog"] * 4]
    assert "stray.png" in caplog.text and "nothing" in caplog.text


def test_a_later_label_wins_and_empty_and_unknown_ones_are_no_examples(project, caplog):
    Path("examples/emu").rename("examples/big  emu")
    Path("link").symlink_to("examples")
    rows = ["link/cat/4.png,dog", "link/cat/5.png,cat", "link/cat/6.png,_unknown", "photos/emu/0.png,big emu"]
    Path("fixes.csv").write_text("\n".join(["path,label", *rows, "photos/emu/1.png,"]))
    labels = [each.label for each in read("examples", "fixes.csv").support]
    assert {label: labels.count(label) for label in labels} == {"big  emu": 9, "cat": 6, "dog": 9}
    assert "wins on 2 labels" in caplog.text and "(cat is now dog)" in caplog.text
    assert project.adapt("fixes.csv").classes == ["big emu", "cat", "dog"]


def test_a_later_label_also_wins_over_a_copy(project, caplog):
    shutil.copy("photos/dog/0.png", "examples/cat/copy.png")
    Path("fixes.csv").write_text("path,label\nphotos/dog/0.png,dog")
    assert [each.label for each in read("examples", "fixes.csv").support].count("cat") == 8
    assert "wins on 1 label:" in caplog.text


@pytest.mark.parametrize(
    "sources, count",
    [("examples", 24), ("examples spare", 24), ("spare examples", 32), ("two.csv examples spare", 26)],
)
def test_the_backbone_adapts_to_the_first_sources_that_are_enough(project, sources, count):
    Path("two.csv").write_text("path,label\nphotos/cat/0.png,cat\nphotos/dog/0.png,dog")
    assert read(*sources.split()).adapting_count() == count


def test_a_column_flag_leaves_the_pages_own_file_alone(cnaps):
    Path("mine.csv").write_text("file,size,kind\nphotos/cat/0.png,s,cat\nphotos/dog/0.png,s,dog")
    Path("fixes.csv").write_text("path,label\nphotos/emu/0.png,emu")
    assert "3 examples of 3 classes" in cnaps("predict --support mine.csv fixes.csv --label_column kind")


def test_packed_files_serve_as_examples_queries_and_truth(cnaps):
    pack("examples", "examples.h5", image_size=24)
    pack("photos", "photos.h5", image_size=24)
    line = "predict --support examples.h5 spare --query photos.h5 --truth photos.h5 --sort_into sorted"
    assert "Accuracy: 100.0% (16 of 16)" in cnaps(line)
    assert "Copied 0 images into sorted, and 16 were there" in cnaps(line)


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", "\ufefflabel,description\r\n007,a spy, shaken\r\nno,a word\r\n"),
        ("a.csv", "007;a spy, shaken\n\nno;a word\nother;\n"),
        ("a.tsv", "007\ta spy, shaken\nno\ta word"),
        ("a.yaml", "007: a spy, shaken\nno: a word"),
        ("a.json", '{"007": "a spy, shaken", "no": "a word"}'),
    ],
)
def test_files_of_descriptions(tmp_path, caplog, name, text):
    (tmp_path / name).write_bytes(text.encode())
    found = read_descriptions(tmp_path / name, ["007", "no", "other"])
    assert found == {"007": "a spy, shaken", "no": "a word", "other": "other"}
    assert "go by their labels: other" in caplog.text


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", b"cat,a\ncat,b", "describes cat twice"),
        ("a.csv", b"dog,a", "none of the classes"),
        ("a.csv", b'cat,"a\ndog,b', "must be a table"),
        ("a.csv", b"cat,caf\xe9", "isn't UTF-8"),
        ("a.yaml", b"- cat", "must be a table"),
        ("a.json", b"[" * 100_000, "must be a table"),
    ],
    ids=range(6),
)
def test_bad_files_of_descriptions(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_descriptions(tmp_path / name, ["cat"])


@pytest.mark.parametrize(
    "flag, fox", [("--names", "a photo of fox"), ("--names a.yaml", "a photo of a vixen")]
)
def test_names_reach_the_text_tower_for_every_source(cnaps, tiny_resnet, monkeypatch, flag, fox):
    model, prompts = CNAPs(tiny_resnet, "none", "evidence", image_size=32), []
    model.save("model.safetensors")
    Path("a.yaml").write_text("fox: a vixen")
    assert "text tower" in cnaps(f"predict --support examples spare {flag}", status=1)
    monkeypatch.setattr(
        type(model.backbone),
        "embed_text",
        lambda self, texts: prompts.extend(texts) or torch.eye(len(texts), 32),
    )
    cnaps(f"predict --support examples spare {flag}")
    assert prompts[-4:] == ["a photo of cat", "a photo of dog", "a photo of emu", fox]


def test_a_classifier_reads_its_queries_with_the_range_of_its_examples(project, cnaps, table):
    for path in [*Path("examples").glob("*/*"), *Path("photos").glob("*/*")]:
        Image.fromarray(np.asarray(Image.open(path).convert("L")).astype(np.uint16) * 16).save(path)
    cnaps("predict --support examples --query photos --out a.csv --value_range 0 4095 --save a.safetensors")
    cnaps("predict --classifier a.safetensors --query photos --out b.csv")
    assert table("a.csv") == table("b.csv")
    classifier = project.adapt(open_dataset("examples", value_range=(0, 4095)))
    confidence = classifier.predict(sorted(Path("photos").glob("*/*"))).confidence
    np.testing.assert_allclose(confidence, [float(row["confidence"]) for row in table("a.csv")], atol=1e-3)


def test_a_repeated_source_flag_gets_a_notice(cnaps, caplog):
    cnaps("predict --support photos --support examples")
    assert "only the last --support counts" in caplog.text


@pytest.mark.parametrize("typed", ["CAT", "c-at"])
@pytest.mark.parametrize(
    "flags", ["--support examples typed.csv", "--support examples --query photos --truth typed.csv"]
)
def test_two_spellings_of_a_label_stop_the_command_unless_they_are_said_to_differ(cnaps, typed, flags):
    Path("typed.csv").write_text(f"path,label\nphotos/cat/0.png,{typed}\nphotos/dog/0.png,dog")
    assert f"'cat' and '{typed}'" in cnaps(f"predict {flags}", status=1)
    assert typed in cnaps(f"predict {flags} --distinct_labels")


def test_a_later_source_may_respell_a_whole_class(project):
    Path("fixes.csv").write_text(
        "path,label\n" + "".join(f"{p},Cat\n" for p in Path().glob("examples/cat/*"))
    )
    assert read("examples", "fixes.csv").classes == ["Cat", "dog", "emu"]


@pytest.mark.parametrize("make", [shutil.copy, lambda old, new: Path(new).symlink_to(Path(old).absolute())])
@pytest.mark.parametrize("sources", ["examples", "listed.csv", "spare examples"])
def test_a_picture_with_two_labels_is_named_until_a_later_source_settles_it(cnaps, caplog, make, sources):
    make("examples/cat/4.png", "examples/dog/other.png")
    shutil.copy("examples/cat/4.png", "third.png")
    Path("listed.csv").write_text("path,label\nexamples/cat/4.png,cat\nthird.png,dog\nexamples/dog/4.png,dog")
    cnaps(f"predict --support {sources}")
    (notice,) = (line for line in caplog.messages if "has 2 labels" in line)
    assert "cat/4.png is cat" in notice and f"{'third' if 'csv' in sources else 'other'}.png is dog" in notice
    caplog.clear()
    Path("fixes.csv").write_text("path,label\nthird.png,cat")
    cnaps(f"predict --support {sources} fixes.csv")
    assert "has 2 labels" not in caplog.text


def test_a_correction_that_contradicts_itself_is_refused(project):
    shutil.copy("examples/cat/4.png", "third.png")
    Path("listed.csv").write_text("path,label\nexamples/cat/4.png,cat\nthird.png,dog")
    with pytest.raises(ValueError, match="4.png is cat, .*third.png is dog"):
        read("examples", "listed.csv")


@pytest.mark.parametrize(
    "line, cause",
    [
        ("predict --support examples typed.csv", "'_Unknown' and '_unknown'"),
        ("predict --support examples --groups clip", "clip"),
        ("predict --support plain.csv --groups clip", "--groups clip: no label file"),
        ("predict --support examples --save a.safetensors --unknown_rate 0.01", "doesn't keep it"),
        ("export --classifier a.safetensors --out a.onnx --value_range 0 4095", "its own range"),
    ],
)
def test_what_would_be_misread_or_ignored_is_refused(cnaps, line, cause):
    Path("typed.csv").write_text("path,label\nphotos/cat/0.png,_Unknown")
    Path("plain.csv").write_text("path,label\nphotos/cat/0.png,cat\nphotos/dog/0.png,dog")
    assert cause in cnaps(line, status=1)


def test_a_query_with_two_true_labels_is_named(cnaps, caplog):
    for label in ("cat", "dog"):
        Path("truth", label).mkdir(parents=True)
        shutil.copy("photos/cat/0.png", f"truth/{label}/twin.png")
    shutil.copy("photos/dog/0.png", "truth/dog")
    cnaps("predict --support examples --query photos --truth truth")
    assert "truth/cat/twin.png is cat" in caplog.text and "truth/dog/twin.png is dog" in caplog.text


@pytest.mark.parametrize("name", ["labels.csv", "labels.jsonl"])
def test_predictions_teach_no_unknown_row_unless_its_label_was_corrected(project, cnaps, name):
    cnaps(f"predict --support examples --query photos --out {name} --unknown_rate 0.2")
    text = Path(name).read_text()
    known = text.count("false")
    assert known < 16 and f"to {known} examples of 3 classes" in cnaps(f"predict --support {name}")
    Path(name).write_text(re.sub(r'(fox/0.png(,|", "label": "))\w+', r"\1fox", text))
    assert f"to {known + 1} examples of 4 classes" in cnaps(f"predict --support {name}")
    assert project.adapt(name).classes == ["cat", "dog", "emu", "fox"]
