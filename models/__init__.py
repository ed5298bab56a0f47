"""The example networks and their trained weights. They know nothing of encryption."""

from models.networks import CNN, MLP, NETWORKS, DeepMLP, LinearClassifier, PoolingCNN, VisionTransformer
from models.pretrained import load

__all__ = ["CNN", "MLP", "NETWORKS", "DeepMLP", "LinearClassifier", "PoolingCNN", "VisionTransformer", "load"]
