"""The passes that rewrite the tensor IR into fewer and shallower operators."""
