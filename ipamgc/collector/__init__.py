"""From suspicion to write: triggers, passes, fresh reads and conditional writes."""
