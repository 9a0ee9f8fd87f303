"""What users look at: charts, the explorer and reports."""
