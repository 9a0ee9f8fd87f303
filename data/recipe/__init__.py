"""The scripts that make the demo model and the demo benchmark."""
