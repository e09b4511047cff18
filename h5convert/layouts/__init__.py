"""What a file means: the conventions that files declare, and guesses for those that declare none."""
