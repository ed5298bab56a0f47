"""A pretrained ResNet-18 classifies an encrypted photo."""
