"""Finding, downloading, recognising and converting weights files."""
