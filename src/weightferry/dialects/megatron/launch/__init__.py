"""The command or call that loads an output or resumes its run, and the limits of each."""
