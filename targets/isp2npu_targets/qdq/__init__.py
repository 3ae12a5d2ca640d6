"""Conversion between a `QuantizedGraph` and an ONNX graph in QDQ form.

In QDQ form, each quantized operator is a float operator between DequantizeLinear and QuantizeLinear
nodes. The reader shares no state with the writer, so reading a file back is an independent check.
"""
