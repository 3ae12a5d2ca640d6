"""16-bit depth on an 8-bit accelerator (van Beek, Wu and Kalderon): encodings and a network."""
