import pytest

from episodes.files import atomic_path


def test_the_target_changes_only_on_success(tmp_path):
    target = tmp_path / "new" / "a.txt"
    with atomic_path(target) as partial:
        partial.write_text("first")
        assert not target.exists()
    with pytest.raises(KeyboardInterrupt), atomic_path(target) as partial:
        partial.write_text("second")
        raise KeyboardInterrupt
    assert target.read_text() == "first"
    assert list(target.parent.iterdir()) == [target]
