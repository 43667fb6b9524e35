"""Folders as downloads and exports have them."""

import pytest

from episodes import DataError, MissingSplit, open_dataset, open_datasets
from episodes.collecting import read_labelled


def folder_of(dataset, root):
    (name,) = {dataset.locate(i).removeprefix(f"{root}/").split("/")[0] for i in range(len(dataset))}
    return name


@pytest.mark.parametrize(
    "names",
    [
        ("training_set", "validation_set", "test_set"),
        ("base", "val", "novel"),
        ("train", "dev", "eval"),
        ("train", "eval", "test"),
        ("meta-train", "meta-val", "meta-test"),
        ("train2017", "val2017", "test2017"),
        ("TrainSet", "valset", "Test Data"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("images_background", "val", "images_evaluation"),
    ],
)
def test_names_of_split_folders(scene, names):
    scene.images(*(name + "/{label}/{stem}.jpg" for name in names))
    for split, name in zip(("train", "valid", "test"), names, strict=True):
        dataset = open_dataset(scene.root, split)
        scene.check(dataset)
        assert folder_of(dataset, scene.root) == name.split("/")[0]


def test_superclasses_may_have_such_words(scene):
    scene.images("bullet_train/{label}/{n}.jpg", "blood_test/{label}/{n}.jpg", "novel/{label}/{n}.jpg")
    assert len(open_dataset(scene.root).classes) == 9
    scene.images("base/{label}/{n}.jpg", "train/{label}/{n}.jpg")
    assert len(open_dataset(scene.root).classes) == 15


def test_classes_may_be_called_photo_and_mask(scene):
    scene.images("photo/{n}.jpg", "mask/{n}.jpg", "sketch/{n}.jpg")
    assert open_dataset(scene.root).classes == ["mask", "photo", "sketch"]


def test_splits_inside_classes(scene):
    scene.images("{label}/train/{n}.jpg", "{label}/test/{n}.jpg")
    test = open_dataset(scene.root, "test")
    scene.check(test)
    assert all("/test/" in test.locate(i) for i in range(6))


def test_two_test_folders_are_merged_aloud(scene, caplog):
    scene.images(*(name + "/{label}/{n}.jpg" for name in ("train", "test1", "test2")))
    scene.check(open_dataset(scene.root, "test"), count=12)
    assert "merged into the test split: test1, test2" in caplog.text


def test_a_folder_that_is_one_split_says_what_it_keeps(scene, caplog):
    assert len(open_dataset(scene.images("test/{label}/{n}.jpg") / "test", "test").classes) == 1
    assert "seeded split with 1 of its 3 classes" in caplog.text


@pytest.mark.parametrize(
    ("images", "tables"),
    [
        ("{}/", ("{}/_classes.csv", "filename,ant,bee,cow", "{stem}.jpg,{bits}")),
        ("{}/", ("{}/metadata.csv", "file_name,label", "{stem}.jpg,{label}")),
        ("{}/images/", ("{}/{0}_annotations.txt", "", "{stem}.jpg\t{label}\t0\t1\t2\t3")),
        ("{}_images/", ("{}.csv", "image_id,label", "{stem}.jpg,{label}")),
        ("{}/", ("annotations/{}_labels.csv", "id,class", "{stem},{label}")),
    ],
)
def test_a_label_file_for_each_flat_split(scene, images, tables):
    for split in ("train", "test"):
        scene.images(images.format(split) + "{stem}.jpg")
        scene.table(tables[0].replace("{0}", "{}").replace("{}", split), *tables[1:])
    for split in ("train", "test"):
        dataset = open_dataset(scene.root, split)
        scene.check(dataset)
        assert folder_of(dataset, scene.root).startswith(split)
    assert len(open_datasets(scene.root.parent, "test")) == 1


def test_one_label_file_above_split_folders(scene):
    scene.images("train/{stem}.jpg", "test/{stem}.jpg")
    scene.table("metadata.csv", "file_name,label", "train/{stem}.jpg,{label}\ntest/{stem}.jpg,{label}")
    assert folder_of(open_dataset(scene.root, "train"), scene.root) == "train"


def test_kaggle(scene, caplog):
    scene.images("train_images/{stem}.jpg", "test_images/{stem}.jpg")
    scene.table("train.csv", "image_id,label", "{stem}.jpg,{label}")
    scene.table("test.csv", "image_id", "{stem}.jpg")
    scene.table("sample_submission.csv", "image_id,label", "{stem}.jpg,ant")
    scene.write("label_num_to_disease_map.json", {"0": "ant"})
    dataset = open_dataset(scene.root)
    scene.check(dataset)
    assert folder_of(dataset, scene.root) == "train_images" and "left out test_images" in caplog.text
    assert (
        dataset.describe() == "d: train.csv (a table, labels from 'label'); 3 classes, 6 images; all of train"
    )
    with pytest.raises(MissingSplit):
        open_dataset(scene.root, "test")


@pytest.mark.parametrize(
    ("images", "name", "header", "row"),
    [
        ("images/{stem}.jpg", "{}.csv", "filename,label", "{0}.jpg,{1}"),
        ("{label}/{stem}.jpg", "{}.txt", "", "{1}/{0}.jpg {1}"),
        ("images/{label}/{stem}.jpg", "meta/{}.txt", "", "{1}/{0}"),
        ("data/{label}/{stem}.jpg", "splits/{}.txt", "", "{1}"),
    ],
)
def test_split_files(scene, images, name, header, row):
    scene.images(images)
    for split, wanted in zip(("train", "val", "test"), ("ant", "bee", "cow"), strict=True):
        rows = dict.fromkeys(row.format(*cells) for cells in scene.rows if cells[1] == wanted)
        scene.write(name.format(split), "\n".join([header, *rows]))
    found = [open_dataset(scene.root, split) for split in ("train", "valid", "test")]
    assert [(each.classes, len(each)) for each in found] == [(["ant"], 2), (["bee"], 2), (["cow"], 2)]


def test_tiny_imagenet(scene, caplog):
    scene.images("train/{label}/images/{stem}.JPEG", "val/images/val_{n}.JPEG", "test/images/test_{n}.JPEG")
    scene.table("val/val_annotations.txt", "", "val_{n}.JPEG\t{label}\t0\t32\t44\t62")
    scene.write("train/ant/ant_boxes.txt", "ant0.JPEG\t0\t10\t63\t58")
    scene.write("wnids.txt", "ant\nbee\ncow")
    for split in ("train", "valid"):
        scene.check(open_dataset(scene.root, split))
    assert "left out test" in caplog.text and "subfolders" not in caplog.text


def test_batches_are_not_classes_where_a_label_file_cuts_across_them(scene):
    scene.images("monday/{stem}.jpg", "tuesday/{stem}.jpg")
    scene.table("metadata.csv", "file_name,label", "monday/{stem}.jpg,{label}\ntuesday/{stem}.jpg,{label}")
    scene.check(open_dataset(scene.root), count=12)


def test_class_folders_stand_beside_other_tables(scene, caplog):
    scene.images("{label}/{stem}.jpg")
    scene.table("predictions.csv", "path,label", "{label}/{stem}.jpg,x{n}")
    scene.check(open_dataset(scene.root))
    assert not caplog.text
    scene.table("labels.csv", "path,label", "{label}/{stem}.jpg,x{n}")
    scene.check(open_dataset(scene.root))
    assert "didn't use the labels in" in caplog.text and "labels.csv" in caplog.text


def test_two_label_files_that_disagree(scene):
    scene.images("{stem}.jpg")
    scene.table("a.csv", "path,label", "{stem}.jpg,{label}")
    scene.table("b.csv", "path,label", "{stem}.jpg,x{id}")
    with pytest.raises(DataError, match=r"several label files \(a.csv, b.csv\)"):
        open_dataset(scene.root)


def test_a_label_file_that_cannot_be_used_is_named(scene):
    scene.images("{stem}.jpg")
    scene.table("metadata.csv", "file_name,text", "{stem}.jpg,a photo")
    with pytest.raises(DataError, match="no class folders.*metadata.csv: no column"):
        open_dataset(scene.root)


@pytest.mark.parametrize(
    ("patterns", "notice"),
    [
        (["images/{label}/{n}.jpg", "segmentations/{label}/{n}.png"], "look like masks: segmentations"),
        (["{label}/images/{n}.jpg", "{label}/masks/{n}.png"], "ant/masks"),
        (["images/train/{label}/{n}.jpg", "masks/train/{label}/{n}.png"], "masks"),
        (["train/images/{label}/{n}.jpg", "train/masks/{label}/{n}.png"], "train/masks"),
        (["{label}/{n}.jpg", "_unlabeled/{n}.jpg"], "unlabelled images: _unlabeled"),
        (["train/{label}/{n}.jpg", "train/Unlabelled/{n}.jpg"], "train/Unlabelled"),
        (["{label}/{n}.jpg", "{label}/{n}.dcm.x"], None),
    ],
)
def test_what_is_left_out_is_said(scene, caplog, patterns, notice):
    scene.images(*patterns[: 1 + bool(notice)])
    if not notice:
        scene.write("ant/scan.dcm", "DICM")
    scene.check(open_dataset(scene.root))
    assert (notice or "1 file in a format that can't be read (1 .dcm)") in caplog.text


@pytest.mark.parametrize(
    ("patterns", "notice"),
    [
        (["{label}/{n}.jpg", "ant/young/{n}.jpg"], "images of their subfolders: ant"),
        (["{label}/{n}.jpg", "{label}/{n}_mask.png"], "named like masks"),
        (["{label}/{n}.jpg", "unsorted/{n}.jpg", "test/{n}.jpg"], "names suggest otherwise: test, unsorted"),
        (["train_images/{n}.jpg", "test_images/{n}.jpg"], "not as splits"),
        (["mask/{n}.jpg", "no_mask/{n}.jpg"], ""),
    ],
)
def test_doubts_are_said(scene, caplog, patterns, notice):
    assert len(open_dataset(scene.images(*patterns))) == 6 * len(patterns)
    assert notice in caplog.text and bool(notice) == bool(caplog.text)


def test_examples_leave_out_the_test_images_that_the_truth_has(scene, caplog):
    scene.images("train/{label}/{n}.jpg", "test/{label}/{n}.jpg")
    assert len(read_labelled(scene.root).images) == 12
    examples = read_labelled(scene.root, to_learn_from=True)
    assert {image.path.parts[-3] for image in examples.images} == {"train"}
    assert "left its 6 test images out" in caplog.text


def test_a_list_without_labels_makes_no_class_of_the_images_folder(scene):
    scene.images("images/{stem}.jpg")
    with pytest.raises(DataError, match="lists images without labels"):
        open_dataset(scene.table("meta/train.txt", "", "{stem}.jpg"))
