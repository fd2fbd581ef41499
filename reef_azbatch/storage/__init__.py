"""What is stored and how: the layout, content by its checksum, versioned records, and shipped files."""
