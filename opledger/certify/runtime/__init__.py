"""Block-sparse tensors, whose structure is worked out once and whose arithmetic runs many times."""
