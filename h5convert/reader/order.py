"""The former home of `permutation`."""

from h5convert.reader.orders.mixing import permutation

__all__ = ["permutation"]
