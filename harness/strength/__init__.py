"""How much the cases would notice: coverage of kernel source, and mutation of its IR."""
