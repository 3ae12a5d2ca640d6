"""Graph cleanup."""

from helpers.graph_builder import GraphBuilder, compile_model, compute_compiled_snr


def test_unnamed_nodes_compile_and_metadata_is_preserved():
    net = GraphBuilder()
    model = net.model(net.conv(net.Tanh(net.conv(net.x, 3, 4)), 4, 2))
    for node in model.graph.node:
        node.name = ""
    model.metadata_props.add(key="author", value="kept")
    result = compile_model(model)
    assert compute_compiled_snr(model, result) > 30
    assert result.model.metadata_props[0].value == "kept"
