"""A back end needs nothing beyond the interface of storage/base.py."""

from h5convert.storage.base import OpenFile, Stamp
from h5convert.storage.ranges import RemoteFile

DATA = bytes(range(251)) * 100


class PlainFile(OpenFile):
    def size(self):
        return len(DATA)

    def read(self, offset, size):
        return DATA[offset : offset + size]

    def read_into(self, offset, target):
        target[:] = self.read(offset, target.nbytes)

    def will_need(self, offset, size):
        pass


def test_sources_are_read_ahead_from_a_file_with_only_the_abstract_methods():
    file = RemoteFile(PlainFile(), "plain://bucket/a.h5", Stamp(len(DATA), 0, "1"))
    file.will_need(0, 5000)
    assert file.read(100, 20_000) == DATA[100:20_100]
