"""Every name that users' code, scripts and plugins depend on.

The expected values may be extended. Renaming or removing an entry breaks users of a release.
"""

import dataclasses
import inspect
import json
import pkgutil
from annotationlib import Format
from importlib.metadata import distribution

import click
import pytest

import isp2npu
from isp2npu.cli.commands import main

EXPORTS = """Compilation CompiledModel Context InputError Pass PassError Recipe Target Training
    Verification compile demo inspect passes run targets train verify"""

SIGNATURES = {
    "isp2npu:compile": (
        "(model, target=None, output=None, *, calib=None, passes=None, recipe=None, **settings)"
    ),
    "isp2npu:verify": (
        "(model, compiled, data=None, labels=None, *, engine='emulator', min_snr=None, "
        "min_agreement=None, max_kl=None, max_top1_drop=None, max_map_drop=None, min_iou=None, "
        "max_detection_loss=None, max_depth_error=None, max_runtime_noise=None, decoder=None, "
        "noise=None, report=None, threads=None, **preprocessing)"
    ),
    "isp2npu:run": (
        "(compiled, data, output=None, *, vectors=None, engine='emulator', threads=None, "
        "**preprocessing)"
    ),
    "isp2npu:train": "(what, *arguments, **settings)",
    "isp2npu:inspect": "(model, target=None, *, size=None)",
    "isp2npu:targets": "()",
    "isp2npu:passes": "()",
    "isp2npu:demo": "(output=None, target=None, case='classifier')",
    "isp2npu:Compilation.save": "(self, path)",
    "isp2npu:Pass.run": "(self, graph, context)",
    "isp2npu:Pass.sensors": "(self, offers)",
    "isp2npu:Pass.list_fallbacks": "(self, sensors)",
    "isp2npu.graph.edit:add": "(graph, op, inputs, output, **attrs)",
    "isp2npu.graph.edit:set_input": "(node, index, value)",
    "isp2npu.graph.edit:move_readers": "(old, new, readers=None)",
    "isp2npu.graph.edit:bypass": "(graph, output, source)",
    "isp2npu.graph.edit:apply": "(graph, rules)",
}

FIELDS = {
    "isp2npu:Compilation": """model target passes calibration_samples accelerator_layers host before
        after check notes warnings isp_nodes tables vendor artifacts files seconds""",
    "isp2npu:Context": """target recipe samples scaling_is_assumed input_ranges sensors frames
        model_properties links codes depth_outputs budgeted host origins integer_io table_functions
        notes tables warnings""",
    "isp2npu:Recipe": """mean std channels bgr size resize depth_scale inputs min_snr min_agreement
        min_iou max_kl max_top1_drop max_map_drop max_detection_loss max_depth_error
        max_runtime_noise format target calib passes effort samples seed integer_io split strict
        threads device nodes output manifest report dump""",
    "isp2npu:Target": """format name description status layout operators weights activations
        arithmetic limits emit passes documented assumed""",
    "isp2npu:Training": "what samples held_out phases files result",
    "isp2npu:Verification": """samples engine outputs layers failures warnings detection depth
        quantities thresholds bounds extra_samples""",
    "isp2npu.api.inference:Result": "name outputs",
    "isp2npu.api.inspection:Inspection": """opset inputs outputs operators input_shapes before
        target after host violations recipe""",
    "isp2npu.backend:Emission": "files figures warnings failures",
    "isp2npu.backend:Port": "name tensor code axes layout",
    "isp2npu.backend:Segment": "inputs outputs layers",
    "isp2npu.data.sensor:Offer": "spec how deep are_arrays",
    "isp2npu.data.sensor:Sensor": """kind bits channel_axis frame_shape model_shape model_dtype mean
        std bgr depth_channels missing""",
    "isp2npu.demonstration:Demo": "name model recipe files data",
    "isp2npu.evaluation.cost:Cost": """multiplications weight_bytes peak_activation_bytes
        host_round_trips""",
    "isp2npu.evaluation.results:BoundCheck": "subject metric value flag bound limit passed",
    "isp2npu.evaluation.results:DepthScore": "output of against range mae rmse psnr relative",
    "isp2npu.evaluation.results:DetectionScore": "decoder map map50 float_map float_map50",
    "isp2npu.evaluation.results:LayerError": "name snr added",
    "isp2npu.evaluation.results:OutputScore": """name snr worst_error agreement kl top1 float_top1
        onnxruntime_snr onnxruntime_worst_error iou""",
    "isp2npu.evaluation.results:QuantityScore": "name snr",
    "isp2npu.evaluation.results:ThresholdScore": """threshold float_count compiled_count missed
        spurious""",
    "isp2npu.metadata:Code": "scale zero_point bits",
    "isp2npu.training:Trainer": "train command",
}

