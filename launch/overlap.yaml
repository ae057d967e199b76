# How each matmul of a transformer layer overlaps with its collective.
# See docs/tensor_parallel.md.
# Omitted layers keep their defaults, and a layer without a format takes the style's.

# Multiply each rank's tokens while passing them on to the next rank.
qkv_fprop: {method: ring_exchange}
fc1_fprop: {method: ring_exchange}
proj_dgrad: {method: ring_exchange}
fc2_dgrad: {method: ring_exchange}

# Send each part of the output while the next one is computed.
proj_fprop: {method: ring_exchange}
fc2_fprop:
  method: pipeline
  num_splits: 2
  format: exact  # What the MLP adds to the residual stream travels unquantized.

# Gather the saved input beside the dgrad matmul, and reduce beside the wgrad matmul.
qkv_dgrad: {method: bulk}
qkv_wgrad: {method: bulk}

# Or interleave the reduction with the dgrad matmul itself, which leaves fc1_wgrad nothing to do.
fc1_dgrad: {method: ring_exchange}
