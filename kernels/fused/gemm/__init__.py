"""The stages of gemm_groupnorm_min.

In float32, groups of a power of two run rows and exact, or for a large batch centring, screen and
exact. All else runs rows and general, and then stored if its groups do not suit a tile.
"""
