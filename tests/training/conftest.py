import pytest

from cnaps import CNAPs
from episodes import Episodes, open_dataset


@pytest.fixture
def new_model(tiny_resnet):
    return lambda **parts: CNAPs(tiny_resnet, **{"image_size": 24} | parts)


@pytest.fixture(scope="session")
def tasks(birds):
    def make(split="train", way=4, shot=2, query=2, **options):
        return Episodes(open_dataset(birds, split), way, shot, query, **{"image_size": 24} | options)

    return make
