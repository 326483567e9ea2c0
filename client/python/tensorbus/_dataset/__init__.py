"""`SharedList`, and the records that it keeps."""
