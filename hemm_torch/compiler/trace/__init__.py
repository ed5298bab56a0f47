"""The pass that turns a model's `forward` into the tensor IR."""
