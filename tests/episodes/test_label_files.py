"""Label files as their tools write them."""

import json
import os

import pytest
from PIL import Image

from episodes import DataError, MissingSplit, open_dataset, pack
from episodes.collecting import find_unlabelled, read_labelled

STUDIO = "annotation_id,annotator,{},created_at,id,image,lead_time,updated_at"
TABLES = {
    "hugging face": ("{stem}.jpg", "metadata.csv", "file_name,text,label", "{stem}.jpg,a photo,{label}"),
    "hugging face lines": (
        "x/{stem}.jpg",
        "metadata.jsonl",
        "",
        '{{"file_name": "x/{stem}.jpg", "label": "{label}"}}',
    ),
    "ids": ("train/{stem}.jpg", "labels.csv", "id,breed", "{stem},{label}"),
    "ids without their zeros": ("img/{n:04}.png", "a.csv", "Image ID,Class Label", "{n},{label}"),
    "the name before the number": (
        "{stem}.jpg",
        "a.csv",
        ",id,ClassId,className,FileName",
        "{n},{n},7,{label},{stem}.jpg",
    ),
    "the only other column": ("{stem}.jpg", "a.csv", "id,animal", "{stem}.jpg,{label}"),
    "unusual names": ("{stem}.jpg", "a.csv", "Foto;Tierart", "{stem}.jpg;{label}"),
    "a mask column": ("{stem}.jpg", "a.csv", "mask,scan,label", "{stem}_m.png,{stem}.jpg,{label}"),
    "one name in each class": ("{label}/{n}.jpg", "a.tsv", "filename\tclass", "{n}.jpg\t{label}"),
    "one-hot": ("{stem}.jpg", "_classes.csv", "filename, ant, bee, cow, Unlabeled", "{stem}.jpg, {bits}, 0"),
    "one-hot with remarks": (
        "{stem}.jpg",
        "_classes.csv",
        "filename,ant,bee,cow,Seen",
        "{stem}.jpg,{bits},yes",
    ),
    "ids as floats": ("{n}.jpg", "a.csv", "id,label", "{n}.0,{label}"),
    "one-hot by id": ("i/{stem}.jpg", "a.csv", "image_id,ant,bee,cow", "{stem},{bits}"),
    "spaces": ("my images/{stem} a.jpg", "a.txt", "", "my images/{stem} a.jpg  {label}"),
    "spaces and a header": ("{stem}.jpg", "a.txt", "image label", "{stem}.jpg {label}"),
    "spaces and ids": ("images/{stem}.jpg", "a.txt", "# my list", "{stem} {label}"),
    "quotes": ("{stem} a.jpg", "a.txt", "", '"{stem} a.jpg" "{label}"'),
    "no header": ("{stem}.jpg", "a.csv", "", "{stem}.jpg,{label}"),
    "no header, label first": ("{stem}.jpg", "a.csv", "My photos", "{label};{stem}.jpg"),
    "boxes": ("images/{stem}.JPEG", "a.txt", "", "{stem}.JPEG\t{label}\t0\t32\t44\t62"),
    "paths alone": ("images/{label}/{n}.jpg", "meta/a.txt", "", "{label}/{n}"),
    "classes alone": ("{label}/{n}.jpg", "a.txt", "ant\nbee\ncow", ""),
    "studio upload": (
        "{stem}.jpg",
        "e.csv",
        STUDIO.format("choice"),
        "{n},1,{label},t,{n},/data/upload/7/0a1b2c3d-{stem}.jpg,2.5,t",
    ),
    "studio storage": (
        "my set/{stem}.jpg",
        "e.csv",
        STUDIO.format("kind"),
        "{n},1,{label},t,{n},/data/local-files/?d=my%20set/{stem}.jpg,2.5,t",
    ),
    "addresses": (
        "images/{stem}.jpg",
        "a.csv",
        "url,label",
        "https://example.com/x/{stem}.jpg?size=2,{label}",
    ),
    "another machine": (
        "{label}/{n}.jpg",
        "a.csv",
        "filepath,label",
        "C:\\Users\\me\\{label}\\{n}.JPG,{label}",
    ),
    "case and accents": ("Cafe\u0301/{stem}.JPG", "a.csv", "path,label", "caf\u00e9/{stem}.jpg,{label}"),
    "lists of one": ("{stem}.jpg", "a.csv", "image,labels", "{stem}.jpg,['{label}']"),
    "our own apostrophes": ("={stem}.jpg", "a.csv", "path,label", "'={stem}.jpg,{label}"),
}
EDITS = {
    "as written": lambda text: text,
    "on windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "by hand": lambda text: "\n" + text.replace("\n", " \n\n").rstrip(),
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables(scene, kind):
    pattern, *table = TABLES[kind]
    scene.images(pattern)
    file = scene.table(*table)
    text = file.read_text(encoding="utf-8")
    for edit in EDITS.values():
        file.write_bytes(edit(text).encode())
        scene.check(open_dataset(file))
    assert len(open_dataset(scene.root)) == 6


def task(image, *answers, cancelled=False):
    results = [[{"from_name": "kind", "type": "choices", "value": {"choices": each}}] for each in answers]
    return {
        "data": {"photo_url": f"/data/upload/1/{image}.jpg", "label": "imported"},
        "annotations": [{"result": result, "was_cancelled": cancelled} for result in results],
        "predictions": [{"result": [{"from_name": "kind", "type": "choices", "value": {"choices": ["x"]}}]}],
    }


def test_label_studio_tasks(scene, caplog):
    scene.images("{stem}.jpg")
    tasks = [task(stem, [label], [label]) for stem, label in scene.rows]
    scene.check(open_dataset(scene.write("e.json", [*tasks, task("a"), task("b", ["x"], cancelled=True)])))
    assert "left out 2 rows whose label is empty" in caplog.text
    file = scene.write(
        "e.json", "[\n" + json.dumps(tasks[0]) + ",\n" + json.dumps(task("a", ["x"], ["y"])) + "]"
    )
    with pytest.raises(DataError, match=r"line 3: the image has several labels \(x, y\)"):
        open_dataset(file)


@pytest.mark.parametrize(
    ("classes", "target"),
    [
        (["cow", "bee", "ant"], lambda label: ["cow", "bee", "ant"].index(label)),
        (
            ["cow", "bee", "ant"],
            lambda label: {"label": ["cow", "bee", "ant"].index(label), "confidence": 0.5},
        ),
        (None, lambda label: label),
        (None, lambda label: [{"label": label}]),
    ],
)
def test_fiftyone(scene, classes, target):
    scene.images("data/{stem}.jpg")
    labels = {stem: target(label) for stem, label in scene.rows} | {"other": None}
    scene.write("labels.json", {"classes": classes, "labels": labels})
    scene.check(open_dataset(scene.root))


def test_a_json_object_of_names(scene):
    scene.images("{stem}.jpg")
    scene.check(open_dataset(scene.write("a.json", {f"{stem}.jpg": label for stem, label in scene.rows})))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_classes.csv", "filename,a,b\nant0.jpg,1,0\nant1.jpg,1,1"),
        ("a.csv", 'image,choice\nant0.jpg,a\nant1.jpg,"{""choices"": [""a"", ""b""]}"'),
        ("a.csv", "image,label\nant0.jpg,a\nant1.jpg,\"['a', 'b']\""),
        ("a.csv", "image,labels\nant0.jpg,a\nant1.jpg,a b\nbee0.jpg,b"),
        ("a.csv", "image,tags\nant0.jpg,a\nant1.jpg,a b"),
        ("a.csv", "path,label\nant0.jpg,a\nant1.jpg,a|b"),
        ("a.csv", "\nant0.jpg,a\nant1.jpg,a,b"),
        ("a.txt", "ant0.jpg 1\n\nant1.jpg 3 17"),
        ("a.jsonl", '{"image": "ant0.jpg", "label": ["a"]}\n\n{"image": "ant1.jpg", "label": ["a", "b"]}'),
        ("a.json", '{"labels": {\n"ant0": ["a"],\n"ant1": ["a", "b"]}}'),
        ("a.json", '{\n"ant0.jpg": "a",\n"ant1.jpg": "a",\n"ant1.jpg": "b"}'),
    ],
)
def test_several_labels_are_refused_by_line(scene, name, text):
    scene.images("{stem}.jpg")
    with pytest.raises(DataError, match="line 3: the image has several labels"):
        open_dataset(scene.write(name, text))


