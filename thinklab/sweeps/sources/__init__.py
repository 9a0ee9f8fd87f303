"""Where a sweep's samples come from: forks, direct requests, Ray workers or a log."""
