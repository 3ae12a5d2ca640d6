"""A trained VisionISP front end between the camera and the backbone."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from isp2npu.data.sensor import Offer, Sensor
from isp2npu.pipeline.base import TABLES_FOLDED, Context, Pass
from isp2npu.support.errors import InputError
from isp2npu_models.visionisp.camera import create_camera_sensor, select_camera_input
from isp2npu_models.visionisp.options import Options
from isp2npu_models.visionisp.store import lacks_weights, load_front_end
from isp2npu_passes.depth import ENCODED
from isp2npu_passes.fir_iir import SEPARATED


@dataclass(frozen=True)
class VisionIsp(Options, Pass):
    """Denoise, tone-map and downscale the camera's frame in the ISP, for a narrower link."""

    precedes = frozenset({TABLES_FOLDED, SEPARATED, ENCODED})

    def sensors(self, offers: Sequence[Offer]) -> dict[str, Sensor]:
        """Claim the camera's input, after checking that weights exist for these options."""
        offer = select_camera_input(offers, self.input)
        stored = load_front_end(self, len(offer.deep) == 1)
        if lacks_weights(stored):
            raise InputError(
                f"No weights ship for {stored.design.spec}"
                f"{' on a grey model' * stored.design.grey}. Train them, with the same --mean and "
                f"--std:\n  isp2npu train visionisp MODEL --data IMAGES --pass "
                f"{stored.design.spec} -o front.safetensors\n"
                "Then compile with --pass visionisp:weights=front.safetensors."
            )
        return {offer.spec.name: create_camera_sensor(offer, self, stored.design)}

    def run(self, graph: gs.Graph, context: Context) -> None:
        """Insert the front end before the camera's input."""
        from isp2npu_passes.visionisp.insertion import insert_front_end

        cameras = [name for name, sensor in context.sensors.items() if sensor.kind == "camera"]
        name = self.input or cameras[0]
        insert_front_end(
            graph, context, name, load_front_end(self, len(context.sensors[name].mean) == 1)
        )
