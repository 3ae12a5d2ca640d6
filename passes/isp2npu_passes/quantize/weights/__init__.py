"""Weight quantization: layer-wise reconstruction, GPTQ, bias correction and fine-tuning.

`layerwise` visits the layers in graph order, and `weight_quantizer` quantizes one of them. Unless
stated otherwise, torch tensors in this package have these axes:

- inputs: [group, row, weight], where a row is one sampled output position;
- outputs: [group, row, output channel];
- weights: [group, weight, output channel], where "weight" indexes the elements of one filter.
"""
