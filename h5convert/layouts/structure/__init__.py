"""Finds the readings of files that declare nothing, by trying all that their structure allows and scoring each.

A *grouping* sorts the datasets into *units* that are alike, such as files or episode groups. A *cut* divides each unit
into samples. Shapes decide nearly everything. Names only tell splits, partners, targets and the flags that end
episodes.
"""