def test_a_label_of_several_words_is_one_label(scene):
    scene.images("{stem}.jpg")
    file = scene.write("a.csv", "image,label\nant0,orange\nant1,juice\nbee0,orange juice")
    assert open_dataset(file).classes == ["juice", "orange", "orange juice"]


def test_a_missing_value_as_a_label_is_pointed_out(scene, caplog):
    scene.images("{stem}.jpg")
    file = scene.write("a.csv", "image,label\nant0,ant\nbee0,NA\ncow0,#N/A")
    assert len(open_dataset(file).classes) == 3 and "NA, #N/A is read as a class" in caplog.text


def test_ambiguous_columns_are_named_by_the_user(scene):
    scene.images("{stem}.jpg")
    file = scene.table("a.csv", "left,right,class,species", "x.jpg,{stem}.jpg,insect,{label}")
    with pytest.raises(DataError, match="any of left, right .* --path_column"):
        open_dataset(file)
    with pytest.raises(DataError, match="any of class, species .* --label_column"):
        open_dataset(file, path_column="right")
    with pytest.raises(DataError, match="no column 'genus'.* left, right, class, species"):
        open_dataset(file, path_column="right", label_column="genus")
    scene.check(open_dataset(scene.root, path_column="right", label_column="Species"))


@pytest.mark.parametrize(
    ("files", "cell", "message"),
    [
        (["a/{stem}.jpg", "b/{stem}.jpg"], "{stem}.jpg", "line 2: 'ant0.jpg' fits 2 files"),
        (["{stem}.jpg", "{stem}.png"], "{stem}", "fits 2 files .* extension"),
        (["{stem}.jpg"], "{stem}.png", "6 of 6 listed images don't exist"),
        (["dogs/{stem}.jpg"], "cats/{stem}.jpg", "don't exist"),
        (["dogs/{stem}.jpg"], "/moved/cats/{stem}.jpg", "don't exist"),
    ],
)
def test_an_image_is_never_guessed(scene, files, cell, message):
    scene.images(*files)
    with pytest.raises(DataError, match=message):
        open_dataset(scene.table("a.csv", "image,label", cell + ",{label}"))


