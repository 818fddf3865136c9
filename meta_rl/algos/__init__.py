"""A file or folder for each method, beside the unroll and the step rules that they share."""
