"""Depth from small neural networks. `esvo_py.training` makes them."""