def test_a_split_looks_in_its_own_folder(scene):
    scene.images("train/{n}.png", "test/{n}.png", "test_masks/{n}.png")
    file = scene.table("testLabels.csv", "id,label", "{n},{label}")
    assert open_dataset(file, "test").locate(0) == str(scene.root / "test/1.png")
    (scene.root / "test/1.png").unlink()
    with pytest.raises(DataError, match="1 of 6 listed images don't exist"):
        open_dataset(file)


@pytest.mark.parametrize(
    ("header", "sides"),
    [("split", ("base", "novel")), ("Data set", ("TRAIN", "TEST")), ("is_train", ("1", "0"))],
)
def test_a_column_of_splits(scene, header, sides):
    scene.images("{stem}.jpg")
    rows = [f"{stem}.jpg,{label},{sides[label == 'cow']}" for stem, label in scene.rows]
    file = scene.write("a.csv", "\n".join([f"path,label,{header}", *rows]))
    assert [open_dataset(file, split).classes for split in ("train", "test")] == [["ant", "bee"], ["cow"]]


def test_a_file_that_is_named_for_a_split(scene, caplog):
    scene.images("{stem}.jpg")
    test = scene.table("test.csv", "path,label", "{stem}.jpg,{label}")
    scene.check(open_dataset(test, "test"))
    with pytest.raises(MissingSplit):
        open_dataset(test, "train")
    scene.check(open_dataset(scene.table("train.txt", "", "{stem}.jpg {label}"), "train"))
    assert not caplog.text
    # Runs on such a manifest must go on with the classes that they had.
    assert open_dataset(test.rename(test.with_name("train.csv")), "train").split_is_seeded
    assert "train is a seeded split with 1 of its 3 classes" in caplog.text


