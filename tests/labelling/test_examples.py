import shutil

import pytest

from cnaps.labelling.examples import read_examples


def test_classes_are_the_top_folders_with_any_number_of_images(tmp_path, write_classes, caplog):
    write_classes(tmp_path, ["cat", "dog/puppy", "dog/adult"], 2)
    write_classes(tmp_path, ["cafe\u0301"], 1)
    (tmp_path / "nothing").mkdir()
    shutil.copy(tmp_path / "cat/0.png", tmp_path / "stray.png")
    examples = read_examples(tmp_path)
    assert examples.labels == ["caf\u00e9", "cat", "cat", "dog", "dog", "dog", "dog"]
    assert examples.paths[3] == tmp_path / "dog/adult/0.png"
    for notice in ("in no class folder: stray.png", "without images: nothing", "their subfolders: dog"):
        assert notice in caplog.text


@pytest.mark.parametrize("names, noticed", [(["bus", "test", "train"], False), (["test", "train"], True)])
def test_classes_may_have_the_names_of_splits(tmp_path, write_classes, caplog, names, noticed):
    assert read_examples(write_classes(tmp_path, names, 1)).labels == names
    assert ("not as splits" in caplog.text) == noticed


@pytest.mark.parametrize(
    "folders, given, message",
    [
        ([], "absent", "doesn't exist"),
        ([], ".", "holds no images"),
        (["cat"], ".", "only the class cat"),
        (["cat"], "cat", "images but no class folders"),
        (["cat"], "cat/0.png", "is not a folder"),
        (["train/cat", "train/dog", "test/cat"], ".", "looks like a dataset's split"),
        (["train/steam", "train/diesel", "bus"], ".", "If train is a class"),
    ],
)
def test_folders_that_give_no_classifier(tmp_path, write_classes, folders, given, message):
    with pytest.raises(ValueError, match=message):
        read_examples(write_classes(tmp_path, folders, 1) / given)
