"""All that normfuse stores for a later release to read. Each format has a version."""
