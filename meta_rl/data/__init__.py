"""Episodes, processed samples and datasets, and what an env says about itself."""
