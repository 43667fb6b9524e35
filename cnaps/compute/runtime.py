"""Writing a network as an ONNX graph, and running that in ONNX Runtime."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

OPSET = 18

_is_allowed = ContextVar("is_allowed", default=True)


@contextmanager
def without_runtime() -> Iterator[None]:
    """For noisy layers, and for work whose last digits mustn't depend on which graphs are cached."""
    token = _is_allowed.set(False)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def is_allowed() -> bool:
    is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling()
    return _is_allowed.get() and not (is_traced or torch._C._are_functorch_transforms_active())  # noqa: SLF001


class Session:
    """A graph whose first input is images. Any number of threads may run it, each on one core."""

    def __init__(self, graph: bytes | Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        # The exporter drops inputs that nothing reads.
        self._inputs = {each.name for each in self._session.get_inputs()}

    def run(self, images: Tensor, values: dict[str, Tensor] | None = None) -> list[Tensor]:
        given = {name: each.numpy() for name, each in (values or {}).items() if name in self._inputs}
        outputs = self._session.run(None, given | {"images": np.ascontiguousarray(images.numpy())})
        return list(map(torch.from_numpy, outputs))

    def run_in_parts(self, images: Tensor, values: dict[str, Tensor], most: int) -> Tensor:
        """The first output, from calls of at most so many images, in a thread for each core."""
        cores = torch.get_num_threads()
        with ThreadPoolExecutor(cores) as threads:
            parts = images.split(min(most, math.ceil(len(images) / cores)))
            return torch.cat([each[0] for each in threads.map(partial(self.run, values=values), parts)])


def exported(
    network: nn.Module,
    images: Tensor,
    values: dict[str, Tensor],
    outputs: Sequence[str],
    any_batch: bool,
    dynamo: bool = False,
) -> bytes:
    """The graph of `network(images, *values)`. It is traced on the first images, and checked on all.

    Args:
        dynamo: Use torch's newer exporter. It knows more operators, and takes ten times as long.

    Raises:
        ValueError: If the network can't be written as ONNX, or its graph answers otherwise.
    """
    names = ["images", *values]
    try:
        with (
            _quiet(),
            torch.inference_mode(False),
            torch.no_grad(),
            without_runtime(),
            TemporaryDirectory() as folder,
        ):
            for name, mode in {"bilinear": "linear", "bicubic": "cubic"}.items():
                torch.onnx.register_custom_op_symbolic(
                    f"aten::_upsample_{name}2d_aa", partial(_resize, mode), OPSET
                )
            torch.onnx.export(
                network,
                (images[: 1 + dynamo].clone(), *values.values()),
                file := Path(folder, "traced.onnx"),
                input_names=names,
                output_names=outputs,
                dynamic_axes={name: {0: "batch"} for name in ("images", *outputs) if any_batch},
                opset_version=OPSET,
                dynamo=dynamo,
                external_data=False,
                verbose=False,
            )
            session, others = Session(graph := _folded(file)), images.flip(0)[: None if any_batch else 1]
            wanted = network(others, *values.values())
            for ours, plain in zip(session.run(others, values), wanted, strict=True):
                torch.testing.assert_close(ours, plain, atol=1e-3 * float(plain.abs().max()), rtol=0)
    except MemoryError:
        raise
    except Exception as error:  # the exporter and the runtime raise many kinds
        reason = "its graph answers otherwise" if isinstance(error, AssertionError) else str(error).strip()
        raise ValueError(reason.partition("\n")[0][:300]) from error
    return graph


def _resize(mode: str, graph: Any, maps: Any, size: Any, *_: Any) -> Any:
    """The antialiased resize of some transformers' position embeddings, which this exporter doesn't know."""
    first_two = graph.op("Constant", value_t=torch.arange(2))
    sizes = graph.op("Concat", graph.op("Gather", graph.op("Shape", maps), first_two), size, axis_i=0)
    unset = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())  # noqa: SLF001
    return graph.op(
        "Resize",
        maps,
        unset,
        unset,
        sizes,
        mode_s=mode,
        antialias_i=1,
        cubic_coeff_a_f=-0.5,
        exclude_outside_i=1,
    )


def _folded(graph: Path) -> bytes:
    """With its constants worked out, so that it opens sooner. This level keeps to ONNX's own operators."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = str(file := graph.with_name("folded.onnx"))
    onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return file.read_bytes()


def quantised(graph: bytes) -> bytes:
    """With the linear layers' weights as int8, and their inputs rounded as they come."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with TemporaryDirectory() as folder, _quiet():
        # Seven bits can't overflow a processor without VNNI, so all machines get the same graph.
        options = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}
        quantize_dynamic(onnx.load_from_string(graph), file := Path(folder, "int8.onnx"), **options)
        return file.read_bytes()


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs and warns about its own workings, which a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), patch.object(torch._C, "_jit_onnx_log", create=True):  # noqa: SLF001
            yield
    finally:
        logging.disable(before)
