"""The output of a conversion: its record, whether it is current, which shards it lacks, and how new ones are
published.
"""
