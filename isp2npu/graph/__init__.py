"""Loading, editing and analysis of ONNX graphs.

Passes edit onnx-graphsurgeon graphs. The modules fall into four groups:

* Loading: `source` reads a file, `upgrade` normalizes the proto, and `load` returns the graph.
* Editing: `edit` has the helpers for passes, and `shapes` validates a graph and infers its shapes.
* Export and execution: `convert` writes protos, and `session` runs them in onnxruntime.
* Operator semantics that all back ends share: `op_traits`, `window`, `resize`, `data_movement`,
  `recurrence` and `elementwise_function`.
"""
