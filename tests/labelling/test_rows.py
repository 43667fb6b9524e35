import itertools

from cnaps import CNAPs
from cnaps.config import Inference
from cnaps.labelling.queries import Query
from cnaps.labelling.rows import label_queries


def test_queries_are_read_no_further_than_the_current_batch(tiny_resnet, birds):
    paths = sorted(birds.glob("test/test_[01]/*.png"))
    classifier = CNAPs(tiny_resnet, image_size=24).adapt(paths, [path.parent.name for path in paths])
    classifier.chunk_size = 4
    queries = (Query(str(path)) for path in paths)
    rows = list(itertools.islice(label_queries(classifier, queries, Inference()), 5))
    assert [row.path for row in rows] == list(map(str, paths[:5]))
    assert next(queries).path == str(paths[8])
