"""Places that keep opaque entries under names, one file each."""
