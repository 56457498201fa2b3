"""The fast back end: plain tensors of the families that it knows, and the sparse pass over them."""
