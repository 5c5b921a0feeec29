"""One module for each command, with its flags, its result, its Python function and `main` for the command line.

That module imports the code that does the work only when it runs, so that --help and bad flags do not wait for torch.
"""
