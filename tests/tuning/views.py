TINY = {
    "h5convert.reader.store.fields.PASS_BYTES": 400,
    "h5convert.reader.datasets.concat.SCRATCH_BYTES": 64,
    "h5convert.reader.store.rows.BLOCK_ROWS": 13,
    "h5convert.reader.store.rows.GROUP_BITS": 2,
    "h5convert.reader.store.tables.NAMES_AT_A_TIME": 2,
}
