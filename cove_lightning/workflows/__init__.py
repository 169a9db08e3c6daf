"""What each command does, from files to results, without the parsing or the printing."""
