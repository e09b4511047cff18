"""`ShardSampler` as it is where torch is installed. Without torch, that name gives `PlainSampler`."""

from torch.utils.data import DistributedSampler

from h5convert.reader.sampler import PlainSampler


# Lightning wraps and reshuffles any sampler that is not a DistributedSampler.
class ShardSampler(PlainSampler, DistributedSampler[int]):
    __doc__ = PlainSampler.__doc__
