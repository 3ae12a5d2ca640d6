"""The JSON manifest, which describes a compiled model's interfaces for firmware."""

from collections.abc import Sequence
from typing import Any

from isp2npu.backend import Port
from isp2npu.graph import partition
from isp2npu.runtime.compiled_model import CompiledModel
from isp2npu.runtime.isp import describe_isp

FORMAT = 1
"""The version of the manifest format."""


def get_vector_file_names(compiled: CompiledModel) -> dict[str, Port]:
    """Return the boundary tensors by golden-vector file name, numbered across all segments."""
    segments = compiled.emulator.segments
    inputs = [port for segment in segments for port in segment.inputs]
    outputs = [port for segment in segments for port in segment.outputs]
    return {
        f"{direction}{number}.npy": port
        for direction, ports in (("input", inputs), ("output", outputs))
        for number, port in enumerate(ports)
    }


def build_manifest(compiled: CompiledModel) -> dict[str, Any]:
    """Return the manifest. The emulator runs once, to get the shape of each boundary tensor."""
    files = get_vector_file_names(compiled)
    values = compiled.emulator.run(compiled.example_feed, [port.tensor for port in files.values()])
    # Keyed by identity, because a tensor that two segments consume has an equal port in each.
    file_names = {id(port): file for file, port in files.items()}

    def describe_ports(ports: Sequence[Port]) -> list[dict[str, Any]]:
        return [
            {
                "name": port.name,
                "dtype": port.code.dtype.name,
                "shape": list(port.of(values).shape),
                "layout": port.layout,
                "scale": port.code.scale,
                "zero_point": port.code.zero_point,
                "vectors": file_names[id(port)],
            }
            for port in ports
        ]

    return {
        "format": FORMAT,
        "target": compiled.metadata.profile.name,
        "preprocessing": compiled.get_preprocessing().model_dump(mode="json"),
        "segments": [
            {"inputs": describe_ports(segment.inputs), "outputs": describe_ports(segment.outputs)}
            for segment in compiled.emulator.segments
        ],
        "host": partition.filter_host_nodes(compiled.metadata.host),
        "isp": describe_isp(compiled),
    }
