"""`handhold predict`: the command, the files that it reads, where it writes, and the run itself."""
