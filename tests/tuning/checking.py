"""Statistics and verify. The block of statistics decides their last bits, so only test_stats.py makes that tiny."""

TINY = {
    "h5convert.commands.verify.files.FILES_IN_A_BATCH": 2,
    "h5convert.commands.verify.values.BATCH_BYTES": 100,
}