DOCUMENTED_IMPORTS = [
    "isp2npu.backend:Emitter",
    "isp2npu.backend:Emulator",
    "isp2npu.executor:Executor",
    "isp2npu_models.depth.export:read_completer",
    "isp2npu_models.fir_iir_net:FirIirNet",
    "isp2npu_models.visionisp.front_end:FrontEnd",
    "isp2npu_models.visionisp.options:Design",
    "isp2npu_passes.sensing",
]

ENTRY_POINTS = {
    "console_scripts": "isp2npu",
    "isp2npu.decoders": "fastestdet nanodet ssd yolov5 yolov8 yolox",
    "isp2npu.demos": "classifier depth",
    "isp2npu.emitters": "tosa",
    "isp2npu.emulators": "integer",
    "isp2npu.passes": """canonicalize depth-tonemap fir-iir fold-luts legalize place quantize
        split16 visionisp""",
    "isp2npu.targets": """ethos-u55 ethos-u85 fir-iir-core int16x8-npu int8-npu int8-pow2 mixed-npu
        w4a8-npu""",
    "isp2npu.trainers": "depth visionisp",
}

PASS_OPTIONS = {
    "canonicalize": "",
    "depth-tonemap": "input channel bits missing output normalise steps channels curve ends",
    "fir-iir": "macs snr iir fit steps",
    "fold-luts": "",
    "legalize": "",
    "place": "",
    "quantize": "factors groups copies refit snr",
    "split16": "input channel bits missing output normalise steps",
    "visionisp": """bits scale restore noise denoise vltm curve scaler kernel features extractor
        fusion mosaic packed expander sensor_bits input weights""",
}

PREPROCESSING_FLAGS = "--mean --std --bgr --rgb --size --resize --channels --depth-scale --threads"
BOUND_FLAGS = """--min-snr --max-kl --min-agreement --min-iou --max-detection-loss --max-depth-error
    --max-top1-drop --max-map-drop --max-runtime-noise"""
TRAINING_FLAGS = "--data --output -o --steps --batch --seed --device --json"
FLAGS = {
    "compile": f"""--target -t --output -o --calib --pass --recipe --effort --samples --seed
        --device --integer-io --manifest --report --split --strict --dump --json
        {PREPROCESSING_FLAGS} {BOUND_FLAGS}""",
    "verify": f"""--data --labels --decoder --noise --report --engine --json
        {PREPROCESSING_FLAGS} {BOUND_FLAGS}""",
    "run": f"--output -o --vectors --engine --json {PREPROCESSING_FLAGS}",
    "train visionisp": f"""--pass --finetune --clean --objective --fresh
        {TRAINING_FLAGS} {PREPROCESSING_FLAGS}""",
    "train depth": f"""--generated --encoding --channels --curve --guide --no-guide --depth-scale
        --threads {TRAINING_FLAGS}""",
    "inspect": "--target -t --size --json",
    "targets": "--json",
    "passes": "--json",
    "demo": "--target -t --output -o --json",
}


def get_expected_fields(name):
    return set(FIELDS[name].split())


def test_all_lists_exactly_the_public_names():
    assert isp2npu.__all__ == EXPORTS.split()


def test_public_names_load_and_have_docstrings():
    assert all(getattr(isp2npu, name).__doc__ for name in isp2npu.__all__)


