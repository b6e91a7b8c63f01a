"""Programs on top of the stages: the search page, the report, the profiler, the demo and the doctor."""
