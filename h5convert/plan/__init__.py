"""From what the scan found to the tasks that write shards. Pure: nothing here touches a file."""
