"""The works that the experiments measure. Each is a small dataclass that can get itself ready."""
