"""Plans an output from the scans of its sources. Nothing here touches a file.

`preflight` refuses bad sources. `select` turns every layout into columns that are made of pieces. `output` gives each
column its encoding and its shards, and `tasks` shares the shards out among the workers.
"""