def test_paths_from_the_working_directory(scene, monkeypatch):
    monkeypatch.chdir(scene.images("pile/{stem}.jpg"))
    scene.check(open_dataset(scene.table("out/todo.csv", "path,label", "pile/{stem}.jpg,{label}")))


def test_rows_that_name_images_in_a_packed_file(scene):
    pack(scene.images("{label}/{n}.png"), scene.root / "p.h5", image_size=2)
    names = [image.name for image in find_unlabelled(scene.root / "p.h5")]
    rows = [f'"{name}",{label}' for name, (_, label) in zip(names, scene.rows, strict=True)]
    file = scene.write("todo.csv", "\n".join(["path,label", *rows]))
    scene.check(open_dataset(file))
    assert [image.name for image in find_unlabelled(file)] == names
    with pytest.raises(DataError, match="also an input"):
        pack(file, scene.root / "p.h5", image_size=2, overwrite=True)


def test_stray_bytes_in_a_name_come_back_from_their_escapes(scene):
    scene.images(os.fsdecode(b"\xe9") + "{stem}.jpg")
    scene.check(open_dataset(scene.table("a.csv", "path,label", "\\udce9{stem}.jpg,{label}")))


@pytest.mark.parametrize(
    "text", ["id\nant0\nabsent", "ant0.jpg\nabsent.jpg", "path,label\nant0.jpg,\nabsent.jpg,a|b"]
)
def test_queries_need_no_labels(scene, text):
    scene.images("images/{stem}.jpg")
    first, second = find_unlabelled(scene.write("q.csv", text))
    assert (first.path, first.problem, second.problem) == (
        scene.root / "images/ant0.jpg",
        None,
        "no such file",
    )


def test_examples_may_be_unlabelled_and_the_truth_may_be_missing(scene):
    scene.images("{stem}.jpg")
    assert read_labelled(scene.table("a.csv", "path,label", "{stem}.jpg,")).images == []
    truth = read_labelled(scene.write("a.csv", "path,label\nant0.jpg,a\ngone.jpg,b"), missing_ok=True)
    assert [image.problem for image in truth.images] == [None, "no such file"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '[{"image": "ant0.jpg",\n"label": "a",}]', "line 2: not valid JSON"),
        ("a.jsonl", '{"image": "ant0.jpg", "label": "a"}\n{"image": ', "line 2: not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '{"classes": ["a"], "labels": {"ant0": 4}}', "only 1 classes"),
        ("a.json", '{"labels": {"ant0": [{"label": "a", "bounding_box": [0, 0, 1, 1]}]}}', "such as a box"),
        ("a.csv", "file_name,text\nant0.jpg,an ant on a leaf", "--label_column"),
        ("_classes.csv", "filename,a,b\nant0.jpg,0.7,0.3", "line 2: .* not 0 or 1"),
        ("a.txt", "ant0.jpg\nant1.jpg", "without labels"),
        ("a.csv", 'path,label,note\nant0.jpg,a,"small\nant1.jpg,b,', "line 2: .* quote left open"),
        ("a.csv", "path,label\nant0.jpg,a\0", "NUL character"),
        ("a.xlsx", "", "save a spreadsheet as CSV"),
    ],
    ids=lambda value: value[:20],
)
def test_other_mistakes_are_named(scene, name, text, message):
    scene.images("{stem}.jpg")
    with pytest.raises(DataError, match=message):
        open_dataset(scene.write(name, text))


@pytest.mark.parametrize("names", [["test", "train"], ["test_0", "test_1"]])
def test_a_column_of_labels_may_hold_the_names_of_splits(tmp_path, names):
    for name in ("a.png", "b.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    (tmp_path / "labels.csv").write_text("path,label\na.png,{}\nb.png,{}\n".format(*names))
    assert open_dataset(tmp_path / "labels.csv").classes == names
