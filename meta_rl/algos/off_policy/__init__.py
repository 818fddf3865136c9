"""SAC and PEARL, with their policies and the processor that keeps their replay."""
