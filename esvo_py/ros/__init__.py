"""The three nodes, the player, and the description of their graph."""
