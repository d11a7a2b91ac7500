"""`wtk triton`: a package as a model of Triton Inference Server."""
