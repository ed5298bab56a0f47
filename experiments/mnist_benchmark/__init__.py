"""The MNIST networks beside Orion and TenSEAL: `python -m experiments.mnist_benchmark`."""
