"""What the tools read and write: suites, run folders, records, commands and Markdown."""
