"""`cnaps export`."""

from contextlib import closing

from cnaps.commands.adapting import Adapting, checked_outputs, output_path, refuse_other_kinds, say
from cnaps.commands.options.export import Export
from cnaps.commands.options.predict import Source
from cnaps.commands.options.shared import Machine, Reading, Sampling
from cnaps.labelling.examples import members


def run(options: Export, task: Source, reading: Reading) -> None:
    if len(task.model) > 1:
        raise ValueError("an ensemble can't be exported: give one --model")
    if task.classifier is not None and (reading.value_range or reading.channels):
        raise ValueError(
            "leave out --value_range and --channels: a saved classifier is exported with its own range"
        )
    refuse_other_kinds(task, "export")
    out = output_path("--out", options.out, ".onnx")
    assert out is not None
    outputs = checked_outputs([out], options.overwrite, task)
    adapting = Adapting(task, reading, Machine(device="cpu"), Sampling(), outputs, options.seed)
    with closing(adapting.cache):
        (classifier,) = members(adapting.classifier())
    if classifier.held_out.novelty is None:
        say("This classifier is from an earlier release, so the export has no thresholds for unknown images")
    with outputs.together():
        classifier.export(out)
    say(f"The ONNX model is {out}")
