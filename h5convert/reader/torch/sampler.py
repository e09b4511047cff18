"""ShardSampler where torch is installed."""

from torch.utils.data import DistributedSampler

from h5convert.reader import sampler


# Lightning wraps and reshuffles any sampler that is not a DistributedSampler.
class ShardSampler(sampler.ShardSampler, DistributedSampler[int]):
    __doc__ = sampler.ShardSampler.__doc__
