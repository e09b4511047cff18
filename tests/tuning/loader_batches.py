TINY = {
    "h5convert.common.mixing.MOST_TABLE_BITS": 5,
    "h5convert.reader.sampling.schedule.AT_A_TIME": 5,
    "h5convert.reader.sampling.schedule.MOST_SAMPLES_AHEAD": 8,
    "h5convert.reader.sampling.schedule.MOST_SAMPLES_AT_ONCE": 2,
    "h5convert.reader.loader.making.JOB_BYTES": 256,
    "h5convert.reader.loader.making.JOB_SAMPLES": 8,
    "h5convert.reader.loader.making.JOB_BATCHES": 2,
    "h5convert.reader.loader.jobs.JOBS_PER_THREAD": 1,
    "h5convert.reader.batching.filling.FILLED_BYTES": 1,
    "h5convert.reader.loader.transport.LARGE_BYTES": 1,
    "h5convert.reader.loader.processes.JOBS_PER_WORKER": 1,
    "h5convert.reader.loader.processes.LENT_BUFFERS": 1,
}
