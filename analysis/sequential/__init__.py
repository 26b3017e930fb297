"""Sequential designs: their boundaries, the order of their clusters, and their looks."""
