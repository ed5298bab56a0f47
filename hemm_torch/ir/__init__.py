"""The two intermediate representations: a graph of tensor operators, and a program on ciphertexts."""