def test_no_submodule_shadows_a_public_name():
    submodules = {module.name for module in pkgutil.iter_modules(isp2npu.__path__)}
    assert not submodules & set(isp2npu.__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    signature = inspect.signature(pkgutil.resolve_name(name), annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
    ]
    assert str(inspect.Signature(parameters)) == SIGNATURES[name]


@pytest.mark.parametrize("name", FIELDS)
def test_field_names(name):
    record_class = pkgutil.resolve_name(name)
    if dataclasses.is_dataclass(record_class):
        actual = [field.name for field in dataclasses.fields(record_class)]
    else:
        actual = list(getattr(record_class, "model_fields", None) or record_class._fields)
    assert actual == FIELDS[name].split()


def test_context_takes_three_positional_arguments_and_is_mutable():
    context = isp2npu.Context(isp2npu.Target(name="chip"), isp2npu.Recipe(), [])
    for name in get_expected_fields("isp2npu:Context"):
        setattr(context, name, getattr(context, name))


def test_default_pass_contract():
    assert isp2npu.Pass.requires == isp2npu.Pass.disturbs == {"canonical"}
    assert (isp2npu.Pass.ensures, isp2npu.Pass.precedes) == (set(), {"tables-folded"})
    postconditions = {entry["name"]: entry["ensures"] for entry in isp2npu.passes()}
    assert "canonical" in postconditions["canonicalize"]
    assert "tables-folded" in postconditions["fold-luts"]
    assert "legal" in postconditions["legalize"]
    assert "placed" in postconditions["place"]
    assert "quantized" in postconditions["quantize"]


@pytest.mark.parametrize("name", DOCUMENTED_IMPORTS)
def test_documented_import_path(name):
    assert pkgutil.resolve_name(name).__doc__


def test_entry_points_exist_and_load():
    actual = {}
    for entry_point in distribution("isp2npu").entry_points:
        entry_point.load()
        actual.setdefault(entry_point.group, set()).add(entry_point.name)
    assert actual == {group: set(names.split()) for group, names in ENTRY_POINTS.items()}


def test_pass_options():
    actual = {entry["name"]: set(entry["options"]) for entry in isp2npu.passes()}
    assert actual == {name: set(options.split()) for name, options in PASS_OPTIONS.items()}


def test_command_names():
    assert set(main.commands) == {command_line.split()[0] for command_line in FLAGS}


@pytest.mark.parametrize("command_line", FLAGS)
def test_command_flags(command_line):
    command = main
    for name in command_line.split():
        command = command.get_command(click.Context(command), name)
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    actual = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    assert actual == set(FLAGS[command_line].split())


def test_json_keys(shell):
    def run_json(command_line):
        return json.loads(shell(f"{command_line} --json").stdout)

    compilation = run_json("compile model.onnx -o out.onnx --calib x.npy --effort fast")
    expected = get_expected_fields("isp2npu:Compilation") - {"model", "artifacts"} | {"passed"}
    assert compilation.keys() == expected
    expected = get_expected_fields("isp2npu.evaluation.cost:Cost")
    assert compilation["before"].keys() == compilation["after"].keys() == expected

    verification = run_json("verify model.onnx out.onnx --data x.npy")
    expected = get_expected_fields("isp2npu:Verification") | {"passed", "worst_layers"}
    assert verification.keys() == compilation["check"].keys() == expected
    expected = get_expected_fields("isp2npu.evaluation.results:OutputScore")
    assert verification["outputs"][0].keys() == expected

    expected = get_expected_fields("isp2npu.api.inspection:Inspection")
    assert run_json("inspect out.onnx").keys() == expected
    expected = {"sample", "output", "shape", "min", "max", "top"}
    assert run_json("run out.onnx x.npy")[0].keys() == expected
    assert run_json("targets")[0].keys() == get_expected_fields("isp2npu:Target")
    expected = {"name", "summary", "always", "options", "requires", "ensures"}
    assert run_json("passes")[0].keys() == expected


def test_training_json_keys():
    training = isp2npu.Training("depth", samples=2, held_out=1, phases=[], files=[])
    assert training.to_dict().keys() == get_expected_fields("isp2npu:Training") - {"result"}
