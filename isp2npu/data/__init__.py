"""Loading of samples and labels. `reader.SampleReader` is the entry point for samples."""
