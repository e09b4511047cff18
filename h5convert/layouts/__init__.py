"""Works out what a sample is, when the options do not say.

A file may declare it by one of the `conventions`. Otherwise its `structure` is scored. Either way the result is a list
of `candidates`, each of them a `reading`, and `decision` takes the best or refuses.
"""
