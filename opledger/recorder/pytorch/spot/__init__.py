"""Spot checks on PyTorch's ops: choosing one, and cutting a sample out of its tensors."""
