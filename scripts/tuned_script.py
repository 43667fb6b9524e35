"""What an engineer who wants speed would write: an int8 graph in ONNX Runtime, and ridge in NumPy.

python scripts/tuned_script.py GRAPH.onnx BACKBONE                  # export, once
python scripts/tuned_script.py GRAPH.onnx EXAMPLES PHOTOS OUT.csv
"""

import csv
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def export(graph: str, name: str) -> None:
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModel

    net, floats = AutoModel.from_pretrained(name).eval(), f"{graph}.floats"
    names = {"input_names": ["images"], "output_names": ["tokens", "features"]}
    torch.onnx.export(net, (torch.zeros(1, 3, 224, 224),), floats, opset_version=18, dynamo=False, **names)  # type: ignore[arg-type]
    quantize_dynamic(floats, graph, op_types_to_quantize=["MatMul"], per_channel=True)


def label(graph: str, examples: str, photos: str, out: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options)

    def embed(path: Path) -> np.ndarray:
        image = Image.open(path)
        image.draft("RGB", (224, 224))
        pixels = np.asarray(image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR), np.float32)
        (row,) = session.run(
            ["features"], {"images": ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)[None]}
        )[0]
        return row / np.linalg.norm(row)

    support, queries = sorted(Path(examples).glob("*/*")), sorted(Path(photos).iterdir())
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        features = np.stack(list(threads.map(embed, support + queries)))
    known, new = np.split(features - features[: len(support)].mean(0), [len(support)])
    classes, columns = np.unique([path.parent.name for path in support], return_inverse=True)
    gram = known @ known.T
    dual = np.linalg.solve(
        gram + 0.3 * gram.diagonal().mean() * np.eye(len(gram)), np.eye(len(classes))[columns]
    )
    with Path(out).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(zip(queries, classes[(new @ known.T @ dual).argmax(1)], strict=True))


if __name__ == "__main__":
    (export if len(sys.argv) == 3 else label)(*sys.argv[1:])
