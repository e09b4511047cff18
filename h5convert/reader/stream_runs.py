"""The runs in which shuffle="stream" reads an output. The cache cuts its blocks to suit them."""

from h5convert.format.manifest import Manifest

_LONGEST_RUN_BYTES = 4 << 20  # a request of this size costs little more than its bytes
_SHORTEST_RUN_BYTES = 256 << 10
_ENOUGH_RUNS = 480  # for 48 lanes; smaller data gets shorter runs rather than fewer lanes


def run_rows(manifest: Manifest) -> int:
    """The stored rows in a run. It is a power of two, and runs start at its multiples."""
    sample_bytes = stored_sample_bytes(manifest)
    longest = power_of_two_within(_LONGEST_RUN_BYTES // sample_bytes)
    shortest = power_of_two_within(_SHORTEST_RUN_BYTES // sample_bytes)
    wanted = power_of_two_within(manifest.samples // _ENOUGH_RUNS)
    return max(shortest, min(longest, wanted))


def stored_sample_bytes(manifest: Manifest) -> int:
    """Over all fields, uncompressed, so that no order depends on the format or on the fields that are read."""
    return max(1, sum(column.row_bytes() for column in manifest.fields.values()))


def power_of_two_within(number: int) -> int:
    """The largest power of two that is not above the number, and at least 1."""
    return 1 << max(0, number.bit_length() - 1)
