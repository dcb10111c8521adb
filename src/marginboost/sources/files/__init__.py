"""Tables on disk: format and layout detection, column type inference, and batching."""
