"""One run from many ranks. They exchange values through torch.distributed's Store, never through a collective."""
