import pytest

from cnaps.commands.main import main


@pytest.fixture(scope="session")
def train_flags(birds, tiny_resnet):
    shape = ["--image_size", 24, "--way", 3, 4, "--shot", 2, "--resplits", 1, "--calibration", "global"]
    return list(
        map(str, ["--data", birds, "--backbone", tiny_resnet, *shape, "--valid_tasks", 3, "--workers", 0])
    )


@pytest.fixture(scope="session")
def trained_run(train_flags, tmp_path_factory):
    """A finished run of three steps. Don't change it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    assert main(["train", *train_flags, "--steps", "3", "--out", str(out)]) == 0
    return out


@pytest.fixture
def command(capsys):
    """Runs a command line in this process. With `fails`, its error must hold that text."""

    def run(*arguments, fails=None):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert bool(status) == (fails is not None), printed.err
        assert (fails or "") in printed.err
        return printed.out

    return run
