TINY = {
    "h5convert.reader.batches.PASS_BYTES": 400,
    "h5convert.reader.concat.SCRATCH_BYTES": 64,
    "h5convert.reader.rows.BLOCK_ROWS": 13,
    "h5convert.reader.rows.GROUP_BITS": 2,
    "h5convert.reader.tables.NAMES_AT_A_TIME": 2,
}
