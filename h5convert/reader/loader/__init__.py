"""ShardLoader, in parts: a job is a few batches, `making` makes them, a back end says where, an output says as what."""

from h5convert.reader.loader.loader import ShardLoader

__all__ = ["ShardLoader"]
