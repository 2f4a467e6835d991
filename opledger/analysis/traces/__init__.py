"""Other tools' traces: PyTorch's come in, and Perfetto's go out."""
