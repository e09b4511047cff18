"""A bounded cache of blocks of files on a local disk, which the processes of a machine share without any server.

`folder` keeps the blocks, `space` keeps them within a size, `blocks` downloads those of one file, `views` reads them.

All that is shared lies in files, and every lock is an flock, which ends with its process:

    parts/NAME    a block that is being downloaded, locked exclusively by whoever downloads it
    blocks/NAME   a whole block, which got here by rename. Readers hold a shared lock, which bars eviction
    ledger        how many bytes those take. It may count too many after a kill, never too few
"""
